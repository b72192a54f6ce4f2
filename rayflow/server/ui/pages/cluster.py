"""Teams, nodes and their GPUs, warm actors, the queue, and GPU-hours."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from rayflow.model.errors import NotFoundError
from rayflow.operations.monitoring import usage
from rayflow.operations.monitoring.cluster import cluster_view, with_use
from rayflow.operations.teams import list_teams
from rayflow.server.services import ServicesDep
from rayflow.server.ui import formats, links
from rayflow.server.ui.charts import Bar, Bars
from rayflow.server.ui.rendering import page

router = APIRouter()


@router.get("/cluster")
def cluster_page(
    services: ServicesDep, http: Request, by: Literal["dag", "owner", "pool", "team", "user"] = "dag"
) -> Response:
    with services.database.read() as conn:
        daily = {total.name: total.gpu_hours for total in usage.gpu_totals(conn, "day", None, None)}
        totals = usage.gpu_totals(conn, by, None, None)
        teams = list_teams(conn)
    today = datetime.now(UTC).date()
    days = (
        today.fromordinal(number) for number in range((today - usage.USUAL_SPAN).toordinal(), today.toordinal() + 1)
    )
    bars = [
        Bar(hours := daily.get(str(day), 0), "accent", f"{day:%b %-d}", f"{day}: {formats.number(hours)} GPU-hours")
        for day in days
    ]
    view = cluster_view(services.database)
    return page(
        services, http, "cluster.html", view=view, teams=with_use(teams, view), bars=Bars(bars), totals=totals, by=by
    )


@router.get("/cluster/actors/{actor_id}")
def ray_actor(services: ServicesDep, actor_id: str) -> Response:
    """Redirect to an actor in Ray's dashboard. Only the scheduler knows where that is, so it is asked at each click."""
    view = cluster_view(services.database)
    if not (view and view.ray_dashboard_url):
        raise NotFoundError("No scheduler is answering that knows of a Ray dashboard")
    return RedirectResponse(f"{view.ray_dashboard_url}/#/actors/{links.part(actor_id)}")
