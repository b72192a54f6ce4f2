"""Fetching a run's own variables. They are not in work orders, which pass through Ray."""

from collections.abc import Collection

from cachetools import FIFOCache

from rayflow.client.execution_api import ExecutionApi
from rayflow.model.protocol.work import Assignment

KEPT_RUNS = 64


class RunEnvironments:
    def __init__(self, api_url: str, overridden: Collection[str]) -> None:
        """`overridden` are those that the worker's tasks set for themselves."""
        self._api, self._overridden = ExecutionApi(api_url), overridden
        self._kept = FIFOCache[int, dict[str, str]](KEPT_RUNS)

    def of(self, assignment: Assignment) -> dict[str, str]:
        run = assignment.run
        if not run.has_env:
            return {}
        if run.id not in self._kept:
            self._api.token = assignment.orders[0].token
            given = self._api.get_run_environment(run.id)
            self._kept[run.id] = {name: value for name, value in given.items() if name not in self._overridden}
        return self._kept[run.id]
