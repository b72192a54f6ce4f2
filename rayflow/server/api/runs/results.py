"""Values for Python clients, which alone can decode them."""

from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from rayflow.model.api import rest
from rayflow.model.dag_spec import RETURN_KEY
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


@router.get("/values/{folder}/{file}", response_class=StreamingResponse)
def get_stored_value(services: ServicesDep, http: Request, folder: str, file: str, reveal: Reveal = False) -> Response:
    """The bytes of a big value or of one part of a pack of files, by the name in its reference."""
    return streamed(services.values.stored_value(http.auth, f"values/{folder}/{file}", reveal=reveal), BYTES)
