"""Finding the states that have changed since the last poll."""

from typing import Any

from rayflow.model.states import LIVE
from rayflow.store.db.database import Connection, Database
from rayflow.store.definitions import dags
from rayflow.store.runs import dag_runs, live, task_instances

Facts = dict[str, Any]


def _task_facts(conn: Connection, run: int) -> dict[str, Facts]:
    tasks: dict[str, Facts] = {}
    for task_id, state, count, tries in task_instances.task_counts(conn, run):
        task = tasks.setdefault(task_id, {"task_id": task_id, "counts": {}, "tries": 0})
        task["counts"][state or "none"] = count
        task["tries"] += int(tries)
    return tasks


class ChangeFeed:
    """Reports changes of everything, one DAG, or one run with its tasks. States between two polls are not seen."""

    def __init__(self, database: Database, dag_id: str | None, run: int | None) -> None:
        self._database, self._dag_id, self._run = database, dag_id, run
        self._seen: dict[tuple[str, Any], Facts] = {}
        self._newest: int | None = None

    def changes(self) -> list[tuple[str, Facts]]:
        with self._database.read() as conn:
            newest = dag_runs.last_run_row(conn)
            # Runs before tasks, so that a run is never said to have ended before all its tasks are.
            runs = self._runs(conn, newest if self._newest is None else self._newest)
            now = {("dag", row.dag_id): row._asdict() for row in dags.dag_states(conn, self._dag_id)}
            if self._run:
                now |= {("task", name): task for name, task in _task_facts(conn, self._run).items()}
        now |= runs
        changes = [(key[0], facts) for key, facts in now.items() if self._seen.get(key) != facts]
        gone = ((key, facts) for key, facts in self._seen.items() if key not in now)
        changes += [
            (key[0], facts | {"is_deleted": True}) for key, facts in gone if key[0] != "run" or facts["state"] in LIVE
        ]
        if self._newest is None:
            changes.append(("ready", {}))
        self._seen, self._newest = now, newest
        return changes

    def _runs(self, conn: Connection, after: int) -> dict[tuple[str, Any], Facts]:
        known = [key[1] for key, facts in self._seen.items() if key[0] == "run" and facts["state"] in LIVE]
        rows = (
            live.run_rows(conn, [self._run])
            if self._run
            else dag_runs.live_new_or_known(conn, self._dag_id, after, known)
        )
        return {
            ("run", row.id): {
                "dag_id": row.dag_id,
                "dag_run_id": row.run_id,
                "state": row.state,
                "revision": row.revision,
            }
            for row in rows
        }
