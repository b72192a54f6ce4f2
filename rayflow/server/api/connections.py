"""Connections."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query
from pydantic import AfterValidator, Field

from rayflow.model.access import Right
from rayflow.model.api import rest
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.operations.lookups import missing
from rayflow.server.auth.permissions import needs
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Listing, Pattern, SecretEdit, Text
from rayflow.server.services import Secrets, ServicesDep

router = APIRouter(prefix="/connections", tags=["Connection"])

EDITABLE = [name for name in ConnectionRecord.__struct_fields__ if name != "conn_id"]


def _json_object(text: str) -> str:
    """Refuse an extra that is not a JSON object, since only in one can the secret parts be told from the rest."""
    try:
        msgspec.json.decode(text or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("it must be the text of a JSON object") from None
    return text


class ConnectionListing(Listing):
    connection_id_pattern: Pattern | None = None


class ConnectionBody(SecretEdit):
    connection_id: Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=200)]
    conn_type: Text
    description: Text | None = None
    host: Text | None = None
    login: Text | None = None
    # Pydantic keeps the plain name for itself.
    schema_name: Text | None = Field(None, alias="schema")
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    password: str | None = None
    extra: Annotated[str, AfterValidator(_json_object)] | None = None


@dataclass
class Connections:
    connections: list[rest.Connection]
    total_entries: int


@router.get("")
@needs(Right.OPERATE)
def get_connections(
    services: ServicesDep, secrets: Secrets, query: Annotated[ConnectionListing, Query()]
) -> Connections:
    return Connections(*secrets.list_connections(query.selection(services)))


@router.post("", status_code=201)
@needs(Right.CONFIGURE)
@checks_team
def post_connection(secrets: Secrets, body: ConnectionBody) -> rest.Connection:
    fields = body.changes(None, EDITABLE)
    team = fields.pop("team", None)
    return secrets.add_connection(ConnectionRecord(body.connection_id, **fields), team)


@router.get("/{connection_id}")
@needs(Right.OPERATE)
def get_connection(secrets: Secrets, connection_id: str) -> rest.Connection:
    return secrets.show_connection(connection_id)


@router.patch("/{connection_id}")
@needs(Right.CONFIGURE)
@checks_team
def patch_connection(
    secrets: Secrets,
    connection_id: str,
    body: ConnectionBody,
    update_mask: Annotated[list[str] | None, Query()] = None,
) -> rest.Connection:
    if body.connection_id != connection_id:
        raise InvalidError("The id in the body differs from the one in the URL. A connection cannot be renamed.")
    return secrets.edit_connection(connection_id, body.changes(update_mask, EDITABLE), body.version)


@router.delete("/{connection_id}", status_code=204)
@needs(Right.CONFIGURE)
@checks_team
def delete_connection(secrets: Secrets, connection_id: str) -> None:
    if not secrets.delete_connection(connection_id):
        missing("connection", connection_id)
