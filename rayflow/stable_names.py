"""The names under which Rayflow's own classes and functions are stored, which stay the same when code moves.

Pickles, dataclass values, trigger classpaths, cache keys and shipped DAGs all name our code. The stable name of a thing
is the path at which it was first released. So moving or renaming one takes a line in a table here, and no migration.
Stored data names this module and its `load` and `load_module` as they are: they can never move.
"""

import io
import pickle
from collections.abc import Iterable
from functools import reduce
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

PREFIX = "rayflow."

# By stable name, less the prefix: where each module is now.
MOVED_MODULES = {
    "bundles.dagbag": "rayflow.bundles.loading.dagbag",
    "bundles.parcels": "rayflow.bundles.loading.pickled_dag",
    "client.submitting": "rayflow.client.submission",
    "model.dag": "rayflow.model.dag_spec",
    "model.requests": "rayflow.model.resources",
    "model.rest": "rayflow.model.api.rest",
    "model.sightings": "rayflow.model.protocol.task_queries",
    "model.waiting": "rayflow.model.deferral",
    "model.work": "rayflow.model.protocol.work",
    "operators.injection": "rayflow.operators.shell.injection",
    "operators.other_dags": "rayflow.operators.external_task",
    "operators.processes": "rayflow.operators.shell.subprocesses",
    "operators.provided": "rayflow.operators.provider_bases",
    "operators.sensors": "rayflow.operators.sensors.basic",
    "operators.shell_syntax": "rayflow.operators.shell.syntax",
    "operators.time_sensors": "rayflow.operators.sensors.temporal",
    "sdk.asset_events": "rayflow.sdk.context.asset_events",
    "sdk.assets": "rayflow.sdk.definitions.assets",
    "sdk.blobs": "rayflow.sdk.values.pickles",
    "sdk.blocks": "rayflow.sdk.definitions.definition_context",
    "sdk.checkpoints": "rayflow.sdk.ml.checkpoints",
    "sdk.configuration": "rayflow.sdk.context.configuration",
    "sdk.connections": "rayflow.sdk.secrets.connections",
    "sdk.context": "rayflow.sdk.context.task_context",
    "sdk.copying": "rayflow.sdk.definitions.task_copies",
    "sdk.dag": "rayflow.sdk.definitions.dag",
    "sdk.dag_run": "rayflow.sdk.context.dag_run",
    "sdk.deadlines": "rayflow.sdk.notifications.deadlines",
    "sdk.edges": "rayflow.sdk.definitions.edges",
    "sdk.execution": "rayflow.sdk.execution.task_runner",
    "sdk.expansion": "rayflow.sdk.definitions.expansion",
    "sdk.groups": "rayflow.sdk.definitions.task_group",
    "sdk.jinja": "rayflow.sdk.definitions.jinja",
    "sdk.links": "rayflow.sdk.bases.operator_link",
    "sdk.macros": "rayflow.sdk.context.macros",
    "sdk.mail": "rayflow.sdk.notifications.mail",
    "sdk.metrics": "rayflow.sdk.ml.metrics",
    "sdk.node": "rayflow.sdk.definitions.abstract_operator",
    "sdk.notifying": "rayflow.sdk.notifications.notifier",
    "sdk.object_storage": "rayflow.sdk.files.object_storage",
    "sdk.operator": "rayflow.sdk.bases.operator",
    "sdk.options": "rayflow.sdk.definitions.options",
    "sdk.params": "rayflow.sdk.definitions.params",
    "sdk.plugins": "rayflow.sdk.context.plugins",
    "sdk.reach": "rayflow.sdk.code_analysis",
    "sdk.requests": "rayflow.sdk.definitions.resources",
    "sdk.resumable": "rayflow.sdk.bases.resumable_job",
    "sdk.retries": "rayflow.sdk.bases.retry_policy",
    "sdk.secret_files": "rayflow.sdk.secrets.secret_files",
    "sdk.secrets": "rayflow.sdk.secrets.masking",
    "sdk.sensors": "rayflow.sdk.bases.sensor",
    "sdk.serialize": "rayflow.sdk.serialization",
    "sdk.setups": "rayflow.sdk.definitions.setup_teardown",
    "sdk.state_stores": "rayflow.sdk.context.state_stores",
    "sdk.suspension": "rayflow.sdk.execution.deferral",
    "sdk.task_instance": "rayflow.sdk.context.task_instance",
    "sdk.templating": "rayflow.sdk.definitions.templating",
    "sdk.trigger_input": "rayflow.sdk.context.trigger_input",
    "sdk.values": "rayflow.sdk.values.encoding",
    "sdk.variables": "rayflow.sdk.secrets.variables",
    "sdk.xcom_arg": "rayflow.sdk.definitions.xcom_arg",
}
# The same for members that have left their module, or been renamed.
MOVED_MEMBERS = {
    "bundles.parcels:unpack": "rayflow.bundles.loading.pickled_dag:load_dag",
    "model.requests:Care": "rayflow.model.resources:ExecutionPolicy",
    "model.requests:Request": "rayflow.model.resources:ResourceRequest",
    "operators.branch:SkipMixin": "rayflow.sdk.bases.skip_mixin:SkipMixin",
    "sdk.blobs:_tensor_storage": "rayflow.sdk.values.devices:_load_storage",
    "sdk.params:ArgNotSet": "rayflow.sdk.placeholders:ArgNotSet",
    "sdk.params:NOTSET": "rayflow.sdk.placeholders:NOTSET",
    "sdk.xcom_arg:Resolvable": "rayflow.sdk.placeholders:Resolvable",
}
# The attributes of tasks that a pickled DAG may have under an earlier name.
RENAMED_TASK_ATTRIBUTES = {"_care": "_policy"}

