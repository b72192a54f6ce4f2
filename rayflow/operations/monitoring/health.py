"""Whether the database and each component are up."""

from datetime import UTC, datetime

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from rayflow.store.coordination import heartbeats
from rayflow.store.db.database import OUTAGES, Database


def health_of(database: Database) -> dict[str, dict[str, str | None]]:
    """Report in the shape of Airflow's health route. A triggerer that has never run has no status."""
    beats = _heartbeats(database)
    health: dict[str, dict[str, str | None]] = {"metadatabase": {"status": _status(beats is not None)}}
    for component in ("scheduler", "dag_processor", "triggerer"):
        latest = (beats or {}).get(component)
        is_optional = component == "triggerer" and latest is None
        is_alive = latest is not None and datetime.now(UTC) - latest < heartbeats.LONGEST_SILENCE
        health[component] = {
            "status": None if is_optional else _status(is_alive),
            f"latest_{component}_heartbeat": latest.isoformat() if latest else None,
        }
    return health


# The first try may only find that a pooled connection has died.
@retry(retry=retry_if_exception_type(OUTAGES), stop=stop_after_attempt(2), retry_error_callback=lambda _: None)
def _heartbeats(database: Database) -> dict[str, datetime] | None:
    """Read the latest heartbeats, or return None if the database is down."""
    with database.read() as conn:
        return heartbeats.latest(conn)


def _status(is_healthy: bool) -> str:
    return "healthy" if is_healthy else "unhealthy"
