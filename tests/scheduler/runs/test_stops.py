"""Runs that are stopped and taken up again, teardowns, and what a clear or a mark says that it changes."""

import pytest

from rayflow.model.dag_spec import FixedLength, ValueLength, ValueRef
from rayflow.model.errors import ForbiddenError
from rayflow.model.states import FAILURES, RunState, TaskState, TriggerRule
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from rayflow.store.runs import xcoms
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import day


def teardown(task_id, *upstream, **fields):
    return task(task_id, *upstream, is_teardown=True, trigger_rule=TriggerRule.ALL_DONE_SETUP_SUCCESS, **fields)


def mark_run(scheduler, run, state="failed"):
    scheduler.do(clear_and_mark.mark_run, run.dag_id, run.run_id, RunState(state), "ann")


def preview(scheduler, operation, run, task_id, *arguments, **options):
    scope = Scope(run.dag_id, run.run_id, tasks=[(task_id, None)])
    changed = scheduler.do(operation, scope, *arguments, dry_run=True, **options)
    return {name: change for (_, name, _), change in changed.items()}


STOPS = {
    "mark": ({}, mark_run),
    "dagrun_timeout": ({"dagrun_timeout": 60}, lambda scheduler, run: scheduler.advance(seconds=61)),
    "fail_fast": ({"fail_fast": True}, lambda scheduler, run: scheduler.end("train", fail())),
}
RESTARTS = {
    "clear what failed": lambda scheduler, run: scheduler.clear(run, states=FAILURES),
    "clear one task": lambda scheduler, run: scheduler.clear(run, "train"),
    "mark it a success": lambda scheduler, run: scheduler.mark(run, "train", "success"),
}


@pytest.mark.parametrize("restart", RESTARTS)
@pytest.mark.parametrize("stop", STOPS)
def test_what_a_stop_skipped_runs_when_the_run_goes_on(scheduler, stop, restart):
    header, action = STOPS[stop]
    scheduler.behaviour |= {"train": HOLD, "flaky": fail()}
    each = task("each", "train", expansion=FixedLength(2))
    scheduler.deploy("d", task("train"), each, task("publish", "each"), task("flaky", retries=1), **header)
    run = scheduler.trigger("d")
    action(scheduler, run)
    assert (scheduler.state(run), scheduler.states(run)["flaky"]) == ("failed", "skipped")
    scheduler.behaviour.clear()
    RESTARTS[restart](scheduler, run)
    assert (scheduler.state(run), set(scheduler.states(run).values())) == ("success", {"success"})
    assert scheduler.started()[-1] == "publish"


def test_a_run_that_was_stopped_with_nothing_under_way_can_be_cleared_of_its_failures(scheduler):
    scheduler.deploy("d", task("a", pool="later"))
    run = scheduler.trigger("d")
    mark_run(scheduler, run)
    scheduler.set_pool("later", 1)
    scheduler.clear(run, states=FAILURES)
    assert [(one.name, one.order.try_number) for one in scheduler.executor.started] == [("a", 1)]


def test_marking_a_task_does_not_turn_a_stopped_run_green(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), task("b", pool="later"))
    run = scheduler.trigger("d")
    mark_run(scheduler, run)
    scheduler.mark(run, "a", "success")
    assert scheduler.state(run) == "failed"
    scheduler.mark(run, "b", "skipped")
    assert scheduler.state(run) == "success"


def test_a_failure_counts_when_nothing_after_it_has_run(scheduler):
    scheduler.behaviour |= {"branch": succeed(skip=("ruled_out",)), "load": HOLD, "lone": fail()}
    scheduler.deploy("skipped", task("branch"), task("load"), task("ruled_out", "branch", "load"))
    scheduler.deploy("absent", task("lone"), task("later", "lone", start_date=day(5)))
    scheduler.deploy("handled", task("lone"), task("handle", "lone", trigger_rule=TriggerRule.ALL_DONE))
    runs = [scheduler.trigger(name, logical_date=day(1)) for name in ("skipped", "absent", "handled")]
    scheduler.end("load", fail())
    assert list(map(scheduler.state, runs)) == ["failed", "failed", "success"]


def test_a_teardown_whose_setup_was_stopped_runs_after_a_clear(scheduler):
    scheduler.behaviour["first"] = HOLD
    up, work = task("up", "first", is_setup=True), task("work", "up")
    scheduler.deploy("d", task("first"), up, work, teardown("down", "up", "work", setups=("up",)))
    run = scheduler.trigger("d")
    mark_run(scheduler, run)
    scheduler.behaviour.clear()
    scheduler.clear(run, states=FAILURES)
    assert scheduler.started() == ["first", "first", "up", "work", "down"]


