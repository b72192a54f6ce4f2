"""What differs between two runs, or between two trials: params, metrics and code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from rayflow.model.access import Reach
from rayflow.model.api.selection import Selection
from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import InvalidError
from rayflow.operations.auth.ownership import require_readable
from rayflow.operations.experiments import differences, run_params
from rayflow.operations.experiments.comparing import Scope, Trials
from rayflow.operations.lookups import find_run, missing
from rayflow.operations.runs import history
from rayflow.operations.transactions import Connection, Record
from rayflow.server.services import ServicesDep
from rayflow.server.ui import formats
from rayflow.server.ui.experiments.best import differ
from rayflow.server.ui.experiments.comparison import Picks, pick_of
from rayflow.server.ui.rendering import page

router = APIRouter()

OFFERED_RUNS, MOST_ROWS = 200, 500


class Side(NamedTuple):
    run: Record
    # The trial, if it is only one of the run's.
    name: str | None
    params: dict[str, Any]
    metrics: dict[str, Any]


class Changes(NamedTuple):
    # A name and its two values, each None if that side has none.
    rows: list[tuple[str, str | None, str | None]]
    differing: int
    same: int


@router.get("/dags/{dag_id}/differences")
def differences_page(
    services: ServicesDep, http: Request, dag_id: str, a: str | None = None, b: str | None = None, pick: Picks = None
) -> Response:
    """Compare the two trials that are picked, or else run `a` with run `b`. Without `a`, it is the run before `b`."""
    reach = http.auth.reach
    with services.database.read() as conn:
        runs, _ = history.run_rows(
            conn, dag_id, None, Selection(reach.seen(), ["-id"], OFFERED_RUNS, omitted=("conf",))
        )
        if pick and len(pick) == 2:
            sides = sorted((_of_trial(conn, reach, dag_id, one) for one in pick), key=lambda side: side.run.id)
        elif b and not pick:
            later = find_run(conn, dag_id, b)
            earlier = a or next((run.run_id for run in runs if run.id < later.id), b)
            sides = [_of_run(conn, reach, find_run(conn, dag_id, earlier)), _of_run(conn, reach, later)]
        else:
            raise InvalidError("Choose two trials on a Compare tab, or press Differences on a run's page")
    old, new = sides
    code = differences.of_code(
        services.database, services.storage, dag_id, old.run.snapshot_id, new.run.snapshot_id, http.auth
    )
    context = {"params": _changes(old.params, new.params), "metrics": _changes(old.metrics, new.metrics)}
    return page(
        services,
        http,
        "experiments/differences.html",
        dag_id=dag_id,
        runs=runs,
        sides=sides,
        files=list(code),
        **context,
    )


def _of_trial(conn: Connection, reach: Reach, dag_id: str, pick: str) -> Side:
    task_id, _, run_id = pick.partition("/")[2].partition("/")
    trials = Trials(conn, Scope(reach, dag_id, [run_id], [task_id])).whole.trials
    trial = next((one for one in trials if pick_of(one) == pick), None) or missing("trial", pick)
    return Side(find_run(conn, dag_id, run_id), instance_name(task_id, trial.map_index), trial.params, trial.metrics)


def _of_run(conn: Connection, reach: Reach, run: Record) -> Side:
    """Describe a run by its own params, and by what each of its trials has under that trial's name."""
    require_readable(reach, run)
    shared = run_params.as_columns(run_params.find(conn, run.dag_id, run.run_id))
    side = Side(run, None, dict(shared), {})
    for trial in Trials(conn, Scope(reach, run.dag_id, [run.run_id])).whole.trials:
        prefix = f"{instance_name(trial.task_id, trial.map_index)}: "
        own = {name: value for name, value in trial.params.items() if name not in shared or differ(shared[name], value)}
        side.params.update({prefix + name: value for name, value in own.items()})
        side.metrics.update({prefix + name: value for name, value in trial.metrics.items()})
    return side


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    names = list({**old, **new})
    differing = [name for name in names if name not in old or name not in new or differ(old[name], new[name])]
    return Changes(
        [_row(name, old, new) for name in differing[:MOST_ROWS]], len(differing), len(names) - len(differing)
    )


def _row(name: str, *sides: Mapping[str, Any]) -> tuple[str, str | None, str | None]:
    old, new = (formats.cell(side[name]) if name in side else None for side in sides)
    # Rounding, or the lack of quotes, must not hide what differs.
    return (name, repr(sides[0][name]), repr(sides[1][name])) if old == new else (name, old, new)
