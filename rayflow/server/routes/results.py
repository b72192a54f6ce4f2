"""Values for Python clients, which alone can decode them."""

from collections.abc import Iterator
from functools import partial

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from rayflow.model import rest
from rayflow.model.dag import RETURN_KEY
from rayflow.model.tags import STORED_FILE
from rayflow.operations.lookups import find_run, missing
from rayflow.operations.specs import SpecReader
from rayflow.server.services import Context
from rayflow.store import xcoms

router = APIRouter(tags=["XCom"])

PIECE_BYTES = 4 << 20


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/values")
def get_values(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, key: str = RETURN_KEY
) -> rest.StoredValues:
    with services.database.read() as conn:
        run = find_run(conn, dag_id, dag_run_id)
        if not (task := SpecReader(conn).task(run.version_id, task_id)).operator:
            missing("task", task_id, f"run {dag_run_id!r} of DAG {dag_id!r}")
        values = xcoms.values_of(conn, run.id, task_id, key, None)
    return rest.StoredValues(snapshot_id=run.snapshot_id, is_mapped=task.expansion is not None, values=values)


@router.get("/values/{folder}/{file}", response_class=StreamingResponse)
def get_stored_value(services: Context, folder: str, file: str) -> StreamingResponse:
    """The bytes of a big value or of one part of a pack of files, by the name in its reference."""
    if not (
        STORED_FILE.fullmatch(name := f"values/{folder}/{file}") and len(name) < 100 and services.storage.exists(name)
    ):
        missing("stored value", name)

    def pieces() -> Iterator[bytes]:
        with services.storage.open(name) as stream:
            yield from iter(partial(stream.read, PIECE_BYTES), b"")

    return StreamingResponse(pieces(), media_type="application/octet-stream")
