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
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayflow.executors.ray import containers
from rayflow.model.errors import RayflowError, WorkerError
from rayflow.model.protocol.cluster import NodeConfig, SchedulingClass
from rayflow.model.states import Cause

USUAL_START_SECONDS = 3
PROCESS_SECONDS = 60
# Ray's own default for building an environment.
SETUP_SECONDS = 600
NEED_NO_SETUP = frozenset({"config", "env_vars", "py_executable"})
FOR_THE_INTERPRETER = re.compile("PYTHON|LD_")
LONGEST_OUTPUT = 1500

RuntimeEnv = dict[str, Any]
# It runs on the node, with the seconds that it may take. It returns the `runtime_env` to use, or raises why none works.
Trial = Callable[[RuntimeEnv, float | None], RuntimeEnv]


class StartProbes:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        # What a trial has shown, which is kept only if it worked.
        self._tried: dict[tuple[str, SchedulingClass], Future[RuntimeEnv]] = {}
        # The starts that each probe is for, by node and `runtime_env`.
        self._waiting: dict[tuple[str, str], list[Future[bytes]]] = {}
        self._lock = threading.Lock()

    def start(
        self,
        create: Callable[[RuntimeEnv], Future[bytes]],
        node: str,
        sched_class: SchedulingClass,
        runtime_env: RuntimeEnv,
    ) -> Future[bytes]:
        """The `WorkerReady` of the worker that `create` makes, unless it turns out that it would never come."""
        result: Future[bytes] = Future()

        def go_ahead(prepared: RuntimeEnv) -> None:
            create(prepared).add_done_callback(lambda done: _settle(result, done.exception() or done.result()))
            if not prepared.keys() <= NEED_NO_SETUP:
                self._watch(result, (node, json.dumps(prepared)), prepared)

        def on_tried(tried: Future[RuntimeEnv]) -> None:
            if error := tried.exception():
                self._tried.pop((node, sched_class), None)
                _settle(result, error)
            else:
                go_ahead(tried.result())

        if trial := self._trial_for(sched_class, runtime_env):
            if (tried := self._tried.get((node, sched_class))) is None:
                tried = self._tried[node, sched_class] = Future()
                threading.Thread(target=_run_trial, args=(tried, trial, node, runtime_env), daemon=True).start()
            tried.add_done_callback(on_tried)
        else:
            go_ahead(runtime_env)
        return result

    def _trial_for(self, sched_class: SchedulingClass, runtime_env: RuntimeEnv) -> Trial | None:
        request = sched_class.request
        if request.image and not runtime_env.keys().isdisjoint(containers.IMAGE_KEYS):
            return partial(containers.prepare, image=request.image, config=self._config, has_gpus=request.uses_gpus)
        # Ray would keep starting such a Python for minutes, and meanwhile start nobody else's workers on that node.
        is_changed = "py_executable" in runtime_env or any(
            map(FOR_THE_INTERPRETER.match, runtime_env.get("env_vars", ()))
        )
        return _try_python if is_changed and runtime_env.keys() <= NEED_NO_SETUP else None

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


def on_node(function: Callable[..., Any], node: str, **options: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    options.update(num_cpus=0, max_retries=0, scheduling_strategy=strategy)
    return ray.remote(**options)(function)


def _run_trial(tried: Future[RuntimeEnv], trial: Trial, node: str, runtime_env: RuntimeEnv) -> None:
    def run() -> RuntimeEnv | str:
        try:
            return trial(runtime_env, _setup_seconds(runtime_env))
        except RayflowError as error:
            return str(error)

    try:
        found = ray.get(on_node(run, node).remote())
    except Exception as error:  # The node's fault, as when it is lost meanwhile.
        tried.set_exception(WorkerError(f"its runtime_env could not be tried: {error}"))
        return
    if isinstance(found, str):
        tried.set_exception(WorkerError(found, Cause.EXCEPTION))
    else:
        tried.set_result(found)


def _setup_seconds(runtime_env: RuntimeEnv) -> float | None:
    seconds: float = runtime_env.get("config", {}).get("setup_timeout_seconds", SETUP_SECONDS)
    return None if seconds < 0 else seconds


def _try_python(runtime_env: RuntimeEnv, seconds: float | None) -> RuntimeEnv:
    """Start Python as Ray would. `py_executable` is a shell command."""
    variables = {name: os.path.expandvars(value) for name, value in runtime_env.get("env_vars", {}).items()}
    command = f"exec {runtime_env.get('py_executable') or shlex.quote(sys.executable)} -c 'import ray'"
    try:
        ended = subprocess.run(
            command, shell=True, env=os.environ | variables, capture_output=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        problem = f"it took more than {seconds:g} s"
    else:
        if not ended.returncode:
            return runtime_env
        printed = ended.stderr[-LONGEST_OUTPUT:].decode(errors="replace").strip()
        problem = printed or f"it ended with the status {ended.returncode}"
    raise RayflowError(f"Python does not start in its runtime_env: {problem}")


def _try_to_start(node: str, runtime_env: dict[str, Any]) -> WorkerError | None:
    seconds = None if (setup := _setup_seconds(runtime_env)) is None else setup + PROCESS_SECONDS
    probe = on_node(lambda: None, node, runtime_env=runtime_env, max_calls=1).remote()
    if ray.wait([probe], timeout=seconds)[0]:
        return None  # If it failed, the worker fails in the same way, with Ray's account.
    ray.cancel(probe)
    parts = ", ".join(sorted((*runtime_env.keys() - {"config", "env_vars"}, *runtime_env.get("env_vars", ()))))
    return WorkerError(
        f"Python did not start within {seconds:g} s under its runtime_env's {parts}. "
        "What it printed is in that node's raylet.err",
        Cause.EXCEPTION,
    )


def _settle(result: Future[bytes], outcome: bytes | BaseException | None) -> None:
    with suppress(InvalidStateError):
        if isinstance(outcome, bytes):
            result.set_result(outcome)
        else:
            result.set_exception(outcome)
