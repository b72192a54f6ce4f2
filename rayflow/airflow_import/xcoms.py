"""Writing the XComs of imported runs, sealed and spilled as a task's own would be."""

import json
from collections.abc import Iterator, Mapping

from rayflow.airflow_import.instances import PlacedRun
from rayflow.airflow_import.report import Finding, Report
from rayflow.airflow_import.values import read_xcom
from rayflow.model.dag_spec import DagSpec
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.spills import spill
from rayflow.store.airflow.runs import LONGEST_IN_A_BATCH, Page
from rayflow.store.db import bulk, schema
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions

COLUMNS = ("run", "task_id", "map_index", "key", "data", "length", "pushed_at")


def write_xcoms(
    conn: Connection, storage: SealingStorage, page: Page, runs: Mapping[int, PlacedRun], report: Report
) -> None:
    """The storage must have its key at hand, and not fetch it through the connection."""

    def batches() -> Iterator[list[bulk.Batch]]:
        for batch in page.xcoms(of_branches=False):
            rows = []
            for theirs, task_id, map_index, key, stored, pushed_at in batch:
                if stored is None:
                    stored = page.long_value(theirs, task_id, map_index, key)
                text, length, is_whole = read_xcom(stored)
                if not is_whole:
                    report.note(Finding.UNREADABLE, f"the XCom {key} of {runs[theirs].name} {task_id}")
                if len(text := storage.to_envelope(text, key)) > LONGEST_IN_A_BATCH:
                    text = spill(storage, text)
                rows.append((runs[theirs].id, task_id, map_index, key, text, length, pushed_at))
            yield [(schema.xcom, COLUMNS, rows)]

    bulk.insert_all(conn, batches())
    for batch in page.xcoms(of_branches=True):
        rows = []
        for theirs, task_id, map_index, key, stored, pushed_at in batch:
            text = read_xcom(stored or page.long_value(theirs, task_id, map_index, key)).text
            text = _with_skipped(text, task_id, versions.get_spec(conn, runs[theirs].version_id))
            rows.append((runs[theirs].id, task_id, map_index, key, text, None, pushed_at))
        bulk.insert(conn, schema.xcom, COLUMNS, rows)


def _with_skipped(text: str, branch: str, spec: DagSpec) -> str:
    """Add what a branch has skipped to its XCom, in which Airflow names only what it followed."""
    choice = json.loads(text)
    choice = choice if isinstance(choice, dict) else {}
    if isinstance(followed := choice.get("followed"), list):
        after = (task.task_id for task in spec.tasks if branch in task.upstream)
        choice["skipped"] = [task_id for task_id in after if task_id not in followed]
    return json.dumps(choice)
