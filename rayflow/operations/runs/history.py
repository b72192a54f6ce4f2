"""Reading DAG runs."""

from collections.abc import Sequence

from rayflow.model.api import rest
from rayflow.model.api.selection import ANY, Condition, Selection
from rayflow.model.states import RunState
from rayflow.operations import serializers
from rayflow.operations.lookups import check_path, find_run
from rayflow.operations.specs import SpecReader
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import dag_runs


def show_run(conn: Connection, dag_id: str, run_id: str) -> rest.DagRun:
    return serializers.run(find_run(conn, dag_id, run_id), SpecReader(conn))


def list_runs(conn: Connection, selection: Selection, dag_id: str = ANY) -> tuple[list[rest.DagRun], int]:
    rows, total = dag_runs.list_runs(conn, selection.within(dag_id=dag_id))
    if not total:
        check_path(conn, dag_id)
    specs = SpecReader(conn)
    return [serializers.run(row, specs) for row in rows], total


def run_rows(
    conn: Connection, dag_id: str, state: RunState | None, selection: Selection
) -> tuple[Sequence[Record], int]:
    """List a DAG's runs, or those that have one state, as they are stored."""
    if state:
        selection = selection.where(Condition("state", "is", state))
    return dag_runs.list_runs(conn, selection.where(Condition("dag_id", "is", dag_id)))
