"""What must be true of a green run and of each reason to wait, worked out from rows and from the executor's record."""

import re
from collections import Counter
from unittest import mock

from rayflow.model.dag_spec import instance_name
from rayflow.model.states import FAILURES, FINISHED, IN_FLIGHT, TriggerRule
from rayflow.operations.runs.pending_reason import why
from rayflow.store.coordination import component_rpc
from rayflow.store.definitions import versions

STOPS = re.compile("marked the run|dagrun_timeout|fail_fast")


def tasks_of(scheduler, run):
    with scheduler.database.read() as conn:
        return {task.task_id: task for task in versions.get_spec(conn, run.version_id).tasks}


def name_of(row):
    return instance_name(row.task_id, row.map_index)


def check_green_run(scheduler, run, ever_skipped):
    """`ever_skipped` has the tasks of which an instance has been skipped at some time."""
    tasks, rows = tasks_of(scheduler, run), scheduler.rows("task_instance", run=run.id)
    attempts = [one for one in scheduler.executor.started if one.run.id == run.id and not one.order.callback]
    endings = {(one.name, one.outcome.state) for one in attempts if one.outcome}
    assert {row.task_id for row in rows} >= tasks.keys()
    for row in (row for row in rows if row.state != "removed"):
        task, reason = tasks[row.task_id], row.reason or ""
        if row.state == "success":
            assert (name_of(row), "success") in endings or "ann marked" in reason
        elif row.state == "skipped":
            assert not STOPS.search(reason)
            if task.trigger_rule is TriggerRule.ALL_SUCCESS and not reason and (name_of(row), "skipped") not in endings:
                assert ever_skipped.intersection((*task.upstream, *task.setups)) or task.expansion
        else:
            assert row.state in FAILURES
            after = {name for name, other in tasks.items() if row.task_id in other.upstream and not other.is_teardown}
            assert task.is_teardown or any(r.task_id in after and r.state not in ("skipped", "removed") for r in rows)


def check_reasons(scheduler, dag_id):
    """The scheduler must have settled."""
    firsts = Counter()
    for run in scheduler.rows("dag_run", end_date=None):
        rows = scheduler.rows("task_instance", run=run.id)
        for row in (row for row in rows if row.state not in FINISHED | IN_FLIGHT):
            with mock.patch.object(component_rpc, "ask", lambda _, __, question, ___: scheduler.answer(question)):
                reasons = why(scheduler.database, dag_id, run.run_id, row.task_id, row.map_index)
            assert reasons
            for _, sentence in reasons:
                _check_sentence(scheduler, run, row, rows, sentence)
                if sentence.endswith("It is next."):
                    firsts.update(re.findall(r"the pool '\w+'|GPU(?=.* to be free)|CPU|a replica", sentence))
    assert max(firsts.values(), default=0) <= 1, firsts


def _check_sentence(scheduler, run, row, rows, sentence):
    task = tasks_of(scheduler, run)[row.task_id]
    held = {f"{one.run.dag_id}.{one.name} ({one.run.run_id})": one for one in scheduler.held()}
    named = [
        held[name].worker.spec.sched_class.request
        for name in re.findall(r"\w+\.\S+ \(\S+?\)", sentence)
        if "pool" not in sentence
    ]
    pools = {pool.name: pool for pool in scheduler.rows("pool")}
    if "is paused" in sentence:
        assert scheduler.rows("dag")[0].is_paused
    elif "does not exist" in sentence:
        assert task.pool not in pools
    elif found := re.match(r"It needs (\S+) of the \w+ of the pool '(\w+)', which has only (\S+)\.$", sentence):
        assert _slots(task, pools[found[2]]) == float(found[1]) > pools[found[2]].slots == float(found[3])
    elif found := re.match(r"It waits for the pool '(\w+)', where (\S+) of (\S+) ", sentence):
        pool = pools[found[1]]
        assert float(found[2]) == _taken(scheduler, pool) > pool.slots - _slots(task, pool)
    elif sentence.startswith("It waits for a replica"):
        assert len(named) == task.request.replicas.count
        assert all(request.replicas for request in named)
    elif found := re.match(r"It waits for (.*?) to be free", sentence):
        short = re.findall("GPU|CPU", found[1])
        assert all(request.amounts.keys() & short for request in named)
        if "reserved" not in sentence:
            for name in short:
                assert named or "worker" in sentence
                assert not _has_room(scheduler, task.request, name)
    elif sentence.startswith("It waits for a worker"):
        assert not task.request.amounts
    elif sentence.endswith(" to stop."):
        assert {one.task_id for one in scheduler.held()} >= set(re.findall(r"'(\w)'", sentence))
    elif "under the trigger rule" in sentence:
        assert {r.task_id for r in rows if r.state not in FINISHED} >= set(re.findall(r"'(\w)' \(", sentence))
    elif found := re.search(r"max_active_runs=(\d)", sentence):
        assert len(scheduler.rows("dag_run", state="running")) >= int(found[1])
    else:
        states = {"Try ": "up_for_retry", "It was cleared": "restarting", "It waits for the trigger": "deferred"}
        assert row.state == next((state for start, state in states.items() if sentence.startswith(start)), ""), sentence


def _slots(task, pool):
    return task.request.num_gpus * task.request.processes if pool.counts_gpus else task.pool_slots


def _taken(scheduler, pool):
    out = {(one.run, one.task_id, one.map_index) for one in scheduler.rows("attempt", end_date=None, callback=None)}
    if pool.include_deferred:
        out |= {(one.run, one.task_id, one.map_index) for one in scheduler.rows("task_instance", state="deferred")}
    tasks = (tasks_of(scheduler, scheduler.rows("dag_run", id=run)[0]).get(task_id) for run, task_id, _ in out)
    return sum(_slots(task, pool) for task in tasks if task and task.pool == pool.name)


def _has_room(scheduler, request, name):
    (node,), workers = scheduler.executor.nodes, [one.spec for one in scheduler.executor.workers.values()]
    if name == "CPU":
        return (
            node.cpus - sum(one.sched_class.request.num_cpus for one in workers) >= request.num_cpus * request.processes
        )
    free = (
        1 - sum(one.sched_class.request.num_gpus for one in workers if gpu in one.devices) for gpu in range(node.gpus)
    )
    return sum(part // request.num_gpus for part in free) >= request.processes
