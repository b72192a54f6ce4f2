"""Pools, and how full they are."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rayflow.model.api import rest
from rayflow.model.api.selection import Selection
from rayflow.model.dag_spec import DEFAULT_POOL
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.states import TaskState
from rayflow.operations.checks.stale_edits import require_version, version_of
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import missing
from rayflow.operations.specs import SpecReader
from rayflow.store import pools
from rayflow.store.coordination import outbox
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import task_instances

UNLIMITED = -1
COUNTED = (TaskState.RUNNING, TaskState.QUEUED, TaskState.SCHEDULED, TaskState.DEFERRED)


def add_pool(conn: Connection, name: str, slots: int, description: str | None, **flags: bool) -> None:
    check_name("A pool's name", name)
    row = {"name": name, "slots": slots, "description": description, **flags}
    if not pools.table.add(conn, row):
        raise ConflictError(f"The pool {name!r} already exists")
    outbox.send(conn, outbox.Subject.POOL, [name])


def edit_pool(conn: Connection, name: str, changes: Mapping[str, Any], version: str | None) -> None:
    require_version(f"The pool {name!r}", pools.table.get(conn, name, lock=True) or missing("pool", name), version)
    put_pool(conn, name, changes)


def put_pool(conn: Connection, name: str, changes: Mapping[str, Any]) -> None:
    """Create or change a pool. None leaves a field as it is, except that it unsets the description."""
    stored = row._asdict() if (row := pools.table.get(conn, name)) else {"name": name}
    pools.table.put(
        conn, stored | {key: value for key, value in changes.items() if value is not None or key == "description"}
    )
    outbox.send(conn, outbox.Subject.POOL, [name])


def delete_pool(conn: Connection, name: str) -> None:
    if name == DEFAULT_POOL:
        raise InvalidError(f"{DEFAULT_POOL} cannot be deleted, since tasks that name no pool are in it")
    if not pools.table.remove(conn, name):
        missing("pool", name)
    outbox.send(conn, outbox.Subject.POOL, [name])


def show_pool(conn: Connection, name: str) -> rest.Pool:
    return _with_usage(conn, [pools.table.get(conn, name) or missing("pool", name)])[0]


def list_pools(conn: Connection, selection: Selection) -> tuple[list[rest.Pool], int]:
    rows, total = pools.table.page(conn, selection)
    return _with_usage(conn, rows), total


def _with_usage(conn: Connection, rows: Sequence[Record]) -> list[rest.Pool]:
    used: dict[tuple[str, TaskState], float] = defaultdict(float)
    of_gpus = {row.name for row in rows if row.counts_gpus}
    reader = SpecReader(conn)
    for version_id, task_id, state, run_of_child, count, gpus in task_instances.count_live(conn, COUNTED):
        task = reader.task(version_id, task_id, run_of_child)
        if task.pool not in of_gpus:
            used[task.pool, state] += task.pool_slots * count
            continue
        # The share that a request for GPU memory has is known only once it has a card.
        is_placed = task.request.gpu_memory and gpus and state in (TaskState.QUEUED, TaskState.RUNNING)
        used[task.pool, state] += (gpus if is_placed else task.request.gpus_on(None) * count) * task.request.processes

    def describe(row: Record) -> rest.Pool:
        running, queued, scheduled, deferred = (used[row.name, state] for state in COUNTED)
        occupied = _whole(running + queued + (deferred if row.include_deferred else 0))
        return rest.Pool(
            **row._asdict(),
            version=version_of(row),
            occupied_slots=occupied,
            running_slots=_whole(running),
            queued_slots=_whole(queued),
            scheduled_slots=_whole(scheduled),
            deferred_slots=_whole(deferred),
            open_slots=UNLIMITED if row.slots == UNLIMITED else max(row.slots - occupied, 0),
        )

    return list(map(describe, rows))


def _whole(slots: float) -> int:
    return math.ceil(round(slots, 4))
