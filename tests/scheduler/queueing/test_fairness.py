"""DAGs of equal priority share what is free."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from rayflow.core import budget
from rayflow.core.cluster.node_selection import LARGEST_POOL
from rayflow.core.cluster.placement import TURN_SECONDS
from rayflow.core.cluster.planning import MOST_SPARES
from rayflow.model.dag_spec import FixedLength
from rayflow.model.resources import ResourceRequest
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, succeed
from tests.scheduler.harness import day, every


def many(task_id, count, *upstream, **fields):
    return task(task_id, *upstream, expansion=FixedLength(count), **fields)


def end_oldest(scheduler, times=1):
    for _ in range(times):
        scheduler.held()[0].end(succeed())
        scheduler.settle()


def running(scheduler):
    return Counter(attempt.run.dag_id for attempt in scheduler.held())


@pytest.fixture(autouse=True)
def hold_everything(scheduler):
    scheduler.behaviour |= dict.fromkeys("abcxyz", HOLD)


@pytest.mark.parametrize("limit", [{"pool": "one"}, {"request": ResourceRequest(num_cpus=4)}])
def test_a_catch_up_takes_turns_with_a_newer_run(scheduler, limit):
    scheduler.set_pool("one", 1)
    chain = task("a", **limit), task("b", "a", **limit), task("c", "b", **limit)
    scheduler.deploy("old", *chain, schedule=every("@hourly", start=day(1)))
    scheduler.deploy("new", task("x", **limit), task("y", "x", **limit), task("z", "y", **limit))
    run = scheduler.trigger("new")
    end_oldest(scheduler, 7)
    assert scheduler.state(run) == "success"


def test_a_dag_of_quick_tasks_does_not_wait_a_whole_round_for_each(scheduler):
    scheduler.set_pool("one", 1)
    scheduler.behaviour |= dict.fromkeys("xy", lambda _: succeed(started_at=datetime.now(UTC)))
    scheduler.deploy("quick", task("x", pool="one"), task("y", "x", pool="one"))
    scheduler.trigger("quick")
    for number in range(4):
        scheduler.deploy(f"slow_{number}", task("a", pool="one"))
        scheduler.trigger(f"slow_{number}")
    run = scheduler.trigger("quick")
    end_oldest(scheduler)
    assert scheduler.state(run) == "success"


def test_a_dag_of_long_tasks_gets_no_more_than_its_part_of_a_pool(scheduler):
    scheduler.set_pool("four", 4)
    scheduler.deploy("long", many("a", 20, pool="four"))
    scheduler.deploy("short", many("x", 20, pool="four"))
    scheduler.trigger("long"), scheduler.trigger("short")
    end_oldest(scheduler, 2)
    for _ in range(6):
        assert running(scheduler) == {"long": 2, "short": 2}
        next(one for one in scheduler.held() if one.run.dag_id == "short").end(succeed())
        scheduler.settle()


def test_what_a_dag_runs_elsewhere_does_not_cost_it_its_turn(scheduler):
    scheduler.set_pool("one", 1)
    scheduler.deploy("backlog", many("a", 20, pool="one"))
    scheduler.deploy("training", task("x", request=ResourceRequest(num_gpus=1)), task("y", pool="one"))
    scheduler.trigger("backlog"), scheduler.trigger("training")
    end_oldest(scheduler), scheduler.end("a[1]")
    assert "y" in scheduler.started()


@pytest.mark.parametrize("weights, expected", [((1, 5), "xxx"), ((2, 2), "axa"), ((0, 1), "xxx"), ((9, 5), "aaa")])
def test_between_dags_only_the_weights_that_were_set_count(scheduler, weights, expected):
    scheduler.set_pool("one", 0)
    after = task("b", "a", priority_weight=max(weights[0], 1)), task("c", "b")
    scheduler.deploy("long", many("a", 5, pool="one", priority_weight=min(weights[0], 2)), *after)
    scheduler.deploy("short", many("x", 5, pool="one", priority_weight=weights[1]))
    scheduler.trigger("long"), scheduler.trigger("short")
    scheduler.set_pool("one", 1)
    end_oldest(scheduler, 2)
    assert "".join(name[0] for name in scheduler.started()) == expected


def test_requests_of_two_sizes_take_turns_at_the_gpus(scheduler):
    scheduler.deploy("small", many("a", 30, request=ResourceRequest(num_gpus=1)))
    scheduler.deploy("large", many("x", 30, request=ResourceRequest(num_gpus=2)))
    scheduler.trigger("small"), scheduler.trigger("large")
    for _ in range(12):
        scheduler.advance(seconds=TURN_SECONDS + 1)
        end_oldest(scheduler)
    started = Counter(name[0] for name in scheduler.started())
    assert min(started["a"], started["x"]) >= 3


def test_a_dag_that_fills_every_worker_leaves_one_for_the_others(scheduler):
    scheduler.deploy("naps", many("a", 100, priority_weight=100))
    scheduler.deploy("other", task("x"), task("y", "x"))
    scheduler.trigger("naps")
    assert running(scheduler) == {"naps": LARGEST_POOL}
    run = scheduler.trigger("other")
    scheduler.end("x"), scheduler.end("y")
    assert (scheduler.state(run), running(scheduler)) == ("success", {"naps": LARGEST_POOL})


def generate(scheduler, count, *tasks, **options):
    dag_ids = [f"made_{number}" for number in range(count)]
    scheduler.deploy_file("dags/generated.py", dag_ids, *tasks, **options)
    return dag_ids


def test_the_dags_of_a_file_get_one_turn_between_them(scheduler):
    scheduler.set_pool("one", 1)
    for dag_id in generate(scheduler, 12, task("a", pool="one")):
        scheduler.launch(dag_id)
    scheduler.deploy("other", task("x", pool="one"), task("y", "x", pool="one"))
    scheduler.settle()
    run = scheduler.trigger("other")
    assert scheduler.why(run, "x").endswith("It is next.")
    end_oldest(scheduler, 3)
    assert "".join(scheduler.started()) == "axay"


def test_the_dags_of_a_file_take_turns_among_themselves(scheduler):
    scheduler.set_pool("one", 0)
    for dag_id in generate(scheduler, 2, many("a", 5, pool="one")):
        scheduler.launch(dag_id)
    scheduler.set_pool("one", 1)
    end_oldest(scheduler, 3)
    assert [attempt.run.dag_id for attempt in scheduler.executor.started] == ["made_0", "made_1"] * 2


def test_the_dags_of_a_file_cannot_take_every_spare(scheduler):
    for dag_id in generate(scheduler, LARGEST_POOL + MOST_SPARES, task("a")):
        scheduler.launch(dag_id)
    scheduler.deploy("other", task("x"))
    scheduler.settle()
    scheduler.trigger("other")
    assert running(scheduler)["other"] == 1


def test_a_scheduled_run_is_not_made_behind_all_of_another_file(scheduler):
    generate(scheduler, 30, task("a"), schedule=every("@daily", start=day(10)))
    scheduler.deploy("other", task("x"), schedule=every("@daily", start=day(10)))
    scheduler.settle()
    scheduler.clock.shift(timedelta(days=1))
    scheduler.step()
    assert len(scheduler.runs("other")) == 1
    assert len(scheduler.rows("dag_run")) < 30


def test_a_slow_pass_leaves_the_due_runs_to_the_next(scheduler, monkeypatch):
    monkeypatch.setattr(budget, "CREATION_SECONDS", 0)
    dag_ids = generate(scheduler, 5, task("a"), schedule=every("@daily", start=day(10)))
    scheduler.settle()
    scheduler.clock.shift(timedelta(days=1))
    scheduler.step()
    assert len(scheduler.rows("dag_run")) == 1
    scheduler.settle()
    assert running(scheduler) == dict.fromkeys(dag_ids, 1)
