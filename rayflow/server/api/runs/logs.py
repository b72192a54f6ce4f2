"""Rayflow's own routes for logs of any size: a window, a search, and the whole as a file."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from rayflow.model.dag_spec import UNMAPPED
from rayflow.operations.logs.browsing import Matches, WholeLog, Window
from rayflow.operations.logs.tailing import parts_of
from rayflow.operations.lookups import find_instance
from rayflow.server.inputs import LONGEST_PATTERN, Id, MapIndex, Number
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import streamed

router = APIRouter(
    prefix="/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/logs/{try_number}", tags=["Task Instance"]
)


def _log(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    try_number: Number,
    map_index: MapIndex = UNMAPPED,
    rank: Number = 0,
) -> WholeLog:
    with services.database.read() as conn:
        instance = find_instance(conn, dag_id, dag_run_id, task_id, map_index)
        return WholeLog(parts_of(conn, services.storage, instance, try_number, rank))


Log = Annotated[WholeLog, Depends(_log)]


@router.get("/window")
def get_log_window(log: Log, start: Id | None = None, end: Id | None = None) -> Window:
    """Up to 64 KiB: from the byte `start`, or else before the byte `end`, or else the last."""
    return log.window(start, end)


@router.get("/search")
def search_log(log: Log, text: Annotated[str, Query(min_length=1, max_length=LONGEST_PATTERN)]) -> Matches:
    """The first 500 lines that have the text."""
    return log.search(text)


@router.get("/file", response_class=StreamingResponse)
def get_log_file(log: Log) -> Response:
    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return streamed(log.pieces(), "text/plain", headers)
