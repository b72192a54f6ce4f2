"""Preemption through the real leader: notice, grace, what it costs, and what people are told."""

import json

import pytest

from rayflow.model.bundles import SUBMITTED, file_key
from rayflow.model.dag_spec import FixedLength
from rayflow.model.protocol.cluster import Saves
from rayflow.model.resources import ExecutionPolicy, Replicas, ResourceRequest
from rayflow.operations.monitoring.cluster import CLUSTER_QUESTION
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail

GPU, PREEMPTIBLE = ResourceRequest(num_gpus=1), ExecutionPolicy(preemptible=True, max_reruns=0)


@pytest.fixture
def borrowed(scheduler):
    """The team nlp has both GPUs, one of which is the team vision's."""
    scheduler.executor.saves = Saves(1, 5)
    scheduler.behaviour |= {"fit": HOLD, "urgent": HOLD}
    for name in ("nlp", "vision"):
        scheduler.set_team(name, gpus=1)
    scheduler.deploy(
        "sweep", task("fit", request=GPU, policy=PREEMPTIBLE, expansion=FixedLength(2), notifies_on_failure=True)
    )
    scheduler.deploy("job", task("urgent", request=GPU))
    return scheduler.trigger_for("sweep", "nlp", "ann")


def told(scheduler):
    return [attempt for attempt in scheduler.held() if attempt.worker.notice]


def test_a_victim_ends_at_its_next_save_at_no_cost_and_both_sides_say_why(scheduler, borrowed):
    job = scheduler.trigger_for("job", "vision", "bob")
    (victim,) = told(scheduler)
    theirs = f"sweep.{victim.name} ({borrowed.run_id}) of ann in the team nlp"
    assert scheduler.why(job, "urgent") == f"It has preempted {theirs}, which may take up to 60 s to save a checkpoint."
    teams = json.loads(scheduler.answer(CLUSTER_QUESTION))["teams"]
    assert [(one["name"], one["used_gpus"], one["borrowed_gpus"], one["queued_gpus"]) for one in teams] == [
        ("nlp", 2, 1, 0),
        ("vision", 0, 0, 1),
    ]
    victim.save()
    scheduler.settle()
    why = scheduler.why(borrowed, "fit", victim.order.map_index)
    assert why.startswith(f"It was preempted for job.urgent ({job.run_id}) of bob, since the team vision took back")
    assert f"held by job.urgent ({job.run_id}) of bob in the team vision" in why
    scheduler.end("urgent")
    assert [one.order.try_number for one in scheduler.held()] == [1, 1]
    assert not [one for one in scheduler.executor.started if one.order.callback]


def test_the_grace_period_runs_on_through_a_change_of_leader_and_nobody_else_is_preempted(scheduler, borrowed):
    job = scheduler.trigger_for("job", "vision")
    (victim,) = told(scheduler)
    scheduler.advance(seconds=40)
    victim.worker.saves = Saves(500, None)
    scheduler.restart()
    scheduler.settle()
    assert told(scheduler) == [victim]
    scheduler.advance(seconds=21)
    scheduler.settle()
    assert scheduler.states(job) == {"urgent": "running"} and not told(scheduler)
    assert scheduler.rows("attempt", id=victim.id)[0].cause == "preempted"


def test_a_victim_that_has_no_checkpoint_is_stopped_at_once(scheduler, borrowed):
    for attempt in scheduler.held():
        attempt.worker.saves = None
    job = scheduler.trigger_for("job", "vision")
    scheduler.settle()
    assert scheduler.states(job) == {"urgent": "running"}


def test_a_victim_outwaits_its_queue_timeout(scheduler):
    scheduler.behaviour |= {"fit": HOLD, "urgent": HOLD}
    both, policy = ResourceRequest(num_gpus=2), ExecutionPolicy(preemptible=True, queue_timeout=600)
    scheduler.deploy("long", task("fit", request=both, policy=policy))
    scheduler.deploy("job", task("urgent", request=both))
    run = scheduler.trigger_for("long", None)
    scheduler.trigger_for("job", None, priority=1)
    scheduler.settle()
    scheduler.advance(seconds=601)
    assert scheduler.states(run) == {"fit": "scheduled"}
    scheduler.end("urgent")
    assert scheduler.states(run) == {"fit": "running"}


def test_a_victims_own_failure_is_still_a_failure(scheduler, borrowed):
    scheduler.trigger_for("job", "vision")
    (victim,) = told(scheduler)
    scheduler.end(victim.name, fail())
    assert scheduler.states(borrowed)[victim.name] == "failed"


def test_a_gang_is_preempted_though_another_rank_fails_first(scheduler):
    scheduler.executor.saves, scheduler.executor.obeys_stops = Saves(1, 5), False
    scheduler.behaviour |= {"fit": HOLD, "urgent": HOLD}
    scheduler.deploy("gang", task("fit", request=ResourceRequest(num_gpus=1, num_workers=2), policy=PREEMPTIBLE))
    scheduler.deploy("job", task("urgent", request=GPU))
    gang = scheduler.trigger_for("gang", None)
    scheduler.restart()
    job = scheduler.trigger_for("job", None, priority=1)
    first, second = told(scheduler)
    second.end(fail(error="Connection reset by peer"))
    scheduler.settle()
    first.save()
    scheduler.settle()
    assert (scheduler.states(gang), scheduler.states(job)) == ({"fit": "scheduled"}, {"urgent": "running"})


