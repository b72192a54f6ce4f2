"""A task's key: all that is known to bear on its result before it runs."""

import hashlib
import os
import sys

from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.cache.state.fingerprints import Fingerprint, Uncacheable
from rayflow.sdk.cache.state.load_effects import LoadEffects
from rayflow.sdk.cache.state.loaded_modules import LoadedModules
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.context.asset_events import InletEvents, OutletEvents, TriggeringEvents
from rayflow.sdk.context.dag_run import DagRun
from rayflow.sdk.context.state_stores import AssetStateStore, AssetStateStores, TaskStateStore
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.ml.checkpoints import Checkpoint

# Through these, code can read anything about its run or add to it, so its result holds for that run alone.
TIED_TO_RUN = (
    TaskInstance,
    DagRun,
    Context,
    TaskStateStore,
    AssetStateStore,
    AssetStateStores,
    TriggeringEvents,
    InletEvents,
    OutletEvents,
)
PRESENCE = "the presence of "


class Key:
    def __init__(self, task: BaseOperator, context: Context, project: Project, loaded: LoadedModules) -> None:
        """Compute the key of a task whose fields have been rendered, or raise `Uncacheable`."""
        ti, dag, request = context.ti, task.dag, task._resource_request
        this_instance = (ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        substitutes: dict[type, object] = dict.fromkeys((*TIED_TO_RUN, type(task)), this_instance)
        substitutes |= dict.fromkeys((DAG, type(dag)), (dag.dag_id, dag.default_args, dict(dag.params)))
        substitutes[Checkpoint] = "checkpoint"
        scratch = str(context.dag_run.runtime.scratch_folder())
        self.fingerprint = fingerprint = Fingerprint(project, loaded, scratch, substitutes)
        # By file, the lines whose effects count, as does whatever they read. None if those are not all known.
        self.effect_lines: dict[str, set[int]] | None = {}
        # Digests, by what each is called in the reason for a miss.
        self.parts = self._load_effects(project, loaded)
        values = {
            **task._cache_key_parts(context),
            "its pre_execute hook": task._pre_execute_hook,
            "its cache_version": task._policy.cache_version,
            "its runtime_env or Python": (request.runtime_env, sys.version_info[:2]),
            "where it imports from": [entry for entry in map(str, sys.path) if project.name_of(entry) is not None],
            # A probe has none of them, so it could not tell that `DEVICE` at the top of a module would differ.
            "its request for CPUs or GPUs": (request.num_cpus, request.num_gpus, request.accelerator_type),
            "its num_workers": request.num_workers,
            "its multiple_outputs or do_xcom_push": (task.multiple_outputs, task.do_xcom_push),
        }
        for label, value in values.items():
            try:
                self.parts[label] = fingerprint.of(value).hex()
            except Uncacheable as error:
                raise error.within(label) from None
        named = self._named_files(project) - loaded.files()
        # The kernel tells which files compiled code opens, but not which it only looks for.
        self.parts |= {f"{PRESENCE}{project.shown(file)}": "present" for file in named}
        self.name = hashlib.sha256(ascii(sorted(self.parts.items())).encode()).hexdigest()[:40]

    def _load_effects(self, project: Project, loaded: LoadedModules) -> dict[str, str]:
        effects, parts, fingerprint = LoadEffects(), {}, self.fingerprint
        for _, namespace in sorted(loaded.namespaces.items()):
            if (file := loaded.file_of(namespace)) is None or file not in project.files:
                continue
            try:
                found = list(effects.of_module(namespace))
                digests = [fingerprint.of_code(effect.code, namespace).hex() for effect in found]
            except Exception:  # Its objects may raise anything as they are looked at. Then all of it counts.
                digests, self.effect_lines = [project.file_state(file)], None
            if digests and self.effect_lines is not None:
                self.effect_lines[file] = {line for effect in found for line in effect.lines}
            if digests:
                parts[f"what {project.shown(file)} does as it loads"] = "".join(digests)
        if parts:
            # Compiled code may have read these as the modules loaded, when nothing was watching it.
            data = self._named_files(project) - loaded.files()
            parts |= {project.shown(file): project.files[file] for file in data}
        return parts

    def _named_files(self, project: Project) -> set[str]:
        """Return the project's files whose paths are among the texts that have been digested so far."""
        paths = map(os.path.abspath, self.fingerprint.texts)
        return {name for name in map(project.name_of, paths) if name is not None and name in project.files}
