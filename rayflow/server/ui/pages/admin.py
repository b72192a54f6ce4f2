"""Pools, variables, connections and the audit log."""

from fastapi import APIRouter, Request, Response

from rayflow.model.access import Right
from rayflow.model.api.selection import Condition
from rayflow.operations import pools, teams
from rayflow.operations.auth import audit
from rayflow.server.auth.permissions import needs
from rayflow.server.services import Secrets, Services, ServicesDep
from rayflow.server.ui.paging import Paging
from rayflow.server.ui.rendering import fragment, page

router = APIRouter()


@router.get("/pools")
def pools_page(services: ServicesDep, http: Request, pager: Paging) -> Response:
    with services.database.read() as conn:
        rows, total = pools.list_pools(conn, pager.selection(searched="pool_name"))
    return page(services, http, "pools.html", pager=pager, rows=rows, total=total)


@router.get("/variables")
@needs(Right.OPERATE)
def variables_page(services: ServicesDep, secrets: Secrets, http: Request, pager: Paging) -> Response:
    rows, total = secrets.list_variables(pager.selection(searched="variable_key"))
    return page(services, http, "variables.html", pager=pager, rows=rows, total=total)


@router.get("/connections")
@needs(Right.OPERATE)
def connections_page(services: ServicesDep, secrets: Secrets, http: Request, pager: Paging) -> Response:
    rows, total = secrets.list_connections(pager.selection(searched="connection_id"))
    return page(services, http, "connections.html", pager=pager, rows=rows, total=total)


@router.get("/audit")
@needs(Right.ADMINISTER)
def audit_page(services: ServicesDep, http: Request, pager: Paging, owner: str = "", dag_id: str = "") -> Response:
    narrowed = (Condition(name, "is", value) for name, value in (("owner", owner), ("dag_id", dag_id)) if value)
    with services.database.read() as conn:
        rows, total = audit.list_events(conn, pager.selection(*narrowed, searched="event", order_by=["-id"]))
    return page(services, http, "audit.html", pager=pager, rows=rows, total=total)


@router.get("/dialogs/pool")
@needs(Right.OPERATE)
def pool_dialog(services: ServicesDep, http: Request, name: str | None = None) -> Response:
    with services.database.read() as conn:
        return fragment(http, "dialogs/pool.html", pool=name and pools.show_pool(conn, name))


@router.get("/dialogs/variable")
@needs(Right.CONFIGURE)
def variable_dialog(services: ServicesDep, secrets: Secrets, http: Request, name: str | None = None) -> Response:
    return fragment(
        http,
        "dialogs/variable.html",
        variable=name and secrets.show_variable(name),
        teams=_teams_to_offer(services, http),
    )


@router.get("/dialogs/connection")
@needs(Right.CONFIGURE)
def connection_dialog(services: ServicesDep, secrets: Secrets, http: Request, name: str | None = None) -> Response:
    return fragment(
        http,
        "dialogs/connection.html",
        connection=name and secrets.show_connection(name),
        teams=_teams_to_offer(services, http),
    )


def _teams_to_offer(services: Services, http: Request) -> list[str]:
    """Only an admin has a choice. What anyone else adds is their own team's."""
    if not http.auth.reach.is_unlimited:
        return []
    with services.database.read() as conn:
        return [team.name for team in teams.list_teams(conn)]
