"""Random DAGs under random crashes, repeated reports, stops, pauses, clears and marks, checked after each step."""

import itertools
import os
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from unittest import mock

import time_machine
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete

from rayflow.core import budget
from rayflow.core.cluster.batches import Report
from rayflow.core.cluster.workers import Worker
from rayflow.model.dag_spec import FixedLength, ValueLength, ValueRef
from rayflow.model.deferral import Deferral, Fired, Resumption, TriggerSpec
from rayflow.model.errors import NotFoundError
from rayflow.model.protocol.work import Progress, Revoked
from rayflow.model.resources import Replicas, ResourceRequest
from rayflow.model.rows import lead_id
from rayflow.model.states import FAILURES, FINISHED, IN_FLIGHT, Cause, RunState, TaskState, TriggerRule
from rayflow.operations import pools
from rayflow.operations.dags import catalog
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from rayflow.store.db import schema
from rayflow.store.runs import waits
from tests.core.harness import task
from tests.scheduler import oracles
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import Scheduler, day

EXAMPLES = int(os.environ.get("SIMULATIONS", 25))
POOL_SLOTS = 2
DEFER = {"state": TaskState.DEFERRED, "deferral": Deferral(Resumption("go", "{}"), TriggerSpec("a.B", "{}"))}
OUTCOMES = [
    succeed([0, 0]),
    succeed([0]),
    succeed([]),
    fail(),
    fail(cause=Cause.NODE_LOST),
    {"state": TaskState.SKIPPED},
    DEFER,
]
REQUESTS = [
    ResourceRequest(),
    ResourceRequest(num_gpus=1),
    ResourceRequest(num_gpus=0.5, num_workers=2),
    ResourceRequest(num_cpus=3),
]
REQUESTS += [ResourceRequest(num_cpus=1, num_gpus=1), ResourceRequest(num_gpus=1, replicas=Replicas("Model-0"))]
dag_numbers = itertools.count()


class Crash(Exception):
    pass


@st.composite
def dags(draw):
    tasks = []
    for name in "abcdef"[: draw(st.integers(1, 6))]:
        upstream = sorted(draw(st.sets(st.sampled_from([one.task_id for one in tasks]), max_size=2))) if tasks else []
        lengths = [None, None, FixedLength(2), FixedLength(5), *(ValueLength(ValueRef(source)) for source in upstream)]
        fields = {
            "trigger_rule": draw(st.just(TriggerRule.ALL_SUCCESS) | st.sampled_from(TriggerRule)),
            "expansion": draw(st.sampled_from(lengths)),
            "request": draw(st.sampled_from(REQUESTS)),
            "pool": draw(st.sampled_from(["default_pool", "small"])),
            "retries": draw(st.integers(0, 1)),
            "notifies_on_failure": draw(st.booleans()),
        }
        tasks.append(task(name, *upstream, retry_delay=60, **fields))
    if len(tasks) > 2 and draw(st.booleans()):
        last = tasks[-1].task_id
        tasks.append(task("g", last, is_teardown=True, trigger_rule=TriggerRule.ALL_DONE_SETUP_SUCCESS))
    return tasks


