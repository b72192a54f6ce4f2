"""The questions that wait for a person, and those that were answered."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from rayflow.model.api import rest
from rayflow.model.api.selection import Condition
from rayflow.model.questions import is_secret_field
from rayflow.operations.runs import approvals
from rayflow.server.services import ServicesDep
from rayflow.server.ui.fields import Field, field_for, secret_field
from rayflow.server.ui.paging import Paging
from rayflow.server.ui.rendering import page

router = APIRouter()


def with_fields(question: rest.Question, typed: Mapping[str, str] | None = None) -> tuple[rest.Question, list[Field]]:
    """`typed` has text to fill in, by the name of its field."""
    return question, [_field(name, one, (typed or {}).get(name)) for name, one in question.params.items()]


def _field(name: str, param: dict[str, Any], typed: str | None) -> Field:
    schema, description, is_required = param.get("schema") or {}, param.get("description"), param["required"]
    if is_secret_field(name, param):
        return secret_field(name, schema, description, is_required=is_required)
    # With neither a type nor a default to go by, people type text and not JSON.
    schema = {"type": "string", **schema} if is_required else schema
    usual = field_for(name, schema, description, param["value"], has_value=not is_required)
    if typed is None:
        return usual
    value: Any = typed
    if usual.kind not in ("string", "text", "date") and typed not in schema.get("enum", ()):
        with suppress(ValueError):
            value = json.loads(typed)
    return field_for(name, schema, description, value, has_value=True)


@router.get("/approvals")
def approvals_page(
    services: ServicesDep, http: Request, pager: Paging, tab: Literal["waiting", "answered"] = "waiting"
) -> Response:
    if tab == "waiting":
        selection = pager.selection(*approvals.OPEN)
    else:
        selection = pager.selection(Condition("response_received", "is", True), order_by=["-responded_at"])
    with services.database.read() as conn:
        found, total = approvals.list_questions(conn, selection.where(*http.auth.reach.seen()))
    return page(
        services, http, "approvals.html", tab=tab, pager=pager, asked=list(map(with_fields, found)), total=total
    )
