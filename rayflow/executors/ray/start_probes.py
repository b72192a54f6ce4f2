"""Finding out that no process can start in a `runtime_env`. Ray would try again for ever, and tell nobody."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayflow.model.errors import WorkerError
from rayflow.model.states import Cause

USUAL_START_SECONDS = 3
PROCESS_SECONDS = 60
# Ray's own default for building an environment.
SETUP_SECONDS = 600
NEED_NO_SETUP = frozenset({"config", "env_vars", "py_executable"})
FOR_THE_INTERPRETER = re.compile("PYTHON|LD_")
LONGEST_OUTPUT = 1500


class StartProbes:
    def __init__(self) -> None:
        # Both are by node and `runtime_env`. What trying Python has shown is kept only if that worked.
        self._tried: dict[tuple[str, str], Future[str | None]] = {}
        # The starts that each probe is for.
        self._waiting: dict[tuple[str, str], list[Future[bytes]]] = {}
        self._lock = threading.Lock()

    def start(self, create: Callable[[], Future[bytes]], node: str, runtime_env: dict[str, Any]) -> Future[bytes]:
        """The `WorkerReady` of the worker that `create` makes, unless it turns out that it would never come."""
        result: Future[bytes] = Future()

        def go_ahead() -> None:
            create().add_done_callback(lambda done: _settle(result, done.exception() or done.result()))

        def on_tried(tried: Future[str | None]) -> None:
            if problem := tried.result():
                self._tried.pop(key, None)
                _settle(result, WorkerError(f"Python does not start in its runtime_env: {problem}", Cause.EXCEPTION))
            else:
                go_ahead()

        key = node, json.dumps(runtime_env)
        if not runtime_env.keys() <= NEED_NO_SETUP:
            go_ahead()
            self._watch(result, key, runtime_env)
        elif "py_executable" in runtime_env or any(map(FOR_THE_INTERPRETER.match, runtime_env.get("env_vars", ()))):
            # Ray would keep starting it for minutes, and meanwhile start nobody else's workers on that node.
            if (tried := self._tried.get(key)) is None:
                tried = self._tried[key] = Future()
                threading.Thread(target=_run_trial, args=(tried, node, runtime_env), daemon=True).start()
            tried.add_done_callback(on_tried)
        else:
            go_ahead()
        return result

    def _watch(self, result: Future[bytes], key: tuple[str, str], runtime_env: dict[str, Any]) -> None:
        """Probe a `runtime_env` if its worker is slow. That may only wait for resources, so the probe asks for none."""
        with self._lock:
            if key not in self._waiting:
                threading.Thread(target=self._probe, args=(key, runtime_env), daemon=True).start()
            self._waiting.setdefault(key, []).append(result)

    def _probe(self, key: tuple[str, str], runtime_env: dict[str, Any]) -> None:
        with self._lock:
            first = list(self._waiting[key])
        try:
            error = _try_to_start(key[0], runtime_env) if wait(first, USUAL_START_SECONDS).not_done else None
        finally:
            with self._lock:
                waiting = self._waiting.pop(key)
        if error:
            for result in waiting:
                _settle(result, error)


def _on_node(function: Callable[..., Any], node: str, **options: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    options.update(num_cpus=0, max_retries=0, scheduling_strategy=strategy)
    return ray.remote(**options)(function)


def _run_trial(tried: Future[str | None], node: str, runtime_env: dict[str, Any]) -> None:
    problem = None
    with suppress(Exception):  # Then the worker is likely to fail in the same way, with Ray's account.
        problem = ray.get(_on_node(_try_python, node).remote(runtime_env))
    tried.set_result(problem)


def _try_python(runtime_env: dict[str, Any]) -> str | None:
    """Start Python as Ray would, and return what it printed if that fails. `py_executable` is a shell command."""
    variables = {name: os.path.expandvars(value) for name, value in runtime_env.get("env_vars", {}).items()}
    command = f"exec {runtime_env.get('py_executable') or shlex.quote(sys.executable)} -c 'import ray'"
    try:
        ended = subprocess.run(
            command, shell=True, env=os.environ | variables, capture_output=True, timeout=SETUP_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it took more than {SETUP_SECONDS} s"
    printed = ended.stderr[-LONGEST_OUTPUT:].decode(errors="replace").strip()
    return (printed or f"it ended with the status {ended.returncode}") if ended.returncode else None


def _try_to_start(node: str, runtime_env: dict[str, Any]) -> WorkerError | None:
    setup = runtime_env.get("config", {}).get("setup_timeout_seconds", SETUP_SECONDS)
    probe = _on_node(lambda: None, node, runtime_env=runtime_env, max_calls=1).remote()
    if ray.wait([probe], timeout=None if setup < 0 else setup + PROCESS_SECONDS)[0]:
        return None  # If it failed, the worker fails in the same way, with Ray's account.
    ray.cancel(probe)
    parts = ", ".join(sorted((*runtime_env.keys() - {"config", "env_vars"}, *runtime_env.get("env_vars", ()))))
    return WorkerError(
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
