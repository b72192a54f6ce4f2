"""Teams."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from rayflow.model.access import Right
from rayflow.model.api.rest_teams import TeamInfo
from rayflow.operations import teams
from rayflow.operations.monitoring.cluster import cluster_view, with_use
from rayflow.server.auth.permissions import needs
from rayflow.server.inputs import Body, Text
from rayflow.server.services import ServicesDep

router = APIRouter(prefix="/teams", tags=["Team"])


class QuotaBody(Body):
    accelerator_type: Annotated[Text | None, Field(description="Sets the terms for this type alone")] = None
    gpus: float = 0
    max_gpus: Annotated[float | None, Field(description="Null lifts the ceiling")] = None
    weight: Annotated[float | None, Field(description="Null is 1, or for a type the team's own")] = None


@dataclass
class Teams:
    teams: list[TeamInfo]
    total_entries: int


@router.get("")
def get_teams(services: ServicesDep) -> Teams:
    """Each team's `use` is what it holds, borrows and waits for. It is null while no scheduler answers."""
    with services.database.read() as conn:
        found = teams.list_teams(conn)
    view = cluster_view(services.database) if found else None
    return Teams(with_use(found, view), len(found))


@router.get("/{name}")
def get_team(services: ServicesDep, name: str) -> TeamInfo:
    with services.database.read() as conn:
        return teams.show_team(conn, name)


@router.put("/{name}")
@needs(Right.ADMINISTER)
def put_team(services: ServicesDep, name: str, body: QuotaBody) -> TeamInfo:
    """Creates or changes a team. What is left out stays as it was."""
    with services.database.write() as conn:
        teams.set_team(conn, name, body.accelerator_type, body.changes(None, ["gpus", "max_gpus", "weight"]))
        return teams.show_team(conn, name)


@router.delete("/{name}", status_code=204)
@needs(Right.ADMINISTER)
def delete_team(services: ServicesDep, name: str, accelerator_type: str | None = None) -> None:
    """With `accelerator_type`, drops only the team's terms for that type."""
    with services.database.write() as conn:
        if accelerator_type is None:
            teams.delete_team(conn, services.settings, name)
        else:
            teams.drop_type(conn, name, accelerator_type)
