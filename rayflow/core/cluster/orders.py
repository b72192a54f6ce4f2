"""Writing the work orders for queued attempts."""

from collections.abc import Callable, Sequence

import msgspec

from rayflow.core.cluster.workers import Worker
from rayflow.core.runs.kept_values import LARGEST_KEPT
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.model.dag_spec import ValueRef
from rayflow.model.envelopes import DataKey
from rayflow.model.protocol.deferral import Resumption
from rayflow.model.protocol.ports import LOOPBACK
from rayflow.model.protocol.work import Assignment, Input, Order, Rank, RunInfo
from rayflow.model.rows import AttemptRow
from rayflow.model.states import FINISHED

# A mapped task gets its inputs again with every batch, so it fetches and caches them much sooner.
LARGEST_SENT_ONCE = 16 * LARGEST_KEPT


def run_info(run: Run) -> RunInfo:
    row = run.row
    return RunInfo(
        row.id,
        row.dag_id,
        row.run_id,
        row.run_type,
        row.run_after,
        row.snapshot_id,
        run.graph.header.file,
        row.conf,
        row.logical_date,
        row.data_interval_start,
        row.data_interval_end,
        row.start_date,
        row.clear_number,
        row.env is not None,
    )


def assignment(
    run: Run, attempts: Sequence[AttemptRow], token_for: Callable[[int], str], data_key: DataKey | None = None
) -> Assignment:
    """`attempts` all belong to one task."""
    task_id = attempts[0].task_id
    orders = [_order(run, attempt, token_for(attempt.id)) for attempt in attempts]
    node = run.task_runs.get(task_id)
    inputs = [sent for ref in node.spec.inputs if (sent := _input(run, node, ref, orders))] if node else []
    return Assignment(run_info(run), task_id, inputs, orders, data_key, tuple(node.task.needed_keys) if node else ())


def rank_of(worker: Worker) -> Rank:
    """Each rank sees the GPUs of its whole gang on its node, since scripts pick theirs by LOCAL_RANK."""
    first, nodes = worker.gang[0].ready, list(dict.fromkeys(member.node for member in worker.gang))
    assert first is not None
    local = [member for member in worker.gang if member.node == worker.node]
    devices = [device for member in local if member.ready for device in member.ready.devices.split(",")]
    values = {
        "RANK": worker.gang.index(worker),
        "WORLD_SIZE": len(worker.gang),
        "LOCAL_RANK": local.index(worker),
        "LOCAL_WORLD_SIZE": len(local),
        "NODE_RANK": nodes.index(worker.node),
        "GROUP_RANK": nodes.index(worker.node),
        "GROUP_WORLD_SIZE": len(nodes),
        "MASTER_ADDR": LOOPBACK if len(nodes) == 1 else first.address,
        "MASTER_PORT": first.port,
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(filter(None, devices))),
    }
    if values["MASTER_ADDR"] == LOOPBACK:
        values |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return Rank(worker.gang.index(worker), {name: str(value) for name, value in values.items()})


def _order(run: Run, attempt: AttemptRow, token: str) -> Order:
    order = Order(attempt.id, attempt.map_index, attempt.try_number, 0, token, attempt.callback, attempt.error)
    if instance := run.instance(attempt.task_id, attempt.map_index):
        order.checkpoints_after = instance.checkpoints_after or 0
        if run.task_runs[instance.task_id].spec.policy.cache:
            order.cache = "refresh" if instance.clears else "probe" if run.needs_probe(instance) else "use"
        order.max_tries, order.first_started_at, order.try_started_at = (
            instance.max_tries,
            instance.first_start,
            instance.start_date,
        )
        if instance.resumption:
            order.resumption = msgspec.json.decode(instance.resumption, type=Resumption)
    return order


def _input(run: Run, reader: TaskRunState, ref: ValueRef, orders: list[Order]) -> Input | None:
    """Only what is final is sent. The worker asks for anything else when it needs it."""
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
