"""Writing the XComs of imported runs, sealed and spilled as a task's own would be."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from rayflow.airflow_import.instances import PlacedRun
from rayflow.airflow_import.report import Finding, Report
from rayflow.airflow_import.values import read_xcom
from rayflow.model.dag_spec import SKIPPED_KEY, DagSpec
from rayflow.model.masking import is_sensitive, may_hold_secrets
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.spills import spill, spilled_name
from rayflow.store.airflow.runs import LONGEST_IN_A_BATCH, Page
from rayflow.store.db import bulk, schema
from rayflow.store.db.database import Connection
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions

LOOKED_AT_TOGETHER = 100


class XCom(NamedTuple):
    """A row of `xcom`."""

    run: int
    task_id: str
    map_index: int
    key: str
    data: str
    length: int | None
    pushed_at: bulk.Stamp


def write_xcoms(
    conn: Connection, storage: SealingStorage, page: Page, runs: Mapping[int, PlacedRun], report: Report
) -> None:
    """The storage must have its key at hand, and not fetch it through the connection."""
    # They have to wait for the connection, which their DAGs are read through.
    of_branches: list[tuple[PlacedRun, XCom]] = []

    def read(batch: Sequence[Record]) -> Iterator[XCom]:
        for theirs, task_id, map_index, key, stored, pushed_at in batch:
            run = runs[theirs]
            text, length, is_whole = read_xcom(
                page.long_value(theirs, task_id, map_index, key) if stored is None else stored
            )
            if not is_whole:
                report.note(Finding.UNREADABLE, f"the XCom {key} of {run.name} {task_id}")
            if key == SKIPPED_KEY:
                of_branches.append((run, XCom(run.id, task_id, map_index, key, text, length, pushed_at)))
                continue
            if len(text) > LONGEST_IN_A_BATCH:
                text = spill(storage, storage.to_envelope(text, key))
            yield XCom(run.id, task_id, map_index, key, text, length, pushed_at)

    secrets = storage.masker().secrets
    in_json = {json.dumps(one, ensure_ascii=escapes)[1:-1] for one in secrets for escapes in (True, False)}
    batches = (_sealed(storage, list(read(batch)), in_json) for batch in page.xcoms())
    bulk.insert_all(conn, ([(schema.xcom, XCom._fields, rows)] for rows in batches))
    for some in chunks(of_branches):
        rows = [_with_skipped(xcom, versions.get_spec(conn, run.version_id)) for run, xcom in some]
        bulk.insert(conn, schema.xcom, XCom._fields, rows)


def _sealed(storage: SealingStorage, xcoms: list[XCom], known: Collection[str]) -> list[XCom]:
    """Seal the values that hold secrets. Few do, and one look at many takes far less than a look at each."""
    sealed: list[XCom] = []
    for some in chunks(xcoms, LOOKED_AT_TOGETHER):
        text = ",".join(one.data for one in some)
        is_named = any(map(is_sensitive, {one.key for one in some}))
        if is_named or may_hold_secrets(text) or any(secret in text for secret in known):
            some = [
                one if spilled_name(one.data) else one._replace(data=storage.to_envelope(one.data, one.key))
                for one in some
            ]
        sealed += some
    return sealed


def _with_skipped(xcom: XCom, spec: DagSpec) -> XCom:
    """Add what a branch has skipped to its XCom, in which Airflow names only what it followed."""
    choice = json.loads(xcom.data)
    choice = choice if isinstance(choice, dict) else {}
    if isinstance(followed := choice.get("followed"), list):
        after = (task.task_id for task in spec.tasks if xcom.task_id in task.upstream)
        choice["skipped"] = [task_id for task_id in after if task_id not in followed]
    return xcom._replace(data=json.dumps(choice), length=None)
