"""Handing committed attempts to the fleet: this leader's own, and those that it finds in flight."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime

from msgspec.structs import replace

from rayflow.core import orders
from rayflow.core.admission import Dispatch
from rayflow.core.hosts import Host
from rayflow.core.run import Run
from rayflow.model.cluster import Shape
from rayflow.model.envelopes import DataKey
from rayflow.model.requests import Request
from rayflow.model.rows import AttemptRow
from rayflow.model.states import TaskState
from rayflow.scheduler.calls import Pending
from rayflow.scheduler.faults import Blaming
from rayflow.scheduler.fleet import Fleet


def send_all(fleet: Fleet, dispatches: Iterable[Dispatch], token_for: Callable[[int], str], data_key: DataKey) -> None:
    batches: dict[Host, list[tuple[Run, list[AttemptRow]]]] = defaultdict(list)
    for dispatch in dispatches:
        for rank, host in enumerate(dispatch.host.members):
            batches[host].append((dispatch.run, [dispatch.attempts[rank]] if host.gang else dispatch.attempts))
    for host, parts in batches.items():
        batch = []
        for run, attempts in parts:
            with Blaming(run.row.id):
                batch.append(orders.assignment(run, attempts, token_for, data_key))
        if host.gang:
            batch[0].orders[0].rank = orders.rank_of(host)
        pending: dict[int, Pending] = {}
        for run, attempts in parts:
            pending |= dict.fromkeys((attempt.id for attempt in attempts), _pending(run, attempts[0]))
        fleet.dispatch(host, batch, pending, parts[0][1][0].lead_id)


def adopt_all(fleet: Fleet, runs: Iterable[Run], seen_at: datetime) -> None:
    """`seen_at` is when the leader before this one was last heard."""
    by_host: dict[str, list[tuple[Run, AttemptRow]]] = defaultdict(list)
    for run in runs:
        for attempt in run.attempts.values():
            if attempt.host and attempt.state is not TaskState.SCHEDULED:
                by_host[attempt.host].append((run, attempt))
    for host_id, found in by_host.items():
        run, first = found[0]
        assert first.executor and first.node
        task = None if first.callback else run.graph.tasks.get(first.task_id)
        # The row says what it holds, since a clear may have moved its run to a version that asks for something else.
        held = {"num_cpus": first.cpus or 0, "num_gpus": first.gpus or 0, "memory": first.memory or 0}
        shape = Shape(first.executor, replace(task.spec.request if task else Request(), **held))
        host = Host(host_id, shape, first.node, tuple(map(int, first.devices.split(","))) if first.devices else ())
        fleet.adopt(host, {attempt.id: _pending(run, attempt) for run, attempt in found}, first.lead_id, seen_at)


def _pending(run: Run, attempt: AttemptRow) -> Pending:
    if attempt.callback or (task := run.graph.tasks.get(attempt.task_id)) is None:
        return Pending(run.row.id, is_callback=attempt.callback is not None)
    return Pending(run.row.id, task.spec.execution_timeout, task.spec.care.progress_timeout)