@pytest.mark.parametrize("setups", [("up",), ()])
def test_a_teardown_waits_for_all_its_scope_though_a_join_has_ended(scheduler, setups):
    scheduler.behaviour["shard"] = lambda attempt: HOLD if attempt.order.map_index else fail()
    shard, join = task("shard", "up", expansion=FixedLength(2)), task("join", "shard", setups=("up",))
    scheduler.deploy("d", task("up", is_setup=True), shard, join, teardown("down", "join", *setups, setups=setups))
    run = scheduler.trigger("d")
    assert (scheduler.states(run)["join"], scheduler.states(run)["down"]) == ("upstream_failed", None)
    assert "'shard' (1 of 2 unfinished)" in scheduler.why(run, "down")
    scheduler.end("shard[1]")
    assert scheduler.states(run)["down"] == "success"


def test_a_teardown_waits_for_work_that_is_still_being_stopped(scheduler):
    scheduler.behaviour["work"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("up", is_setup=True), task("work", "up"), teardown("down", "up", "work", setups=("up",)))
    run = scheduler.trigger("d")
    mark_run(scheduler, run)
    assert scheduler.why(run, "down") == "It waits for 'work' to stop."
    scheduler.end("work")
    assert (scheduler.started()[-1], scheduler.state(run)) == ("down", "failed")


def test_what_becomes_removed_keeps_its_values_and_no_task_is_given_them(scheduler):
    lengths = iter([3, 1])
    scheduler.behaviour |= {"source": lambda _: succeed([0] * next(lengths)), "item": succeed(1), "gone": succeed(2)}
    item = task("item", "source", expansion=ValueLength(ValueRef("source")))
    kept = (task("source"), item, task("next", "item", expansion=ValueLength(ValueRef("item"))))
    scheduler.deploy("d", *kept, task("gone"))
    run = scheduler.trigger("d")
    scheduler.deploy("d", *kept, task("new"))
    assert preview(scheduler, clear_and_mark.clear, run, "source") == {
        "source": "cleared",
        "gone": "removed",
        "new": "added",
    }
    scheduler.clear(run, "source", "item")
    scheduler.clear(run, "next")
    assert [row.task_id for row in scheduler.rows("xcom")] == ["gone", "item", "item", "item", "source"]
    assert [scheduler.states(run)[f"next[{index}]"] for index in range(3)] == ["success", "removed", "removed"]
    with scheduler.database.read() as conn:
        assert xcoms.values_of(conn, run.id, "item", "return_value", None) == {0: "1"}


def test_the_preview_of_a_mark_names_what_it_clears(scheduler):
    scheduler.behaviour["a"] = fail()
    scheduler.deploy("d", task("a"), task("b", "a"), task("other"))
    run = scheduler.trigger("d")
    assert preview(scheduler, clear_and_mark.mark, run, "a", TaskState.SUCCESS, "ann") == {
        "a": "marked",
        "b": "cleared",
    }


@pytest.mark.parametrize("has_rejected", [False, True])
def test_only_its_assigned_users_can_mark_a_way_past_a_question(scheduler, has_rejected):
    scheduler.behaviour["approve"] = succeed(skip=("build", "deploy")) if has_rejected else HOLD
    approve = task("approve", assigned_users=("lead",))
    scheduler.deploy("d", approve, task("build", "approve"), task("deploy", "build"), task("beside", pool="none"))
    run = scheduler.trigger("d")
    scheduler.mark(run, "build", "failed")
    for task_id, state in [("approve", "skipped"), ("build", "success"), ("build", "skipped")]:
        with pytest.raises(ForbiddenError, match="Only lead"):
            scheduler.mark(run, task_id, state)
    if not has_rejected:
        with pytest.raises(ForbiddenError, match="Only lead"):
            mark_run(scheduler, run, "success")
    scheduler.mark(run, "beside", "success")
    scheduler.do(clear_and_mark.mark, Scope("d", run.run_id, tasks=[("build", None)]), TaskState.SUCCESS, "lead")
    assert scheduler.states(run)["build"] == "success"


def test_a_question_is_not_passed_by_skipping_what_leads_to_it_or_by_marking_its_run_twice(scheduler):
    scheduler.behaviour["build"] = HOLD
    deploy = task("deploy", "approve", trigger_rule=TriggerRule.NONE_FAILED)
    scheduler.deploy("d", task("build"), task("approve", "build", assigned_users=("lead",)), deploy)
    run = scheduler.trigger("d")
    with pytest.raises(ForbiddenError, match="Only lead"):
        scheduler.mark(run, "build", "skipped")
    mark_run(scheduler, run)
    with pytest.raises(ForbiddenError, match="Only lead"):
        mark_run(scheduler, run, "success")
