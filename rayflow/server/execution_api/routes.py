"""The Task Execution API. Each route is one method of `TaskRequests`, with its arguments as a JSON object."""

from collections.abc import Iterator
from inspect import unwrap
from itertools import chain
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, Request, Response

from rayflow.client.execution_api import REPEAT_HEADER
from rayflow.operations.task_requests import TaskRequests
from rayflow.server.auth.sessions import unauthorized
from rayflow.server.execution_api.arguments import parse_arguments
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import JSON, members, streamed

router = APIRouter(prefix="/execution", include_in_schema=False)


PAGED_DICTS = ("pull", "pull_prior")


@router.post("/{method}")
def serve(services: ServicesDep, http: Request, method: str, body: Annotated[dict[str, Any], Body()]) -> Response:
    if (caller := services.task_tokens.caller(http.user)) is None:
        raise unauthorized("This token's attempt has ended")
    arguments = parse_arguments(method, body)
    caller.check_may_call(services.database, method, arguments)
    secrets = services.secrets_store.within(caller.reach)
    requests = TaskRequests(services.database, secrets, http.user.id, REPEAT_HEADER in http.headers)
    reply = unwrap(getattr(TaskRequests, method))(requests, **msgspec.structs.asdict(arguments))
    if not isinstance(reply, Iterator):
        return Response(msgspec.json.encode(reply), media_type=JSON)
    opening, closing = (b"{", b"}") if method in PAGED_DICTS else (b"[", b"]")
    return streamed(chain([opening], members(reply), [closing]))
