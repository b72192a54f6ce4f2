"""Finding out that no process can start in a `runtime_env`. Ray would try again for ever, and tell nobody."""

import json
import threading
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayflow.model.errors import HostError
from rayflow.model.states import Cause

USUAL_START_SECONDS = 3
PROCESS_SECONDS = 60
# Ray's own default for building an environment.
SETUP_SECONDS = 600
NEED_NO_SETUP = frozenset({"config", "env_vars", "py_executable"})


class StartProbes:
    """A slow worker may only be waiting for resources, so the test is a task that asks for none."""

    def __init__(self) -> None:
        # The greetings that each probe is for, by its node and its `runtime_env`.
        self._waiting: dict[tuple[str, str], list[Future[bytes]]] = {}
        self._lock = threading.Lock()

    def watch(self, greeting: Future[bytes], node: str, runtime_env: dict[str, Any]) -> Future[bytes]:
        """The same greeting, unless it turns out that it will never come."""
        result: Future[bytes] = Future()
        greeting.add_done_callback(lambda done: _settle(result, done.exception() or done.result()))
        with self._lock:
            if (key := (node, json.dumps(runtime_env))) not in self._waiting:
                threading.Thread(target=self._probe, args=(key, runtime_env), daemon=True).start()
            self._waiting.setdefault(key, []).append(result)
        return result

    def _probe(self, key: tuple[str, str], runtime_env: dict[str, Any]) -> None:
        with self._lock:
            first = list(self._waiting[key])
        try:
            error = _try_to_start(key[0], runtime_env) if wait(first, USUAL_START_SECONDS).not_done else None
        finally:
            with self._lock:
                waiting = self._waiting.pop(key)
        for result in waiting if error else ():
            _settle(result, error)


def _try_to_start(node: str, runtime_env: dict[str, Any]) -> HostError | None:
    setup = runtime_env.get("config", {}).get("setup_timeout_seconds", SETUP_SECONDS)
    setup = 0 if runtime_env.keys() <= NEED_NO_SETUP else setup
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "max_calls": 1, "scheduling_strategy": strategy}
    probe = ray.remote(**options, runtime_env=runtime_env)(lambda: None).remote()
    if ray.wait([probe], timeout=None if setup < 0 else setup + PROCESS_SECONDS)[0]:
        return None  # If it failed, the worker fails in the same way, with Ray's account.
    ray.cancel(probe)
    parts = ", ".join(sorted((*runtime_env.keys() - {"config", "env_vars"}, *runtime_env.get("env_vars", ()))))
    return HostError(
        f"Python did not start within {setup + PROCESS_SECONDS:g} s under its runtime_env's {parts}. "
        "What it printed is in that node's raylet.err",
        Cause.EXCEPTION,
    )


def _settle(result: Future[bytes], outcome: bytes | BaseException | None) -> None:
    with suppress(InvalidStateError):
        if isinstance(outcome, bytes):
            result.set_result(outcome)
        else:
            result.set_exception(outcome)
