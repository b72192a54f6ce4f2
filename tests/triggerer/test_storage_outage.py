import asyncio
from types import SimpleNamespace

from rayflow.model.errors import UnavailableError
from rayflow.triggerer import runner


def test_a_trigger_whose_code_is_in_a_storage_that_is_down_starts_once_that_is_back(monkeypatch):
    def make(_):
        if outages:
            raise outages.pop()
        return "the trigger"

    monkeypatch.setattr(runner, "FIRST_PAUSE", 0)
    outages = [UnavailableError("Cannot reach the storage")] * 3
    assert asyncio.run(runner.Runner._make_patiently(SimpleNamespace(_make=make), None)) == "the trigger"
