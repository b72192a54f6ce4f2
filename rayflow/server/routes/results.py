"""Values for Python clients, which alone can decode them."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from rayflow.model import rest
from rayflow.model.access import Right
from rayflow.model.dag import RETURN_KEY
from rayflow.model.tags import MASKED, STORED_FILE
from rayflow.operations.lookups import find_run, missing
from rayflow.operations.specs import SpecReader
from rayflow.operations.values import shown
from rayflow.server.services import Context
from rayflow.storage.sealed_values import is_json
from rayflow.store import xcoms

router = APIRouter(tags=["XCom"])

PIECE_BYTES = 4 << 20

Reveal = Annotated[bool, Query(description="Leave secrets unmasked, if the caller may read them")]


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/values")
def get_values(
    services: Context,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    key: str = RETURN_KEY,
    reveal: Reveal = False,
) -> rest.StoredValues:
    with services.database.read() as conn:
        run = find_run(conn, dag_id, dag_run_id)
        if not (task := SpecReader(conn).task(run.version_id, task_id)).operator:
            missing("task", task_id, f"run {dag_run_id!r} of DAG {dag_id!r}")
        stored = xcoms.values_of(conn, run.id, task_id, key, None)
    if reveal and http.auth.has(Right.READ_SECRETS):
        keyring = services.whole_storage().keyring
        values = {index: keyring.open(text).text for index, text in stored.items()}
    else:
        values = {index: shown(key, text) for index, text in stored.items()}
    return rest.StoredValues(snapshot_id=run.snapshot_id, is_mapped=task.expansion is not None, values=values)


@router.get("/values/{folder}/{file}", response_class=StreamingResponse)
def get_stored_value(
    services: Context, http: Request, folder: str, file: str, reveal: Reveal = False
) -> StreamingResponse:
    """The bytes of a big value or of one part of a pack of files, by the name in its reference."""
    found = STORED_FILE.fullmatch(name := f"values/{folder}/{file}")
    if not found or found["ending"] or len(name) >= 100:
        missing("stored value", name)
    is_whole = reveal and http.auth.has(Right.READ_SECRETS)
    try:
        stream = (services.whole_storage() if is_whole else services.masked_storage).open(name)
    except FileNotFoundError:
        missing("stored value", name)

    # What an earlier Rayflow stored has no masked copy, and is masked only now.
    is_ready = is_whole or services.masked_storage.exists(name + MASKED)

    def pieces() -> Iterator[bytes]:
        with stream:
            first = stream.read(PIECE_BYTES)
            yield (
                first
                if is_ready or not is_json(name, first)
                else shown(None, (first + stream.read()).decode()).encode()
            )
            yield from iter(partial(stream.read, PIECE_BYTES), b"")

    return StreamingResponse(pieces(), media_type="application/octet-stream")
