import pytest

from rayflow.model.dag_spec import Marker, ValueLength, ValueRef
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.protocol.callbacks import DagCallback
from rayflow.model.states import FAILURES, RunState
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import day, every

CHAIN = (task("a"), task("b", "a"), task("c", "b"))


def fail_first(attempt):
    return fail() if attempt.order.try_number == 1 else succeed()


def started_by(scheduler, action):
    before = len(scheduler.executor.started)
    action()
    return [
        (one.run.logical_date and one.run.logical_date.day, one.name) for one in scheduler.executor.started[before:]
    ]


@pytest.mark.parametrize(
    "scope, expected",
    [
        ({}, "8b"),
        ({"upstream": True}, "8a 8b"),
        ({"downstream": True}, "8b 8c"),
        ({"past": True}, "7b 8b"),
        ({"future": True, "downstream": True}, "8b 8c 9b 9c"),
    ],
)
def test_a_clear_reruns_what_its_scope_takes_in(scheduler, scope, expected):
    scheduler.deploy("d", *CHAIN, schedule=every("@daily", start=day(7)), max_active_runs=1)
    scheduler.settle()
    started = started_by(scheduler, lambda: scheduler.clear(scheduler.runs("d")[1], "b", **scope))
    assert " ".join(f"{date}{name}" for date, name in started) == expected
    assert {run.state for run in scheduler.runs("d")} == {"success"}


def test_a_regex_and_dates_choose_and_a_preview_changes_nothing(scheduler):
    scheduler.deploy("d", *CHAIN, schedule=every("@daily", start=day(6)))
    scheduler.settle()
    scope, before = Scope("d", start_date=day(7), end_date=day(8), task_regex="[ac]"), scheduler.rows("task_instance")
    chosen = scheduler.do(clear_and_mark.clear, scope, dry_run=True)
    assert list(chosen) == [(run.id, name, -1) for run in scheduler.runs("d")[1:3] for name in "ac"]
    assert scheduler.rows("task_instance") == before
    with pytest.raises(InvalidError, match="regex"):
        scheduler.do(clear_and_mark.clear, Scope("d", task_regex="("))
    with pytest.raises(NotFoundError, match="no task 'z'"):
        scheduler.clear(scheduler.runs("d")[0], "z")


def test_a_clear_keeps_earlier_attempts_and_renews_the_retries(scheduler):
    scheduler.behaviour["b"] = fail()
    scheduler.deploy("d", task("a"), task("b", "a", retries=1, retry_delay=0), task("c", "b"))
    run = scheduler.trigger("d")
    scheduler.clear(run, states=FAILURES)
    assert [(row.task_id, row.try_number) for row in scheduler.rows("attempt")] == [
        ("a", 1),
        *(("b", n) for n in (1, 2, 3, 4)),
    ]


def test_clearing_a_running_task_stops_it_and_then_starts_exactly_one_attempt(scheduler):
    scheduler.behaviour["a"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("a"))
    run = scheduler.trigger("d")
    scheduler.clear(run)
    scheduler.clear(run)
    assert (scheduler.states(run), scheduler.started()) == ({"a": "restarting"}, ["a"])
    scheduler.end("a", succeed("stale"))
    assert (scheduler.states(run), scheduler.started(), scheduler.rows("xcom")) == ({"a": "running"}, ["a", "a"], [])


def test_a_clear_whose_worker_is_already_dead_still_restarts(scheduler):
    scheduler.behaviour["a"] = lambda attempt: HOLD if attempt.order.try_number == 1 else succeed()
    scheduler.deploy("d", task("a"))
    run = scheduler.trigger("d")
    scheduler.held()[0].worker.is_alive = False
    scheduler.clear(run)
    assert (scheduler.state(run), scheduler.started()) == ("success", ["a", "a"])


def test_a_rerun_uses_the_latest_code_unless_asked_not_to(scheduler):
    scheduler.deploy("d", task("a"), task("gone", "a"))
    run = scheduler.trigger("d")
    scheduler.deploy("d", task("a"), task("new", "a"))
    scheduler.clear(run, "a", latest=False)
    assert scheduler.states(run) == {"a": "success", "gone": "success"}
    scheduler.clear(run, "a")
    assert scheduler.states(run) == {"a": "success", "gone": "removed", "new": "success"}
    assert [row.snapshot_id[-1] for row in scheduler.rows("attempt", task_id="a")] == ["1", "1", "2"]


def test_a_cleared_map_follows_the_new_length_of_its_input(scheduler):
    lengths = iter([3, 1, 4, 0, 2])
    scheduler.behaviour |= {"source": lambda _: succeed([0] * next(lengths)), "item": succeed(1)}
    source, items = ValueRef("source"), ValueRef("item")
    scheduler.deploy(
        "d", task("source"), task("item", "source", expansion=ValueLength(source)), task("sum", "item", inputs=(items,))
    )
    run = scheduler.trigger("d")
    for expected in (
        "success removed removed",
        "success " * 4,
        "skipped removed removed removed",
        "success success removed removed",
    ):
        scheduler.clear(run, "source", downstream=True)
        assert [state for name, state in scheduler.states(run).items() if "[" in name] == expected.split()
        if "success" in expected:
            assert len(scheduler.executor.started[-1].inputs[0].values) == expected.count("success")
        else:
            assert scheduler.states(run)["sum"] == "skipped"


