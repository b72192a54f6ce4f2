"""Values for Python clients, which alone can decode them."""

from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from rayflow.model.api import rest
from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED
from rayflow.model.protocol.inputs import MOST_INDEXES
from rayflow.operations.xcoms.inputs import read_inputs
from rayflow.server.inputs import MapIndex
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import members, open_object, streamed

router = APIRouter(tags=["XCom"])

BYTES = "application/octet-stream"

Reveal = Annotated[bool, Query(description="Leave secrets unmasked, if the caller may read them")]


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/values", response_model=rest.StoredValues)
def get_values(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    key: str = RETURN_KEY,
    reveal: Reveal = False,
) -> Response:
    found = services.values.task_values(http.auth, dag_id, dag_run_id, task_id, key, reveal=reveal)
    facts = {"snapshot_id": found.snapshot_id, "is_mapped": found.is_mapped}
    return streamed(chain([open_object(facts, "values"), b"{"], members(found.pages), [b"}}"]))


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/inputs", response_class=Response)
def get_inputs(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: Annotated[list[MapIndex] | None, Query(max_length=MOST_INDEXES)] = None,
    reveal: Reveal = False,
) -> Response:
    """For each map index, the encoded arguments that the task instance's latest attempt was given."""
    task, indexes = (dag_id, dag_run_id, task_id), map_index or [UNMAPPED]
    found = read_inputs(
        services.database, services.storage, services.secrets_store, http.auth, task, indexes, reveal=reveal
    )
    return streamed(chain([b"["], members([one] for one in found), [b"]"]))


@router.get("/values/{folder}/{file}", response_class=StreamingResponse)
def get_stored_value(services: ServicesDep, http: Request, folder: str, file: str, reveal: Reveal = False) -> Response:
    """The bytes of a big value or of one part of a pack of files, by the name in its reference."""
    return streamed(services.values.stored_value(http.auth, f"values/{folder}/{file}", reveal=reveal), BYTES)
