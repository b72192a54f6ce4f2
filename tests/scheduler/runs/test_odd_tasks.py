"""Extreme values and rare combinations, none of which may stop the scheduler or leave a task stuck."""

from datetime import UTC, datetime

import pytest

from rayflow.model.dag_spec import DeadlineSpec, FixedLength, ValueRef
from rayflow.model.deferral import Deferral, Resumption
from rayflow.model.resources import ExecutionPolicy, ResourceRequest
from rayflow.model.states import TaskState
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import every
from tests.sdk.harness import Bundle


@pytest.mark.parametrize(
    "options, tries",
    [
        ("retries=1, retry_delay=timedelta.max", 1),
        ("retries=1, retry_delay=float('inf')", 1),
        ("queue_timeout=timedelta.max", 1),
        ("retries=2**63, retry_delay=60", 1),
        ("retries=4, retry_delay=0, max_retry_delay=0.000001, retry_exponential_backoff=1e200", 5),
    ],
)
def test_values_that_stand_for_no_limit(scheduler, tmp_path, options, tries):
    (spec,) = Bundle(tmp_path).define(f"task(len, {options})('')", "dagrun_timeout=timedelta.max").dags
    scheduler.behaviour["len"] = fail()
    scheduler.deploy("d", *spec.tasks, dagrun_timeout=spec.header.dagrun_timeout)
    run = scheduler.trigger("d")
    assert len(scheduler.started()) == tries
    scheduler.clear(run)
    assert len(scheduler.started()) == 2 * tries


@pytest.mark.parametrize(
    "options",
    [
        r"queue='a\0'",
        r"pool='a\0'",
        r"accelerator_type='a\0'",
        r"resources={'a\0': 1}",
        r"label_selector={'a': '\0'}",
        "memory=1e30",
        "outlets=[Asset('\u4e16' * 1000)]",
    ],
)
def test_what_the_database_would_refuse_is_an_import_error(tmp_path, options):
    assert "must be" in Bundle(tmp_path).define(f"task(len, {options})('')").error


def test_a_gang_whose_second_rank_defers_first_waits_under_its_own_id(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a", request=ResourceRequest(num_workers=2)))
    scheduler.trigger("d")
    scheduler.held()[1].end({"state": TaskState.DEFERRED, "deferral": Deferral(Resumption("go", "{}"), None)})
    scheduler.settle()
    ((instance,), (trigger,)) = scheduler.rows("task_instance"), scheduler.rows("task_trigger")
    assert (instance.state, instance.attempt_id) == ("deferred", trigger.id)


def test_a_probe_may_outlive_its_task(scheduler):
    scheduler.behaviour["a"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("a", request=ResourceRequest(num_gpus=1), policy=ExecutionPolicy(cache=True)), task("b"))
    run = scheduler.trigger("d")
    scheduler.deploy("d", task("b"))
    scheduler.behaviour["b"] = HOLD
    scheduler.clear(run, "b")
    scheduler.end("a", {"state": TaskState.SCHEDULED})
    assert scheduler.states(run) == {"a": "removed", "b": "running"}


@pytest.mark.parametrize("second_time", [succeed(skip=("b",)), fail()])
def test_a_cleared_task_that_does_not_run_again_passes_on_no_old_value(scheduler, second_time):
    scheduler.behaviour["b"] = succeed("old")
    scheduler.deploy("d", task("a"), task("b", "a"), task("c", "b", trigger_rule="all_done", inputs=(ValueRef("b"),)))
    run = scheduler.trigger("d")
    scheduler.behaviour["a"] = second_time
    scheduler.clear(run)
    last = scheduler.executor.started[-1]
    assert (last.name, last.inputs[0].values, scheduler.rows("xcom", task_id="b")) == ("c", {}, [])


def test_a_running_task_that_a_new_version_puts_in_a_mapped_group_starts_over(scheduler):
    scheduler.behaviour["a"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("a"), task("b"))
    run = scheduler.trigger("d")
    scheduler.deploy("d", *(task(name, expansion=FixedLength(1), mapped_group="g") for name in "ab"))
    scheduler.clear(run)
    scheduler.end("a")
    scheduler.end("a[0]")
    assert scheduler.states(run) == {"a[0]": "success", "b[0]": "success"}


def test_a_clear_hides_checkpoints_even_if_the_last_attempt_never_started(scheduler):
    def take_back(attempt):
        if attempt.order.try_number == 1:
            return fail()
        attempt.outcome = "revoked"
        attempt.worker.return_unstarted()
        scheduler.leader._admission.limits.set_paused("d", True)
        return HOLD

    scheduler.behaviour["a"] = take_back
    scheduler.deploy("d", task("a", retries=1, retry_delay=0))
    scheduler.clear(scheduler.trigger("d"))
    (instance,) = scheduler.rows("task_instance")
    assert (instance.checkpoints_after or 0) >= scheduler.executor.started[0].order.attempt_id


def test_a_deadline_past_the_end_of_the_calendar_is_none(scheduler):
    never = DeadlineSpec("fixed", 3600, datetime.max.replace(tzinfo=UTC))
    scheduler.deploy("d", task("a"), schedule=every("@once"), deadlines=(never,))
    scheduler.settle()
    assert [run.state for run in scheduler.runs("d")] == ["success"]
