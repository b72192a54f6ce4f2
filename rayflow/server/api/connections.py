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
from rayflow.server.inputs import Edit, Listing, Pattern, Text
from rayflow.server.services import ServicesDep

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


class ConnectionBody(Edit):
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
    team_name: None = None


@dataclass
class Connections:
    connections: list[rest.Connection]
    total_entries: int


@router.get("")
@needs(Right.OPERATE)
def get_connections(services: ServicesDep, query: Annotated[ConnectionListing, Query()]) -> Connections:
    return Connections(*services.secrets_store.list_connections(query.selection(services)))


@router.post("", status_code=201)
@needs(Right.CONFIGURE)
def post_connection(services: ServicesDep, body: ConnectionBody) -> rest.Connection:
    return services.secrets_store.add_connection(ConnectionRecord(body.connection_id, **body.changes(None, EDITABLE)))


@router.get("/{connection_id}")
@needs(Right.OPERATE)
def get_connection(services: ServicesDep, connection_id: str) -> rest.Connection:
    return services.secrets_store.show_connection(connection_id)


@router.patch("/{connection_id}")
@needs(Right.CONFIGURE)
def patch_connection(
    services: ServicesDep,
    connection_id: str,
    body: ConnectionBody,
    update_mask: Annotated[list[str] | None, Query()] = None,
) -> rest.Connection:
    if body.connection_id != connection_id:
        raise InvalidError("The id in the body differs from the one in the URL. A connection cannot be renamed.")
    return services.secrets_store.edit_connection(connection_id, body.changes(update_mask, EDITABLE), body.version)


@router.delete("/{connection_id}", status_code=204)
@needs(Right.CONFIGURE)
def delete_connection(services: ServicesDep, connection_id: str) -> None:
    if not services.secrets_store.delete_connection(connection_id):
        missing("connection", connection_id)
