"""Version and health."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter

from rayflow.server.services import Context
from rayflow.server.shared_lookups import SharedLookups
from rayflow.store.coordination import heartbeats
from rayflow.store.db.database import OUTAGES, Database
from rayflow.version import __version__

router = APIRouter(tags=["Monitor"])

LONGEST_SILENCE = timedelta(seconds=30)
_lookups = SharedLookups(threads=1)


@router.get("/version")
async def get_version() -> dict[str, str | None]:
    return {"version": __version__, "git_version": None}


@router.get("/monitor/health")
async def get_health(services: Context) -> dict[str, dict[str, str | None]]:
    """Always answers 200, as Airflow's does. The statuses are in the body."""
    return await _lookups.call(health_of, services.database)


def health_of(database: Database) -> dict[str, dict[str, str | None]]:
    beats = _heartbeats(database)
    health: dict[str, dict[str, str | None]] = {"metadatabase": {"status": _status(beats is not None)}}
    for component in ("scheduler", "dag_processor", "triggerer"):
        latest = (beats or {}).get(component)
        is_optional = component == "triggerer" and latest is None
        health[component] = {
            "status": None if is_optional else _status(bool(latest and datetime.now(UTC) - latest < LONGEST_SILENCE)),
            f"latest_{component}_heartbeat": latest.isoformat() if latest else None,
        }
    return health


def _heartbeats(database: Database) -> dict[str, datetime] | None:
    # The first try may only find that a pooled connection has died.
    for _ in range(2):
        with suppress(*OUTAGES), database.read() as conn:
            return heartbeats.latest(conn)
    return None


def _status(is_healthy: bool) -> str:
    return "healthy" if is_healthy else "unhealthy"
