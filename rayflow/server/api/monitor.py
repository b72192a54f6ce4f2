"""Version and health."""

from fastapi import APIRouter

from rayflow.operations.monitoring.health import health_of
from rayflow.server.services import ServicesDep
from rayflow.server.shared_lookups import SharedLookups
from rayflow.version import __version__

router = APIRouter(tags=["Monitor"])

_lookups = SharedLookups(threads=1)


@router.get("/version")
async def get_version() -> dict[str, str | None]:
    return {"version": __version__, "git_version": None}


@router.get("/monitor/health")
async def get_health(services: ServicesDep) -> dict[str, dict[str, str | None]]:
    """Always answers 200, as Airflow's does. The statuses are in the body."""
    return await _lookups.call(health_of, services.database)
