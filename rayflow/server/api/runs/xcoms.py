"""The values that tasks pushed. They are passed on as JSON, with secrets masked, and never decoded."""

from codecs import iterdecode
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from rayflow.model.api import rest
from rayflow.model.dag_spec import UNMAPPED
from rayflow.operations import serializers
from rayflow.operations.lookups import InstanceName
from rayflow.operations.specs import SpecReader
from rayflow.operations.xcoms import values
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, Listing, MapIndex, Moment, Pattern, Text
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import open_object, streamed

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/xcomEntries", tags=["XCom"])


class XComListing(Listing):
    xcom_key: str | None = None
    map_index: MapIndex | None = None
    xcom_key_pattern: Pattern | None = None
    run_id_pattern: Pattern | None = None
    task_id_pattern: Pattern | None = None
    logical_date_gte: Moment | None = None
    logical_date_lte: Moment | None = None
    run_after_gte: Moment | None = None
    run_after_lte: Moment | None = None


class XComPatch(Body):
    value: Any
    map_index: MapIndex = UNMAPPED


class XComBody(XComPatch):
    key: Text


@dataclass
class XComEntries:
    xcom_entries: list[rest.XCom]
    total_entries: int


@router.get("")
@checks_team
def get_xcom_entries(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    query: Annotated[XComListing, Query()],
) -> XComEntries:
    with services.database.read() as conn:
        return XComEntries(
            *values.list_xcoms(conn, dag_id, dag_run_id, task_id, query.selection(services, *http.auth.reach.seen()))
        )


@router.get("/{xcom_key:path}", response_model=rest.XComValue)
def get_xcom_entry(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    xcom_key: str,
    map_index: MapIndex = UNMAPPED,
    stringify: bool = False,
) -> Response:
    with services.database.read() as conn:
        row = values.find_xcom(conn, InstanceName(dag_id, dag_run_id, task_id, map_index), xcom_key)
        entry = serializers.xcom(row, SpecReader(conn))
    value = values.json_pieces(services.values.masked, xcom_key, row.data)
    return streamed(chain([open_object(vars(entry), "value")], _as_string(value) if stringify else value, [b"}"]))


def _as_string(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The JSON of a string that holds this JSON, unless that is a string already."""
    pieces = chain([first := next(pieces)], pieces)
    if first.startswith(b'"'):
        return pieces
    return chain([b'"'], (msgspec.json.encode(text)[1:-1] for text in iterdecode(pieces, "utf-8")), [b'"'])


@router.post("", status_code=201, response_model=rest.XComValue)
def create_xcom_entry(services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, body: XComBody) -> Response:
    name = InstanceName(dag_id, dag_run_id, task_id, body.map_index)
    with services.database.write() as conn:
        values.put(conn, services.secrets_store, services.storage, name, body.key, body.value, is_new=True)
    reply = get_xcom_entry(services, dag_id, dag_run_id, task_id, body.key, body.map_index)
    reply.status_code = 201
    return reply


@router.patch("/{xcom_key:path}", response_model=rest.XComValue)
def update_xcom_entry(
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, xcom_key: str, body: XComPatch
) -> Response:
    name = InstanceName(dag_id, dag_run_id, task_id, body.map_index)
    with services.database.write() as conn:
        values.put(conn, services.secrets_store, services.storage, name, xcom_key, body.value, is_new=False)
    return get_xcom_entry(services, dag_id, dag_run_id, task_id, xcom_key, body.map_index)


@router.delete("/{xcom_key:path}", status_code=204)
def delete_xcom_entry(
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, xcom_key: str, map_index: MapIndex = UNMAPPED
) -> None:
    with services.database.write() as conn:
        values.delete(conn, InstanceName(dag_id, dag_run_id, task_id, map_index), xcom_key)
