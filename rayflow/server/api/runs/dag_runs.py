"""DAG runs."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field

from rayflow.model.access import User
from rayflow.model.api import rest
from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED, DagHeader
from rayflow.model.protocol.work import RunRequest
from rayflow.model.states import LIVE, RunState, RunType
from rayflow.operations import serializers
from rayflow.operations.auth import ownership
from rayflow.operations.lookups import find_run
from rayflow.operations.maintenance.deletion import delete_run
from rayflow.operations.runs import history
from rayflow.operations.runs.triggering import code_for, trigger_run
from rayflow.operations.secrets import confs
from rayflow.operations.transactions import OUTAGES, Connection
from rayflow.operations.xcoms.values import json_pieces, return_values
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, DatedListing, Moment, Number, Pattern, Text, Words
from rayflow.server.services import Services, ServicesDep
from rayflow.server.transport import exchange
from rayflow.server.transport.streaming import gathered, joined

router = APIRouter(prefix="/dags/{dag_id}/dagRuns", tags=["DagRun"])

OUTAGE_PAUSE_SECONDS = 0.5


class RunListing(DatedListing):  # type: ignore[misc]
    state: list[RunState] = []
    run_type: list[RunType] = []
    team: Words = []
    run_id_pattern: Pattern | None = None
    dag_id_pattern: Pattern | None = None
    dag_version: list[Number] = []
    bundle_version: str | None = None
    triggering_user_name_pattern: Pattern | None = None


class TriggerBody(Body):
    dag_run_id: Text | None = None
    logical_date: Moment | None = None
    run_after: Moment | None = None
    data_interval_start: Moment | None = None
    data_interval_end: Moment | None = None
    conf: dict[str, Any] | None = None
    note: Text | None = None
    tags: list[Text] = []
    priority: Annotated[int, Field(strict=True, description="Orders the runs of a team. A higher one goes first.")] = 0
    partition_key: None = None
    secrets_from: Annotated[Text | None, Field(description="The run whose secrets the masks in conf stand for")] = None

    @property
    def is_undated(self) -> bool:
        return "logical_date" not in self.model_fields_set

    def request(self, conn: Connection, services: Services, user: User, header: DagHeader) -> RunRequest:
        like = ownership.own_run(conn, user.reach, header.dag_id, self.secrets_from) if self.secrets_from else None
        conf = confs.restored(conn, services.secrets_store, user, header.params, self.conf or {}, like)
        dates = (self.logical_date, self.run_after, self.data_interval_start, self.data_interval_end)
        return RunRequest(
            header.dag_id, self.dag_run_id, *dates, conf, self.note, tags=tuple(self.tags), priority=self.priority
        )


@dataclass
class DagRuns:
    dag_runs: list[rest.DagRun]
    total_entries: int


def runs_for(http: Request, found: list[rest.DagRun], total: int) -> DagRuns:
    return DagRuns([serializers.run_for(http.auth.reach, one) for one in found], total)


@router.post("")
@checks_team
def trigger_dag_run(services: ServicesDep, http: Request, dag_id: str, body: TriggerBody) -> rest.DagRun:
    """Trigger a run. Without `logical_date` it gets the current time, except in an Airflow 3 DAG. Null means none."""
    return start_run(services, http.auth, dag_id, body, RunType.MANUAL)


def start_run(services: Services, user: User, dag_id: str, body: TriggerBody, run_type: RunType) -> rest.DagRun:
    with services.database.read() as conn:
        code = code_for(conn, dag_id, run_type, user.reach, user.username)
        request = body.request(conn, services, user, code.spec.header)
    by, is_undated = f"rest_api:{user.username}", body.is_undated
    run = trigger_run(
        services.database,
        request,
        by,
        date_by_default=is_undated,
        run_type=run_type,
        code=code,
        cipher=services.secrets_store,
    )
    with services.database.read() as conn:
        return history.show_run(conn, dag_id, run.run_id)


@router.get("")
@checks_team
def get_dag_runs(services: ServicesDep, http: Request, dag_id: str, query: Annotated[RunListing, Query()]) -> DagRuns:
    with services.database.read() as conn:
        return runs_for(http, *history.list_runs(conn, query.selection(services), dag_id))


@router.get("/{dag_run_id}")
@checks_team
def get_dag_run(services: ServicesDep, http: Request, dag_id: str, dag_run_id: str) -> rest.DagRun:
    with services.database.read() as conn:
        return serializers.run_for(http.auth.reach, history.show_run(conn, dag_id, dag_run_id))


@router.delete("/{dag_run_id}", status_code=204)
def delete_dag_run(services: ServicesDep, dag_id: str, dag_run_id: str) -> None:
    with services.database.write() as conn:
        delete_run(conn, dag_id, dag_run_id)


@router.get("/{dag_run_id}/wait", response_class=StreamingResponse)
@checks_team
def wait_dag_run_until_finished(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    interval: Annotated[float, Query(ge=0.001, le=86400)] = 10,
    result: Annotated[list[str] | None, Query()] = None,
) -> StreamingResponse:
    """A line of JSON now, one every `interval` seconds, and the last at the moment that the run finishes."""
    with services.database.read() as conn:
        run = find_run(conn, dag_id, dag_run_id)
    if result:
        ownership.require_readable(http.auth.reach, run)
    own = exchange.current.get()

    async def lines() -> AsyncIterator[bytes]:
        with services.run_waiter.watch(run.id) as ended:
            while True:
                ended.clear()
                try:
                    state = await own.run_in_slot(_state_of, services, dag_id, dag_run_id)
                except OUTAGES:
                    await asyncio.sleep(OUTAGE_PAUSE_SECONDS)
                    continue
                if state not in LIVE and result:
                    async for piece in own.stream_in_slots(gathered(_with_results(services, run.id, state, result))):
                        yield piece
                    return
                yield msgspec.json.encode({"state": state}) + b"\n"
                if state not in LIVE:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), max(interval, services.run_waiter.shortest_interval()))

    return StreamingResponse(lines(), media_type="application/x-ndjson")


def _state_of(services: Services, dag_id: str, run_id: str) -> RunState:
    with services.database.read() as conn:
        return RunState(find_run(conn, dag_id, run_id).state)


def _with_results(services: Services, run_row: int, state: RunState, wanted: list[str]) -> Iterator[bytes]:
    """Yield the last line of a wait. It leaves out the tasks that returned nothing, and `results` if all did."""
    yield msgspec.json.encode({"state": state})[:-1]
    has_any = False
    for task_id in dict.fromkeys(wanted):
        pages = return_values(services.database, run_row, task_id)
        if not (first := next(pages, None)):
            continue
        yield (b"," if has_any else b',"results":{') + msgspec.json.encode(task_id) + b":"
        has_any, as_json = True, partial(json_pieces, services.values.masked, RETURN_KEY)
        if UNMAPPED in first:
            yield from as_json(first[UNMAPPED])
        else:
            texts = (text for page in chain([first], pages) for text in page.values())
            yield from chain([b"["], joined(map(as_json, texts)), [b"]"])
    yield b"}}\n" if has_any else b"}\n"