_STABLE_MODULES = {now: PREFIX + stable for stable, now in MOVED_MODULES.items()}
_STABLE_MEMBERS = {now: PREFIX + stable for stable, now in MOVED_MEMBERS.items()}


def stable_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and the name to store for a member of any module. Only Rayflow's own are changed."""
    if member := _STABLE_MEMBERS.get(f"{module}:{name}"):
        module, name = member.split(":")
        return module, name
    return _STABLE_MODULES.get(module, module), name


def locate(module: str, name: str) -> tuple[str, str]:
    """Return where the member with a stored module and name is now."""
    if not module.startswith(PREFIX):
        return module, name
    stable = module.removeprefix(PREFIX)
    if member := MOVED_MEMBERS.get(f"{stable}:{name}"):
        module, name = member.split(":")
        return module, name
    return MOVED_MODULES.get(stable, module), name


def load(module: str, name: str) -> Any:
    """Import the member with a stored module and name."""
    module, name = locate(module, name)
    return reduce(getattr, name.split("."), import_module(module))


def load_module(module: str) -> ModuleType:
    return import_module(locate(module, "")[0])


def stable_reduction(value: Any) -> Any:
    """Tell a pickler how to store a class, a function or a module that goes by name. As for `reducer_override`."""
    if isinstance(value, type | FunctionType):
        here = value.__module__, value.__qualname__
        if (stable := stable_name(*here)) != here:
            return load, stable
    elif isinstance(value, ModuleType) and value.__name__ in _STABLE_MODULES:
        return load_module, (_STABLE_MODULES[value.__name__],)
    return NotImplemented


class Unpickler(pickle.Unpickler):
    """Reads pickles that have a stable name as a plain import path, as those written before its module moved do."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "subimport" and module.startswith("cloudpickle"):
            return load_module
        return super().find_class(*locate(module, name))


def loads(data: memoryview, buffers: Iterable[memoryview]) -> Any:
    """Unpickle, as `pickle.loads` does. `Unpickler` needs a copy of the data, so it is tried only second."""
    try:
        return pickle.loads(data, buffers=buffers)
    except (ImportError, AttributeError) as error:
        if PREFIX not in str(error):
            raise
    return Unpickler(io.BytesIO(data), buffers=buffers).load()