class World:
    def __init__(self, scheduler, data):
        self.scheduler, self.draw = scheduler, data.draw
        self.dag_id, self.runs = f"dag_{next(dag_numbers)}", []
        self.was_edited = False
        # By run: the tasks that have had a skipped instance. And the runs whose success is a person's word.
        self.ever_skipped, self.marked_green = defaultdict(set), set()
        scheduler.behaviour |= dict.fromkeys("abcdefg", self.on_start)
        scheduler.set_pool("small", POOL_SLOTS, counts_gpus=False, include_deferred=False)
        self.redeploy()
        if self.pick([True, False]):
            self.have_quick_tasks()
        self.trigger()

    def have_quick_tasks(self):
        """Attempts then share batches, and one that is held has the rest of its batch revoked."""
        self.scheduler.executor.attempt_seconds = 0
        for name in "abcdefg":
            self.scheduler.leader._admission.durations.observe(self.dag_id, name, 0)

    def pick(self, choices):
        return self.draw(st.sampled_from(choices)) if choices else None

    def on_start(self, attempt):
        """The attempt's row, and what it depends on, must have been committed."""
        assert self.scheduler.rows("attempt", id=attempt.order.attempt_id)
        spec = next((one for one in self.tasks if one.task_id == attempt.task_id), None)
        if not self.was_edited and spec.trigger_rule is TriggerRule.ALL_SUCCESS:
            rows = self.scheduler.rows("task_instance", run=attempt.run.id)
            assert {row.state for row in rows if row.task_id in spec.upstream} <= {"success"}
        if not self.was_edited and spec.is_teardown:
            before = set(spec.upstream)
            for one in reversed(self.tasks):
                before.update(one.upstream if one.task_id in before else ())
            busy = (one for one in self.scheduler.held() if one.run.id == attempt.run.id)
            assert before.isdisjoint(one.task_id for one in busy)
        return HOLD

    def redeploy(self):
        self.was_edited = bool(self.runs)
        self.tasks = self.draw(dags())
        header = {"max_active_runs": self.pick([1, 2]), "fail_fast": self.pick([False, False, True])}
        self.scheduler.deploy(self.dag_id, *self.tasks, dagrun_timeout=self.pick([None, None, 100]), **header)

    def trigger(self):
        if len(self.runs) < 3:
            self.runs.append(self.scheduler.trigger(self.dag_id, logical_date=day(len(self.runs) + 1)))

    def end_an_attempt(self):
        if attempt := self.pick(self.scheduler.held()):
            attempt.end(self.pick(OUTCOMES))

    def kill_a_worker(self):
        if attempt := self.pick(self.scheduler.held()):
            attempt.worker.is_alive = False

    def repeat_a_report(self):
        self.scheduler.settle()
        self.scheduler.settle()
        if attempt := self.pick([one for one in self.scheduler.executor.started if one.outcome]):
            before = self.scheduler.rows("task_instance") + self.scheduler.rows("xcom")
            event = self.pick([attempt.outcome, Revoked(attempt.id), Progress(attempt.id, datetime.now(UTC))])
            worker = Worker(attempt.worker.spec.id, attempt.worker.spec.sched_class, attempt.worker.node)
            self.scheduler.batches.reports.append(Report(attempt.run.id, event, worker))
            self.scheduler.settle()
            assert self.scheduler.rows("task_instance") + self.scheduler.rows("xcom") == before

    def end_an_attempt_during_a_poll(self):
        """Its node agent's word that it is running then comes after its outcome."""
        executor = self.scheduler.executor
        executor.late_answers = []
        for batch in self.scheduler.batches.in_flight.values():
            batch.polling.next_at, batch.polling.journal_size = 0, None
        self.scheduler.step()
        self.end_an_attempt()
        self.scheduler.step()
        executor.deliver_late_answers()

    def fire_a_trigger(self):
        if wait := self.pick(self.scheduler.rows("task_trigger")):
            self.without_stepping(waits.fire, {wait.id: Fired("1")})

    def crash(self):
        with (
            mock.patch.object(self.scheduler.leader, self.pick(["_commit", "_act"]), side_effect=Crash),
            suppress(Crash),
        ):
            self.scheduler.step()
        self.scheduler.restart()

    def clear(self):
        self.without_stepping(clear_and_mark.clear, self.some_scope(), latest=self.pick([True, False]))

    def mark(self):
        self.without_stepping(
            clear_and_mark.mark, self.some_scope(), self.pick([TaskState.SUCCESS, TaskState.FAILED]), "ann"
        )

    def clear_what_failed(self):
        scope = Scope(self.dag_id, self.pick(self.runs).run_id)
        self.without_stepping(clear_and_mark.clear, scope, states=FAILURES, latest=False)

    def mark_a_run(self):
        run, state = self.pick(self.runs), self.pick([RunState.FAILED, RunState.FAILED, RunState.SUCCESS])
        self.without_stepping(clear_and_mark.mark_run, self.dag_id, run.run_id, state, "ann")
        if state is RunState.SUCCESS:
            self.marked_green.add((run.id, self.scheduler.rows("dag_run", id=run.id)[0].clear_number))

    def pause_or_unpause(self):
        with self.scheduler.database.write() as conn:
            catalog.set_paused(conn, self.dag_id, not self.scheduler.rows("dag")[0].is_paused)

    def change_the_pool(self):
        if self.scheduler.rows("pool", name="small") and self.pick([True, False, False]):
            self.without_stepping(pools.delete_pool, "small")
        else:
            flags = {name: self.pick([True, False]) for name in ("counts_gpus", "include_deferred")}
            self.without_stepping(pools.put_pool, "small", {"slots": self.pick([0, 1, 2]), **flags})

    def ask_why(self):
        self.scheduler.settle()
        self.scheduler.settle()
        # A worker that was killed is blamed only after a moment, and until then its attempt counts as running.
        if all(one.outcome or one.worker.is_alive for one in self.scheduler.executor.started):
            oracles.check_reasons(self.scheduler, self.dag_id)

    def step_unwarned(self):
        """A pass that has not read the outbox's latest messages."""
        self.scheduler.handle_events()
        self.scheduler.leader._pass()

    def settle(self):
        self.scheduler.settle()

    def settle_during_large_steps(self):
        self.scheduler.settle(with_large_steps=False)

    def end_a_large_step(self):
        if self.scheduler.large_steps.waiting:
            self.scheduler.large_steps.run_one()

    def wait_a_minute(self):
        self.scheduler.advance(seconds=61)

    def some_scope(self):
        return Scope(
            self.dag_id,
            self.pick(self.runs).run_id,
            task_regex=self.pick("abcdef."),
            downstream=self.pick([False, True]),
        )

    def without_stepping(self, operation, *arguments, **options):
        self.was_edited |= operation is not waits.fire
        with suppress(NotFoundError), self.scheduler.database.write() as conn:
            operation(conn, *arguments, **options)

    def check(self):
        scheduler, held = self.scheduler, self.scheduler.held()
        assert max(Counter(one.order.attempt_id for one in scheduler.executor.started).values(), default=0) <= 1
        assert (
            max(
                Counter((one.run.id, one.name, one.order.rank and one.order.rank.rank) for one in held).values(),
                default=0,
            )
            <= 1
        )
        load = Counter()
        for attempt in held:
            load.update(dict.fromkeys(attempt.worker.spec.devices, attempt.worker.spec.sched_class.request.num_gpus))
            load["cpus"] += attempt.worker.spec.sched_class.request.num_cpus / 4
        assert max(load.values(), default=0) <= 1
        out = {lead_id(row.id, row.rank) for row in scheduler.rows("attempt", end_date=None)}
        instances = scheduler.rows("task_instance")
        assert all(row.attempt_id in out for row in instances if row.state in IN_FLIGHT | {TaskState.RESTARTING})
        assert {row.attempt_id for row in instances if row.state == "deferred"} == {
            row.id for row in scheduler.rows("task_trigger")
        }
        for row in instances:
            if row.state == "skipped":
                self.ever_skipped[row.run].add(row.task_id)
        for run in scheduler.rows("dag_run", state="success"):
            if (run.id, run.clear_number) not in self.marked_green:
                oracles.check_green_run(scheduler, run, self.ever_skipped[run.id])
        if not self.was_edited:
            in_pool = {one.task_id for one in self.tasks if one.pool == "small"}
            assert len({(one.run.id, one.name) for one in held if one.task_id in in_pool}) <= POOL_SLOTS

    def finish(self):
        """Left alone, with every attempt succeeding, each run must end and leave nothing behind."""
        self.scheduler.set_pool("small", POOL_SLOTS)
        self.scheduler.do(catalog.set_paused, self.dag_id, False)
        for _ in range(200):
            self.wait_a_minute()
            if not self.scheduler.rows("dag_run", end_date=None) and not self.scheduler.rows("attempt", end_date=None):
                break
            for attempt in self.scheduler.held():
                attempt.end(succeed([0]))
            self.fire_a_trigger()
        assert not self.scheduler.rows("dag_run", end_date=None)
        assert {row.state for row in self.scheduler.rows("task_instance")} <= FINISHED
        assert not self.scheduler.held()
        self.check()


