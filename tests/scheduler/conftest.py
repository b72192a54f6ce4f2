import math
from collections import Counter
from datetime import UTC, datetime

import pytest
import time_machine

from rayflow.core import budget
from tests.scheduler.harness import Scheduler


@pytest.fixture(autouse=True)
def passes_do_not_depend_on_speed(monkeypatch):
    monkeypatch.setattr(budget, "CREATION_SECONDS", math.inf)


@pytest.fixture
def scheduler(database, tmp_path, request):
    marker = request.node.get_closest_marker("settings")
    with time_machine.travel(datetime(2024, 1, 10, 12, tzinfo=UTC)) as clock:
        scheduler = Scheduler(database, tmp_path, clock, **marker.kwargs if marker else {})
        yield scheduler
        scheduler.close()
    started = Counter(attempt.order.attempt_id for attempt in scheduler.executor.started)
    live = Counter((attempt.run.id, attempt.name) for attempt in scheduler.held())
    assert max([0, *started.values(), *live.values()]) <= 1
