"""The Task Execution API. Each route is one method of `TaskRequests`, with its arguments as a JSON object."""

from collections.abc import Iterator
from inspect import signature, unwrap
from itertools import chain
from typing import Annotated, Any, get_type_hints

import msgspec
from fastapi import APIRouter, Body, Request, Response

from rayflow.client.execution_api import REPEAT_HEADER
from rayflow.model.errors import ForbiddenError, InvalidError
from rayflow.model.protocol.task_queries import StateOwner
from rayflow.operations.checks.text import check_text
from rayflow.operations.lookups import missing
from rayflow.operations.task_requests import TaskRequests
from rayflow.server.middleware import unauthorized
from rayflow.server.services import Context
from rayflow.server.transport.streaming import JSON, members, streamed
from rayflow.store.coordination import triggerers
from rayflow.store.db.paging import Record
from rayflow.store.runs import attempts

router = APIRouter(prefix="/execution", include_in_schema=False)


def _arguments_of(name: str) -> type[msgspec.Struct]:
    hints = get_type_hints(getattr(TaskRequests, name), include_extras=True)
    _, *arguments = signature(getattr(TaskRequests, name)).parameters.values()
    defaults = {one.name: msgspec.NODEFAULT if one.default is one.empty else one.default for one in arguments}
    return msgspec.defstruct(name, [(argument, hints[argument], default) for argument, default in defaults.items()])


ARGUMENTS = {name: _arguments_of(name) for name, one in vars(TaskRequests).items() if name[0] != "_" and callable(one)}
PAGED_DICTS = ("pull", "pull_prior")


@router.post("/{method}")
def serve(services: Context, http: Request, method: str, body: Annotated[dict[str, Any], Body()]) -> Response:
    with services.database.read() as conn:
        # Triggers call with their triggerer's token, since they outlast the attempts that began them.
        attempt = attempts.unfinished_attempt(conn, http.user)
        if not (attempt or triggerers.is_member(conn, http.user)):
            raise unauthorized("This token's attempt has ended")
    try:
        arguments = msgspec.convert(body, ARGUMENTS.get(method) or missing("method", method))
    except msgspec.ValidationError as error:
        raise InvalidError(f"Invalid argument to {method}: {error}") from None
    _check_names(body)
    if attempt:
        _check_reach(attempt, arguments)
    elif method == "get_run_environment":
        raise ForbiddenError("Only a run's own attempts may read its variables")
    requests = TaskRequests(services.database, services.secrets_store, http.user, REPEAT_HEADER in http.headers)
    reply = unwrap(getattr(TaskRequests, method))(requests, **msgspec.structs.asdict(arguments))
    if not isinstance(reply, Iterator):
        return Response(msgspec.json.encode(reply), media_type=JSON)
    opening, closing = (b"{", b"}") if method in PAGED_DICTS else (b"[", b"]")
    return streamed(chain([opening], members(reply), [closing]))


def _check_reach(attempt: Record, arguments: msgspec.Struct) -> None:
    """As in Airflow, it may read other runs' values and states. What is private to a task instance is only its own."""
    own = StateOwner(None, attempt.run, attempt.task_id, attempt.map_index)
    owner = msgspec.structs.replace(getattr(arguments, "owner", own), item=None)
    # A DAG's callback has no task of its own.
    is_foreign_store = owner != own and owner.asset is None and bool(attempt.task_id or owner.run != own.run)
    if is_foreign_store or getattr(arguments, "run", attempt.run) != attempt.run:
        raise ForbiddenError("This token belongs to an attempt of another task instance")


def _check_names(arguments: dict[str, Any]) -> None:
    """A value and a conf are stored encoded, and may hold any text."""
    for name, given in arguments.items():
        for item in () if name in ("value", "conf", "secrets") else given if isinstance(given, list) else [given]:
            if isinstance(item, dict):
                _check_names(item)
            elif isinstance(item, str):
                check_text(f"The {name}", item)