@pytest.mark.parametrize(("of_actor", "first", "second"), [("fit", 10, 1), ("urgent", 1, 10)])
def test_an_actors_call_has_the_priority_of_its_run(scheduler, of_actor, first, second):
    scheduler.executor.saves = Saves(1, 5)
    for name, priority in (("fit", first), ("urgent", second)):
        scheduler.behaviour[name] = HOLD
        request = ResourceRequest(num_gpus=2, replicas=Replicas("Model-0") if name == of_actor else None)
        scheduler.deploy(name, task(name, request=request, policy=PREEMPTIBLE))
        scheduler.trigger_for(name, None, priority=priority)
    assert bool(told(scheduler)) is (second > first)


def test_a_tasks_weight_preempts_nothing(scheduler, borrowed):
    scheduler.deploy("heavy", task("urgent", request=GPU, policy=PREEMPTIBLE, priority_weight=1000))
    scheduler.trigger_for("heavy", "nlp")
    assert not told(scheduler)


def test_limits_of_a_team_are_named(scheduler):
    scheduler.behaviour["t"] = HOLD
    scheduler.set_team("nlp", gpus=1)
    scheduler.set_team("vision", gpus=1, max_gpus=1)
    scheduler.deploy("two", task("t", request=GPU, expansion=FixedLength(2)))
    scheduler.deploy("large", task("t", request=ResourceRequest(num_gpus=2)))
    run = scheduler.trigger_for("two", "vision")
    assert scheduler.why(run, "t", 1).startswith(
        "It waits for room below the ceiling of the team vision, 1 GPU, held by"
    )
    why = scheduler.why(scheduler.trigger_for("large", "nlp"), "t")
    assert why.startswith("It cannot be preempted, so it may use only the share of the team nlp and what is in no team")
    scheduler.deploy("huge", task("t", request=ResourceRequest(num_gpus=8)))
    why = scheduler.why(scheduler.trigger_for("huge", "vision"), "t")
    assert why.startswith("No node has 8 GPU. The most is 2 GPU. It asks for more than the ceiling")
    scheduler.set_team("vision", gpus=1, max_gpus=None)
    scheduler.set_team("nlp", gpus=0)
    assert sorted(scheduler.states(run).values()) == ["running", "running"]


def test_a_new_leader_knows_who_has_borrowed_lately(scheduler):
    scheduler.behaviour["t"] = HOLD
    scheduler.deploy("d", task("t", request=ResourceRequest(num_gpus=2), policy=PREEMPTIBLE))
    for name in ("nlp", "vision"):
        scheduler.set_team(name, gpus=0)
    scheduler.trigger_for("d", "nlp")
    scheduler.executor.attempt_seconds = 3600
    scheduler.end("t")
    scheduler.trigger_for("d", None)
    later = [scheduler.trigger_for("d", name) for name in ("nlp", "vision")]
    scheduler.restart()
    scheduler.end("t")
    assert [scheduler.states(run)["t"] for run in later] == ["scheduled", "running"]


def test_at_a_pool_teams_take_turns_then_priority_decides_and_then_users_do(scheduler):
    scheduler.set_pool("one", 0)
    for name in "abcde":
        scheduler.deploy(name, task(name, pool="one", expansion=FixedLength(2)))
    for name, team, user, priority in zip(
        "abcde", "xxxxy", ["ann", "ann", "bob", "eve", "joe"], [0, 0, 0, 1, -1], strict=True
    ):
        scheduler.trigger_for(name, team, user, priority)
    scheduler.set_pool("one", 1)
    assert "".join(name[0] for name in scheduler.started()) == "dedeacbcab"


def test_a_queued_run_with_a_higher_priority_starts_first(scheduler):
    scheduler.behaviour["t"] = HOLD
    scheduler.deploy("d", task("t"), max_active_runs=1)
    runs = [scheduler.trigger_for("d", None, priority=priority) for priority in (0, 0, 3)]
    scheduler.end("t")
    assert [scheduler.state(run) for run in runs] == ["success", "queued", "running"]


def test_one_teams_submissions_do_not_use_up_anothers_active_runs(scheduler):
    scheduler.behaviour["t"] = HOLD
    scheduler.deploy_file(file_key(SUBMITTED, "d.py"), ["d"], task("t"), max_active_runs=1)
    runs = [scheduler.trigger_for("d", team) for team in ("nlp", "nlp", "vision")]
    assert [scheduler.state(run) for run in runs] == ["running", "queued", "running"]
    assert scheduler.why(runs[1], "t").count(f"and is running {runs[0].run_id}.") == 1
