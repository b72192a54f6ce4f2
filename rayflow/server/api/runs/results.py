"""Values for Python clients, which alone can decode them."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from rayflow.model.access import Right
from rayflow.model.api import rest
from rayflow.model.dag_spec import RETURN_KEY
from rayflow.model.masking import may_hold_secrets
from rayflow.model.value_tags import MASKED, STORED_FILE
from rayflow.operations.lookups import find_run, missing
from rayflow.operations.specs import SpecReader
from rayflow.operations.xcoms.values import file_pieces, pieces_of, shown
from rayflow.server.services import Context
from rayflow.server.transport.streaming import members, open_object, streamed
from rayflow.storage.sealed_values import is_json
from rayflow.storage.spills import unspilled
from rayflow.store.runs import xcoms

router = APIRouter(tags=["XCom"])

BYTES = "application/octet-stream"

Reveal = Annotated[bool, Query(description="Leave secrets unmasked, if the caller may read them")]


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/values", response_model=rest.StoredValues)
def get_values(
    services: Context,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    key: str = RETURN_KEY,
    reveal: Reveal = False,
) -> Response:
    with services.database.read() as conn:
        run = find_run(conn, dag_id, dag_run_id)
        if not (task := SpecReader(conn).task(run.version_id, task_id)).operator:
            missing("task", task_id, f"run {dag_run_id!r} of DAG {dag_id!r}")
    keyring = services.whole_storage().keyring if reveal and http.auth.has(Right.READ_SECRETS) else None

    def one_by_one() -> Iterator[dict[int, str]]:
        for page in xcoms.value_pages(services.database, run.id, task_id, key, None):
            for index, stored in page.items():
                text = unspilled(services.storage, stored)
                yield {index: keyring.open(text).text if keyring else shown(key, text)}

    facts = {"snapshot_id": run.snapshot_id, "is_mapped": task.expansion is not None}
    return streamed(chain([open_object(facts, "values"), b"{"], members(one_by_one()), [b"}}"]))


@router.get("/values/{folder}/{file}", response_class=StreamingResponse)
def get_stored_value(services: Context, http: Request, folder: str, file: str, reveal: Reveal = False) -> Response:
    """The bytes of a big value or of one part of a pack of files, by the name in its reference."""
    found = STORED_FILE.fullmatch(name := f"values/{folder}/{file}")
    if not found or found["ending"] or len(name) >= 100:
        missing("stored value", name)
    is_whole = reveal and http.auth.has(Right.READ_SECRETS)
    storage = services.whole_storage() if is_whole else services.masked_storage
    first = next(pieces := pieces_of(storage, name), b"")
    # What an earlier Rayflow stored has no masked copy, and is masked only now.
    if is_whole or not is_json(name, first) or storage.exists(name + MASKED):
        return streamed(chain([first], pieces), BYTES)
    return streamed(file_pieces(storage, name, may_hold_secrets, partial(shown, None)), BYTES)
