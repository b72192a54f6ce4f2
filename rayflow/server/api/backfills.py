"""Backfills."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import Field

from rayflow.model.access import Reach
from rayflow.model.api.rest_backfills import Backfill, BackfillPreview, Reprocess
from rayflow.operations.backfills import control, creation
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import LARGEST_INT, Body, Id, Listing, Moment, Text
from rayflow.server.services import ServicesDep

router = APIRouter(prefix="/backfills", tags=["Backfill"])


class BackfillListing(Listing):
    dag_id: str | None = None


class BackfillBody(Body):
    dag_id: Text
    from_date: Moment
    to_date: Moment
    dag_run_conf: dict[str, Any] | None = None
    reprocess_behavior: Reprocess = "none"
    max_active_runs: Annotated[int, Field(ge=1, le=LARGEST_INT)] = 10
    run_backwards: bool = False
    run_on_latest_version: bool | None = None

    def request(self, reach: Reach) -> creation.BackfillRequest:
        return creation.BackfillRequest(
            self.dag_id,
            self.from_date,
            self.to_date,
            self.dag_run_conf,
            self.reprocess_behavior,
            self.max_active_runs,
            self.run_backwards,
            self.run_on_latest_version,
            reach,
        )


@dataclass
class Backfills:
    backfills: list[Backfill]
    total_entries: int


@router.get("")
def list_backfills(services: ServicesDep, http: Request, query: Annotated[BackfillListing, Query()]) -> Backfills:
    with services.database.read() as conn:
        return Backfills(*control.list_backfills(conn, query.selection(services), query.dag_id, http.auth.reach))


@router.post("")
@checks_team
def create_backfill(services: ServicesDep, http: Request, body: BackfillBody) -> Backfill:
    backfill_id = creation.create(services.database, body.request(http.auth.reach), http.user, services.secrets_store)
    return get_backfill(services, http, backfill_id)


@router.post("/dry_run")
@checks_team
def create_backfill_dry_run(services: ServicesDep, http: Request, body: BackfillBody) -> BackfillPreview:
    dates, left_alone = creation.preview(services.database, body.request(http.auth.reach))
    return BackfillPreview(backfills=dates, total_entries=len(dates), left_alone=left_alone)


@router.get("/{backfill_id}")
def get_backfill(services: ServicesDep, http: Request, backfill_id: Id) -> Backfill:
    with services.database.read() as conn:
        return control.show(conn, backfill_id, http.auth.reach)


@router.put("/{backfill_id}/pause")
def pause_backfill(services: ServicesDep, http: Request, backfill_id: Id) -> Backfill:
    with services.database.write() as conn:
        control.set_paused(conn, backfill_id, True)
        return control.show(conn, backfill_id, http.auth.reach)


@router.put("/{backfill_id}/unpause")
def unpause_backfill(services: ServicesDep, http: Request, backfill_id: Id) -> Backfill:
    with services.database.write() as conn:
        control.set_paused(conn, backfill_id, False)
        return control.show(conn, backfill_id, http.auth.reach)


@router.put("/{backfill_id}/cancel")
def cancel_backfill(services: ServicesDep, http: Request, backfill_id: Id) -> Backfill:
    with services.database.write() as conn:
        control.cancel(conn, backfill_id, http.user)
        return control.show(conn, backfill_id, http.auth.reach)
