"""Handing committed attempts to the batch tracker: this leader's own, and those that it finds in flight."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime

from msgspec.structs import replace

from rayflow.core.cluster.batches import Pending
from rayflow.core.cluster.workers import Worker
from rayflow.core.queueing.admission import Dispatch
from rayflow.core.queueing.scheduling_classes import tenant_of
from rayflow.core.runs import orders
from rayflow.core.runs.run import Run
from rayflow.model.envelopes import DataKey
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.resources import ResourceRequest
from rayflow.model.rows import AttemptRow
from rayflow.model.states import TaskState
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.workers.batch_tracker import BatchTracker


def send_all(
    tracker: BatchTracker,
    dispatches: Iterable[Dispatch],
    token_for: Callable[[int], str],
    data_keys: Mapping[str | None, DataKey | None],
) -> None:
    """Send each worker all that it has been given in this pass, as one batch."""
    batches: dict[Worker, list[tuple[Run, list[AttemptRow]]]] = defaultdict(list)
    for dispatch in dispatches:
        if dispatch.worker.gang:
            for worker, attempt in zip(dispatch.worker.gang, dispatch.attempts, strict=True):
                batches[worker].append((dispatch.run, [attempt]))
        else:
            batches[dispatch.worker].append((dispatch.run, dispatch.attempts))
    for worker, parts in batches.items():
        assignments, pending = [], dict[int, Pending]()
        for run, attempts in parts:
            with RunErrorBoundary(run.row.id):
                assignments.append(orders.assignment(run, attempts, token_for, data_keys.get(run.row.team)))
            pending |= dict.fromkeys((attempt.id for attempt in attempts), _pending(run, attempts[0]))
        if worker.gang:
            _, (attempt,) = parts[0]
            assignments[0].orders[0].rank = orders.rank_of(worker, attempt.lead_id)
        tracker.send(worker, assignments, pending, assignments[0].orders[0].lead_id)


def adopt_all(tracker: BatchTracker, runs: Iterable[Run], seen_at: datetime) -> None:
    """Take over the attempts that are in flight. `seen_at` is when the leader before this one was last heard."""
    by_worker: dict[str, list[tuple[Run, AttemptRow]]] = defaultdict(list)
    for run in runs:
        for attempt in run.attempts.values():
            if attempt.worker and attempt.state is not TaskState.SCHEDULED:
                by_worker[attempt.worker].append((run, attempt))
    gangs: dict[int, list[Worker]] = defaultdict(list)
    # In the order of their ids, which is that of a gang's ranks.
    for found in sorted(by_worker.values(), key=lambda found: found[0][1].id):
        run, first = found[0]
        worker = _worker_of(run, first)
        if first.rank is not None:
            worker.gang = gangs[first.lead_id]
            worker.gang.append(worker)
        tracker.adopt(worker, {attempt.id: _pending(run, attempt) for run, attempt in found}, first.lead_id, seen_at)


def _worker_of(run: Run, attempt: AttemptRow) -> Worker:
    assert attempt.executor and attempt.node and attempt.worker
    task = None if attempt.callback else run.graph.tasks.get(attempt.task_id)
    # The row says what it holds, since a clear may have moved its run to a version that asks for something else.
    held = {"num_cpus": attempt.cpus or 0, "num_gpus": attempt.gpus or 0, "memory": attempt.memory or 0}
    request = replace(task.spec.request if task else ResourceRequest(), **held, gpu_memory=0)
    sched_class = SchedulingClass(
        attempt.executor, request, tenant=tenant_of(run.row, task.spec if task else None, request)
    )
    devices = tuple(map(int, attempt.devices.split(","))) if attempt.devices else ()
    return Worker(attempt.worker, sched_class, attempt.node, devices, fills_gap=bool(attempt.fills_gap))


def _pending(run: Run, attempt: AttemptRow) -> Pending:
    if attempt.callback or (task := run.graph.tasks.get(attempt.task_id)) is None:
        return Pending(run.row.id, is_callback=attempt.callback is not None)
    return Pending(
        run.row.id, task.spec.execution_timeout, task.spec.policy.progress_timeout, is_later_rank=bool(attempt.rank)
    )