STEPS = [World.end_an_attempt] * 5 + [World.settle] * 3
STEPS += [World.crash, World.step_unwarned, World.clear, World.mark, World.mark_a_run, World.kill_a_worker]
STEPS += [World.trigger, World.redeploy, World.repeat_a_report, World.fire_a_trigger, World.wait_a_minute]
STEPS += [World.clear_what_failed, World.pause_or_unpause, World.change_the_pool, *[World.ask_why] * 3]
STEPS += [World.settle_during_large_steps, World.end_a_large_step, World.end_an_attempt_during_a_poll] * 2
# The second makes large steps of small runs' changes.
BUDGETS = [{"ROWS": budget.ROWS}, {"ROWS": 2, "FEW_ROWS": 1, "RUNS": 1}]


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    database=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
@given(data=st.data())
def test_the_promises_hold(database, tmp_path, data):
    with database.write() as conn:
        for table in reversed(schema.metadata.sorted_tables):
            if table not in (schema.installation, schema.pool):
                conn.execute(delete(table))
    with (
        time_machine.travel(datetime(2024, 1, 10, tzinfo=UTC)) as clock,
        mock.patch.multiple(budget, **data.draw(st.sampled_from(BUDGETS))),
    ):
        scheduler = Scheduler(database, tmp_path, clock)
        try:
            world = World(scheduler, data)
            for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=10, max_size=40)):
                step(world)
                world.check()
            world.finish()
        finally:
            scheduler.close()
