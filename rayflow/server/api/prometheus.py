"""`/metrics`, for Prometheus. They are read from the database, so every API server gives the same."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rayflow.model.api.selection import Selection
from rayflow.operations.pools import list_pools
from rayflow.server.services import Context
from rayflow.store.coordination import heartbeats
from rayflow.store.db.database import Connection
from rayflow.store.definitions import dag_files
from rayflow.store.runs import attempts, dag_runs, task_instances

router = APIRouter(tags=["Monitor"])

RECENT = timedelta(days=35)


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"rayflow_{name}", meaning, labels=labels)
    for *values, number in rows:
        number = number.timestamp() if isinstance(number, datetime) else number
        gauge.add_metric([str(value or "none") for value in values], number)
    return gauge


class _Readings(Collector):
    def __init__(self, conn: Connection) -> None:
        self._conn = conn

    def collect(self) -> Iterator[GaugeMetricFamily]:
        conn, by_state = self._conn, ("dag_id", "state")
        yield _gauge("dag_runs", "Runs that have not ended.", by_state, dag_runs.count_live(conn))
        yield _gauge(
            "task_instances", "Task instances of those runs.", by_state, task_instances.count_live_by_dag(conn)
        )
        endings = dag_runs.last_end_dates(conn, datetime.now(UTC) - RECENT)
        yield _gauge("last_run_end_timestamp_seconds", "When a run last ended in a state.", by_state, endings)
        beats = heartbeats.latest(conn).items()
        yield _gauge("heartbeat_timestamp_seconds", "When a component was last heard.", ["component"], beats)
        pools = list_pools(conn, Selection())[0]
        slots = ((p.name, use, getattr(p, f"{use}_slots")) for p in pools for use in ("open", "occupied", "scheduled"))
        yield _gauge("pool_slots", "Slots by use. -1 is unlimited.", ("pool", "use"), slots)
        yield _gauge("import_errors", "Files that do not load.", (), [[dag_files.count_import_errors(conn)]])
        yield _gauge("gpus_held", "GPUs that attempts hold.", (), [[attempts.gpus_held(conn)]])


@router.get("/metrics", response_class=Response)
def get_prometheus_metrics(services: Context) -> Response:
    with services.database.read() as conn:
        return Response(generate_latest(_Readings(conn)), media_type=CONTENT_TYPE_LATEST)