def test_what_a_branch_ruled_out_stays_skipped_unless_the_branch_is_cleared(scheduler):
    choices = iter(["right", "left"])
    scheduler.behaviour["branch"] = lambda _: succeed(skip=(next(choices),))
    scheduler.deploy("d", task("branch"), task("left", "branch"), task("right", "branch"))
    run = scheduler.trigger("d")
    scheduler.clear(run, "right")
    assert scheduler.states(run)["right"] == "skipped"
    scheduler.clear(run, "branch", downstream=True)
    assert scheduler.states(run) == {"branch": "success", "left": "skipped", "right": "success"}


def test_clearing_downstream_takes_in_setups_and_teardowns(scheduler):
    scheduler.deploy(
        "d",
        task("up", is_setup=True),
        task("one", "up"),
        task("two", "one", setups=("up",)),
        task("down", "two", "up", is_teardown=True, setups=("up",)),
    )
    run = scheduler.trigger("d")
    scheduler.clear(run, "two", downstream=True)
    assert scheduler.started()[4:] == ["up", "two", "down"]


def test_a_recursive_clear_follows_markers_even_in_a_circle(scheduler):
    scheduler.deploy("up", task("a"), task("mark", "a", marker=Marker("down", "wait")))
    scheduler.deploy("down", task("other"), task("wait"), task("back", "wait", marker=Marker("up", "a")))
    up, _, _ = (scheduler.trigger(name, logical_date=day(n)) for name, n in (("up", 1), ("down", 1), ("down", 2)))
    started = started_by(scheduler, lambda: scheduler.clear(up, "a", downstream=True, recursive=True))
    assert sorted(started) == [(1, "a"), (1, "back"), (1, "mark"), (1, "wait")]


def test_marking_the_only_failed_leaf_judges_the_run_again(scheduler):
    scheduler.behaviour["c"] = fail()
    scheduler.deploy("d", *CHAIN, notifies_on_success=True)
    run = scheduler.trigger("d")
    scheduler.mark(run, "c", "success")
    assert scheduler.state(run) == "success"
    assert scheduler.executor.started[-1].order.callback == DagCallback(RunState.SUCCESS, "success")


def test_marking_a_running_task_stops_it_and_its_late_outcome_changes_nothing(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", *CHAIN)
    run = scheduler.trigger("d")
    scheduler.mark(run, "a", "success")
    assert (scheduler.held(), set(scheduler.states(run).values())) == ([], {"success"})


@pytest.mark.parametrize("state, tasks", [("success", "success skipped"), ("failed", "failed skipped")])
def test_marking_a_run_stops_its_tasks_and_lets_its_teardown_run(scheduler, state, tasks):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), task("b", "a"), task("z", "b", is_teardown=True, trigger_rule="all_done"))
    run = scheduler.trigger("d")
    scheduler.do(clear_and_mark.mark_run, "d", run.run_id, RunState(state), "ann")
    assert list(scheduler.states(run).values()) == [*tasks.split(), "success"]
    assert (scheduler.state(run), scheduler.started(), scheduler.held()) == (state, ["a", "z"], [])


def test_an_outcome_survives_a_clear_that_races_with_its_commit(scheduler):
    scheduler.behaviour["slow"] = HOLD
    scheduler.deploy("d", task("quick"), task("slow"))
    run = scheduler.trigger("d")
    with scheduler.database.write() as conn:
        clear_and_mark.clear(conn, Scope("d", run.run_id, tasks=[("quick", None)]))
    scheduler.held()[0].end(succeed())
    scheduler.handle_events()
    scheduler.leader._pass()
    assert scheduler.states(run)["slow"] == "running"
    scheduler.settle()
    assert (scheduler.state(run), sorted(scheduler.started())) == ("success", ["quick", "quick", "slow"])


def test_a_day_that_waits_for_the_day_before_makes_way_when_that_is_cleared(scheduler):
    scheduler.behaviour["a"] = lambda one: fail_first(one) if one.run.logical_date == day(8) else succeed()
    scheduler.deploy(
        "d", task("a", depends_on_past=True), task("b", "a"), schedule=every("@daily", start=day(8)), max_active_runs=1
    )
    scheduler.settle()
    first, second = scheduler.runs("d")
    assert (first.state, second.state) == ("failed", "running")
    assert f"'a' to succeed in the previous run, {first.run_id}, where it is failed" in scheduler.why(second, "a")
    assert "'a' (waiting), under the trigger rule all_success" in scheduler.why(second, "b")
    assert started_by(scheduler, lambda: scheduler.clear(first)) == [(8, "a"), (8, "b"), (9, "a"), (9, "b")]
    assert [run.state for run in scheduler.runs("d")] == ["success"] * 2


def test_wait_for_downstream_waits_for_the_previous_runs_next_tasks(scheduler):
    scheduler.behaviour["b"] = HOLD
    first = task("a", depends_on_past=True, wait_for_downstream=True)
    scheduler.deploy("d", first, task("b", "a"), schedule=every("@daily", start=day(7)))
    scheduler.settle()
    assert started_by(scheduler, lambda: scheduler.end("b")) == [(8, "a"), (8, "b")]
    assert len(scheduler.started()) == 4
