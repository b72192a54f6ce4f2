"""Ray inside a task. An attempt that uses Ray joins the cluster as a driver, so all that it starts ends with it."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any

import msgspec
import ray
from ray._private import services
from ray._private.auto_init_hook import wrap_auto_init_for_all_apis
from ray.actor import ActorClass
from ray.remote_function import RemoteFunction
from ray.runtime_context import RuntimeContext

from rayflow.executors.ray.in_task import lending
from rayflow.executors.ray.in_task.driver_spec import DriverSpec
from rayflow.executors.ray.in_task.project import with_project
from rayflow.executors.ray.variables import setting_variables, split_variables
from rayflow.sdk.runtime import task_runtime

log = logging.getLogger("rayflow.task")

# Ray connects by itself for its other calls.
NEED_A_CONNECTION = ("available_resources", "cluster_resources", "get_runtime_context", "nodes", "timeline")
# What a script passes to `ray.init` to describe the cluster that it would start.
OF_A_NEW_CLUSTER = frozenset(
    {"_system_config", "_temp_dir", "labels", "num_cpus", "num_gpus", "object_store_memory", "resources"}
)


def prepare(encoded: bytes, own_modules: Mapping[str, ModuleType]) -> None:
    """Set Ray up once the attempt has imported it. Nothing connects until the task asks Ray for something."""
    spec = msgspec.msgpack.decode(encoded, type=DriverSpec)
    ray.init = _joining(ray.init, spec)
    wrap_auto_init_for_all_apis(NEED_A_CONNECTION)
    # A driver has no reservation of its own in Ray, so these answer for its worker's.
    ray.get_gpu_ids = lambda: [int(name) if name.isdigit() else name for name in spec.devices]  # type: ignore[assignment,return-value]
    RuntimeContext.get_assigned_resources = lambda self: dict(spec.resources)  # type: ignore[method-assign]
    for kind in (RemoteFunction, ActorClass):
        kind._remote = _shipping_code(kind._remote, own_modules)  # type: ignore[method-assign]
    _pickle_by_value(own_modules)


def _joining(init: Callable[..., Any], spec: DriverSpec) -> Callable[..., Any]:
    @wraps(init)
    def join(address: str | None = None, **options: Any) -> Any:
        if address not in (None, "auto", spec.address):
            return init(address, **options)
        if unused := sorted(name for name in OF_A_NEW_CLUSTER if options.pop(name, None) is not None):
            log.info("ray.init joins the task's own cluster, so it has no use for %s", ", ".join(unused))
        of_task, withheld = split_variables(spec.runtime_env)
        environment = of_task | dict(options.pop("runtime_env", None) or {})
        variables = of_task.get("env_vars", {}) | environment.get("env_vars", {})
        for given in (variables, withheld):
            given.pop("CUDA_VISIBLE_DEVICES", None)
        if spec.lending_folder:
            variables[lending.VARIABLE] = lending.describe(spec.node_id, spec.lending_folder, spec.devices)
            if own_hook := environment.get("worker_process_setup_hook"):
                raise ValueError(f"A task that lends its GPUs cannot have a worker_process_setup_hook: {own_hook!r}")
            environment["worker_process_setup_hook"] = lending.HOOK
        if withheld:
            next_hook = environment.get("worker_process_setup_hook")
            environment["worker_process_setup_hook"] = setting_variables(withheld, next_hook)
        environment = with_project(environment | {"env_vars": variables}, task_runtime())
        defaults = {"logging_level": logging.WARNING, "namespace": spec.namespace, "ignore_reinit_error": True}
        # Several nodes can share a machine, and Ray would take any of them.
        find_node_ids, services.find_node_ids = services.find_node_ids, lambda: {spec.node_id}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            return init(spec.address, **defaults | options, runtime_env=environment)
        finally:
            services.find_node_ids = find_node_ids
            # Ray's own handler would end the attempt without its `on_kill`.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)

    return join


def _shipping_code(submit: Callable[..., Any], own_modules: Mapping[str, ModuleType]) -> Callable[..., Any]:
    @wraps(submit)
    def submit_with_code(*args: Any, **kwargs: Any) -> Any:
        _pickle_by_value(own_modules)
        return submit(*args, **kwargs)

    return submit_with_code


def _pickle_by_value(own_modules: Mapping[str, ModuleType]) -> None:
    """Have the author's modules pickled by value, since Ray's workers cannot import them."""
    for name, module in own_modules.items():
        if sys.modules.get(name) is module:
            ray.cloudpickle.register_pickle_by_value(module)
