"""A new leader goes on with the clocks that end a hung attempt, and does not start them again."""

import math
import time

import pytest

from rayflow.model.resources import ExecutionPolicy
from rayflow.model.states import Cause
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD

HOUR = 3600


@pytest.mark.parametrize(
    ("limit", "age", "cause"),
    [
        ({"policy": ExecutionPolicy(progress_timeout=HOUR)}, "quiet_seconds", Cause.STALLED),
        ({"execution_timeout": HOUR}, "timed_seconds", Cause.TIMEOUT),
    ],
)
def test_time_under_earlier_leaders_counts(scheduler, monkeypatch, limit, age, cause):
    scheduler.behaviour["hung"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("hung", **limit))
    scheduler.trigger("d")
    inspect = scheduler.executor._inspect

    def seconds_left_after(seconds):
        def aged(query):
            setattr(status := inspect(query), age, seconds)
            if status.progress:
                status.progress.rendered = "{}"
            return status

        monkeypatch.setattr(scheduler.executor, "_inspect", aged)
        scheduler.restart()
        scheduler.settle()
        (batch,) = scheduler.batches.in_flight.values()
        deadline = batch.kill_deadline
        return (deadline.at - time.monotonic(), deadline.reason.cause) if deadline else (math.inf, None)

    assert seconds_left_after(HOUR / 2)[0] > HOUR / 3
    left, reason = seconds_left_after(2 * HOUR)
    assert left <= scheduler.settings.core.killed_task_cleanup_time and reason is cause
