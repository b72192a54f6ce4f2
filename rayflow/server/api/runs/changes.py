"""Following runs as they change: counts of states, and a stream of events that costs nothing while nobody listens."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from rayflow.model.errors import InvalidError
from rayflow.operations.auth.accounts import user_of
from rayflow.operations.lookups import find_dag, find_run
from rayflow.operations.monitoring.changes import ChangeFeed
from rayflow.operations.runs.instances import count_states
from rayflow.operations.transactions import OUTAGES
from rayflow.server.auth.sessions import token_of
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.services import ServicesDep
from rayflow.server.transport import exchange

router = APIRouter(tags=["Changes"])

POLL_SECONDS = 0.2
# However large the run, one listener keeps the database busy for at most about one part in this many.
REST_FACTOR = 5
CHECK_SECONDS = 10


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/taskCounts")
@checks_team
def get_task_counts(services: ServicesDep, dag_id: str, dag_run_id: str) -> dict[str, dict[str, int]]:
    """For each task, how many of its instances have each state."""
    with services.database.read() as conn:
        return count_states(conn, find_run(conn, dag_id, dag_run_id).id)


@router.get("/changes", response_class=StreamingResponse)
def stream_changes(
    services: ServicesDep, http: Request, dag_id: str | None = None, dag_run_id: str | None = None
) -> StreamingResponse:
    """Events named `dag` and `run` and, for one run, `task`. The present state comes first, and then `ready`."""
    if dag_run_id and not dag_id:
        raise InvalidError("A dag_run_id needs its dag_id")
    with services.database.read() as conn:
        run = find_run(conn, dag_id, dag_run_id).id if dag_id and dag_run_id else None
        feed = ChangeFeed(services.database, dag_id and find_dag(conn, dag_id).dag_id, run)
    token, run_in_slot = token_of(http), exchange.current.get().run_in_slot

    async def events() -> AsyncIterator[bytes]:
        checked = time.monotonic()
        while True:
            began = time.monotonic()
            with suppress(*OUTAGES):
                if began - checked > CHECK_SECONDS:
                    if not await run_in_slot(user_of, services.database, token):
                        return
                    checked = began
                    yield b": still here\n\n"
                if changes := await run_in_slot(feed.changes):
                    yield b"".join(
                        b"event: %s\ndata: %s\n\n" % (k.encode(), msgspec.json.encode(v)) for k, v in changes
                    )
            await asyncio.sleep(max(POLL_SECONDS, (time.monotonic() - began) * REST_FACTOR))

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
