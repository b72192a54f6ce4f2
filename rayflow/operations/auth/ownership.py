"""Finding whose a DAG, a run, a backfill or some code is, and refusing whoever is not of that team."""

from rayflow.model.access import Reach
from rayflow.model.bundles import SUBMITTED, split_key
from rayflow.model.errors import ForbiddenError
from rayflow.operations.lookups import find_run, missing, missing_dag
from rayflow.store import teams
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import dags
from rayflow.store.runs import backfills, dag_runs


def require_team_of_dag(reach: Reach, dag_id: str, team: str | None) -> None:
    remedy = "A DAG gets a team from its bundle's team_name, or from the user who sends its code again."
    reach.require(team, f"The DAG {dag_id!r}", remedy)


def require_dag(conn: Connection, reach: Reach, dag_id: str) -> None:
    """Refuse a change to a DAG as a whole, unless it is the team's alone."""
    found = dags.launchable(conn, dag_id) or missing_dag(conn, dag_id)
    require_team_of_dag(reach, dag_id, found.team)
    # Several teams may submit runs under one id.
    if split_key(found.file)[0] == SUBMITTED:
        require_all_runs(conn, reach, dag_id)


def owns_dag(conn: Connection, reach: Reach, dag_id: str) -> bool:
    try:
        require_dag(conn, reach, dag_id)
    except ForbiddenError:
        return False
    return True


def require_all_runs(conn: Connection, reach: Reach, dag_id: str) -> None:
    if not reach.is_unlimited and (other := dag_runs.of_another_team(conn, dag_id, reach.team)):
        reach.require(other.team, f"The DAG {dag_id!r} has the run {other.run_id!r}, which")


def require_some_of_dag(conn: Connection, reach: Reach, dag_id: str) -> None:
    """Refuse a question about a DAG's runs if all that it gets are another team's."""
    if (found := dags.launchable(conn, dag_id)) and split_key(found.file)[0] != SUBMITTED:
        require_team_of_dag(reach, dag_id, found.team)


def require_backfill(conn: Connection, reach: Reach, backfill_id: int) -> None:
    row = backfills.get(conn, backfill_id) or missing("backfill", backfill_id)
    reach.require(row.team, f"The DAG {row.dag_id!r} of backfill {backfill_id}")


def own_run(conn: Connection, reach: Reach, dag_id: str, run_id: str) -> Record:
    run = find_run(conn, dag_id, run_id)
    reach.require(run.team, run_phrase(dag_id, run_id))
    return run


def require_own_history(conn: Connection, reach: Reach, run: Record) -> None:
    """Refuse a task's question about a run, unless that is its team's or one that its team's DAG had before then."""
    if reach.owns(run.team):
        return
    dag = dags.launchable(conn, run.dag_id) if run.team is None else None
    if not (dag and reach.owns(dag.team)):
        reach.require(run.team, run_phrase(run.dag_id, run.run_id))


def readable_run(conn: Connection, reach: Reach, dag_id: str, run_id: str) -> Record:
    """Find a run in order to read what it holds, such as its logs and values."""
    run = find_run(conn, dag_id, run_id)
    require_readable(reach, run)
    return run


def require_readable(reach: Reach, run: Record) -> None:
    if not reach.sees(run.team):
        reach.require(run.team, f"What the run {run.run_id!r} holds is private. It")


def sees_snapshot(conn: Connection, reach: Reach, snapshot_id: str) -> bool:
    """Whether code is the team's or that of no team. With teams, code that nothing uses is nobody's to read."""
    if reach.is_unlimited or any(map(reach.sees, teams.with_snapshot(conn, snapshot_id))):
        return True
    return not teams.exist_or_existed(conn)


def require_snapshot(conn: Connection, reach: Reach, snapshot_id: str) -> None:
    if not sees_snapshot(conn, reach, snapshot_id):
        raise ForbiddenError(f"The code in the snapshot {snapshot_id} is not that of the team of {reach.who}")


def run_phrase(dag_id: str, run_id: str) -> str:
    return f"The run {run_id!r} of the DAG {dag_id!r}"
