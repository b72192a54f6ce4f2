"""The numbers that describe an installation, for a monitoring system. They are read from the database."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from rayflow.model.api.selection import Selection
from rayflow.operations.pools import list_pools
from rayflow.store.coordination import heartbeats
from rayflow.store.db.database import Connection
from rayflow.store.definitions import dag_files
from rayflow.store.runs import attempts, dag_runs, task_instances

RECENT = timedelta(days=35)


class Gauge(NamedTuple):
    name: str
    meaning: str
    labels: Sequence[str]
    # Each has a value for each label, and then a number or a time.
    rows: Iterable[Sequence[Any]]


def read_gauges(conn: Connection) -> Iterator[Gauge]:
    by_state = ("dag_id", "state")
    yield Gauge("dag_runs", "Runs that have not ended.", by_state, dag_runs.count_live(conn))
    yield Gauge("task_instances", "Task instances of those runs.", by_state, task_instances.count_live_by_dag(conn))
    endings = dag_runs.last_end_dates(conn, datetime.now(UTC) - RECENT)
    yield Gauge("last_run_end_timestamp_seconds", "When a run last ended in a state.", by_state, endings)
    beats = heartbeats.latest(conn).items()
    yield Gauge("heartbeat_timestamp_seconds", "When a component was last heard.", ["component"], beats)
    pools = list_pools(conn, Selection())[0]
    slots = ((p.name, use, getattr(p, f"{use}_slots")) for p in pools for use in ("open", "occupied", "scheduled"))
    yield Gauge("pool_slots", "Slots by use. -1 is unlimited.", ("pool", "use"), slots)
    yield Gauge("import_errors", "Files that do not load.", (), [[dag_files.count_import_errors(conn)]])
    yield Gauge("gpus_held", "GPUs that attempts hold.", (), [[attempts.gpus_held(conn)]])
