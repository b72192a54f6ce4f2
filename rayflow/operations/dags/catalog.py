"""Reading DAGs, their tasks, versions, tags and import errors, and pausing DAGs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rayflow.model.api import rest
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.states import RunState
from rayflow.operations import serializers
from rayflow.operations.lookups import check_path, find_dag, missing, missing_dag
from rayflow.operations.specs import SpecReader
from rayflow.settings import Settings
from rayflow.store import imports
from rayflow.store.db.database import Connection
from rayflow.store.definitions import dag_files, dags, versions
from rayflow.store.runs import backfills, dag_runs


class RunCounts(NamedTuple):
    dag_id: str
    display_name: str
    by_state: dict[RunState, int]


def list_dags(
    conn: Connection,
    settings: Settings,
    selection: Selection,
    tag_sets: Sequence[Collection[str]],
    owners: Collection[str],
    bundle: str | None,
) -> tuple[list[rest.Dag], int]:
    """List the DAGs that have a tag from each of the sets, and one of the owners. An empty set matches any DAG."""
    labels = [("tag", tags) for tags in tag_sets if tags]
    if owners:
        labels.append(("owner", owners))
    rows, total = dags.list_dags(conn, selection, labels, bundle)
    return [serializers.dag(row, settings) for row in rows], total


def list_tasks(conn: Connection, dag_id: str) -> list[rest.Task]:
    return serializers.tasks(versions.get_spec(conn, find_dag(conn, dag_id).version_id))


def list_tags(conn: Connection, selection: Selection) -> tuple[list[str], int]:
    rows, total = dags.list_tags(conn, selection)
    return [row.name for row in rows], total


def list_versions(conn: Connection, dag_id: str, selection: Selection) -> tuple[list[rest.DagVersion], int]:
    check_path(conn, dag_id)
    rows, total = versions.list_versions(conn, selection.within(dag_id=dag_id))
    specs = SpecReader(conn)
    return [serializers.version(row, specs.dag_name(row.version_id)) for row in rows], total


def show_version(conn: Connection, dag_id: str, number: int) -> rest.DagVersion:
    # A page that is not full needs no count.
    found, _ = list_versions(conn, dag_id, Selection([Condition("version_number", "is", number)], limit=2))
    return found[0] if found else missing("version", number, f"DAG {dag_id!r}")


def find_snapshot(conn: Connection, dag_id: str, number: int | None) -> tuple[rest.DagVersion, str]:
    """Return a version and its snapshot or, with no number, the latest version and the snapshot that new runs get."""
    dag = find_dag(conn, dag_id)
    version = show_version(conn, dag_id, dag.version_number if number is None else number)
    return version, dag.snapshot_id if number is None and not dag.is_stale else version.bundle_version


def count_runs(conn: Connection, dag_ids: Collection[str]) -> list[RunCounts]:
    """Count the runs of some DAGs or, with no ids, of all."""
    found: dict[str, RunCounts] = {}
    for dag_id, header, state, count in dag_runs.count_by_state(conn, dag_ids):
        if dag_id not in found:
            name = serializers.header_of(header).display_name or dag_id
            found[dag_id] = RunCounts(dag_id, name, dict.fromkeys(RunState, 0))
        if state:
            found[dag_id].by_state[state] = count
    return list(found.values())


def list_import_errors(
    conn: Connection, selection: Selection, bundle: str | None = None
) -> tuple[list[rest.ImportProblem], int]:
    rows, total = dag_files.list_import_errors(conn, selection, bundle)
    return list(map(serializers.import_error, rows)), total


def show_import_error(conn: Connection, error_id: int) -> rest.ImportProblem:
    errors, _ = list_import_errors(conn, Selection())
    found = (error for error in errors if error.import_error_id == error_id)
    return next(found, None) or missing("import error", error_id)


def set_paused(conn: Connection, dag_id: str, is_paused: bool) -> None:
    """Pause or unpause a DAG, and its unfinished backfill with it."""
    if not dags.set_paused(conn, dag_id, is_paused):
        missing_dag(conn, dag_id)
    if not is_paused:
        imports.note_unpaused(conn, dag_id)
    if backfill_id := backfills.unfinished_of(conn, dag_id):
        backfills.change(conn, backfill_id, is_paused=is_paused)
