"""Writing the work orders for queued attempts."""

from collections.abc import Callable, Sequence
from itertools import chain

import msgspec

from rayflow.core.cluster.workers import Worker
from rayflow.core.runs import callbacks
from rayflow.core.runs.kept_values import LARGEST_KEPT
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED, ValueRef
from rayflow.model.deferral import Resumption
from rayflow.model.envelopes import DataKey
from rayflow.model.protocol.children import ChildCall
from rayflow.model.protocol.ports import LOOPBACK, LOOPBACK_INTERFACES
from rayflow.model.protocol.work import Assignment, CacheMode, Input, Order, Rank, RunInfo
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import FINISHED

# A mapped task gets its inputs again with every batch, so it fetches and caches them much sooner.
LARGEST_SENT_ONCE = 16 * LARGEST_KEPT


def run_info(run: Run) -> RunInfo:
    row = run.row
    return RunInfo(
        id=row.id,
        dag_id=row.dag_id,
        run_id=row.run_id,
        run_type=row.run_type,
        run_after=row.run_after,
        snapshot_id=row.snapshot_id,
        file=run.graph.header.file,
        conf=row.conf,
        logical_date=row.logical_date,
        data_interval_start=row.data_interval_start,
        data_interval_end=row.data_interval_end,
        start_date=row.start_date,
        clear_number=row.clear_number,
        has_env=row.env is not None,
        is_resumable=run.graph.header.is_resumable,
        resumed_from=row.resumed_from,
        team=row.team,
        triggered_by=row.triggered_by,
        extensions=run.graph.header.extensions,
    )


def assignment(
    run: Run, attempts: Sequence[AttemptRow], token_for: Callable[[int], str], data_key: DataKey | None = None
) -> Assignment:
    """What a worker needs to run attempts of one task, or one callback."""
    orders = [_order(run, attempt, token_for(attempt.id)) for attempt in attempts]
    made = Assignment(run_info(run), attempts[0].task_id, [], orders, data_key)
    if attempts[0].task_id == callbacks.NO_TASK:
        made.task_id = None
    elif task_run := run.task_runs.get(attempts[0].task_id):
        made.inputs = [sent for ref in task_run.spec.inputs if (sent := _input(run, task_run, ref, orders))]
        made.needed_keys = (RETURN_KEY,) if task_run.spec.parent else tuple(task_run.task.needed_keys)
    return made


def rank_of(worker: Worker, gang_id: int) -> Rank:
    """A worker's place in its gang, as `torchrun` would tell it."""
    first, nodes = worker.gang[0].ready, list(dict.fromkeys(member.node_id for member in worker.gang))
    assert first is not None
    local = [member for member in worker.gang if member.node_id == worker.node_id]
    # Scripts pick their GPU by LOCAL_RANK, so each rank's first comes before any second. CUDA refuses a list that
    # repeats a device, so ranks that share one have the same LOCAL_RANK.
    in_turns = zip(*map(_devices_of, local), strict=True)
    devices, own = list(dict.fromkeys(chain.from_iterable(in_turns))), _devices_of(worker)
    values = {
        "RANK": worker.gang.index(worker),
        "WORLD_SIZE": len(worker.gang),
        "LOCAL_RANK": devices.index(own[0]) if own else local.index(worker),
        "LOCAL_WORLD_SIZE": len(local),
        "NODE_RANK": nodes.index(worker.node_id),
        "GROUP_RANK": nodes.index(worker.node_id),
        "GROUP_WORLD_SIZE": len(nodes),
        "MASTER_ADDR": LOOPBACK if len(nodes) == 1 else first.address,
        "MASTER_PORT": first.port,
        "CUDA_VISIBLE_DEVICES": ",".join(devices),
    }
    if values["MASTER_ADDR"] == LOOPBACK:
        values |= LOOPBACK_INTERFACES
    return Rank(gang_id, worker.gang.index(worker), {name: str(value) for name, value in values.items()})


def _devices_of(worker: Worker) -> list[str]:
    assert worker.ready is not None
    return list(filter(None, worker.ready.devices.split(",")))


def _order(run: Run, attempt: AttemptRow, token: str) -> Order:
    order = Order(attempt.id, UNMAPPED, attempt.try_number, max_tries=0, token=token)
    if attempt.callback:
        order.callback = callbacks.request_of(attempt)
        if attempt.task_id == callbacks.NO_TASK:
            return order
    order.map_index = attempt.map_index
    if instance := run.instance(attempt.task_id, attempt.map_index):
        order.max_tries, order.checkpoints_after = instance.max_tries, instance.checkpoints_after or 0
        order.first_started_at, order.try_started_at = instance.first_start, instance.start_date
        if run.task_runs[instance.task_id].spec.policy.cache or run.row.resumed_from:
            order.cache = _cache_mode(run, instance)
        if child := run.children.get((instance.task_id, instance.map_index)):
            order.call = ChildCall(child.function, child.arguments)
        if instance.resumption:
            order.resumption = msgspec.json.decode(instance.resumption, type=Resumption)
    return order


def _cache_mode(run: Run, instance: InstanceRow) -> CacheMode:
    if instance.clears:
        return "refresh"
    return "probe" if run.needs_probe(instance) else "use"


def _input(run: Run, reader: TaskRunState, ref: ValueRef, orders: list[Order]) -> Input | None:
    """An upstream task's values, if they are final. The worker asks for anything else when it needs it."""
    source = run.task_runs.get(ref.task_id)
    if source is None:
        return None
    kept = source.values[ref.key]
    if source.task.aligned_with(reader.task):
        instances = (source.instances.get(order.map_index) for order in orders)
        values = kept.data(i.map_index for i in instances if i and i.state in FINISHED)
        return Input(ref.task_id, ref.key, run.row.revision, values, complete=False) if values else None
    if not source.is_finished:
        return None
    limit = LARGEST_SENT_ONCE if reader.spec.expansion is None else LARGEST_KEPT
    return Input(ref.task_id, ref.key, run.row.revision, kept.data() if kept.size <= limit else None)
