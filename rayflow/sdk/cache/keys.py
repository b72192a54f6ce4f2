"""A task's key: all that is known to bear on its result before it runs."""

import hashlib
import os
import sys
from collections.abc import Mapping
from typing import Self

from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.cache.history import Remembered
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
_TIED = frozenset(TIED_TO_RUN)
PRESENCE = "the presence of "
# The parts that say little about a task, which a record keeps as one.
COMMON_PARTS = (
    *("its pre_execute hook", "its runtime_env or Python", "where it imports from", "its request for CPUs or GPUs"),
    *("its num_workers", "its multiple_outputs or do_xcom_push", "its cache_version", "the order of its keywords"),
    *("its run", "its field templates_dict"),
)
READS_ITS_RUN = "it can read anything about its run"


class Key:
    """The digests of a task's code, options and arguments."""

    def __init__(self, project: Project, loaded: LoadedModules, fingerprint: Fingerprint) -> None:
        """Begin a key with what the loaded modules have done to libraries."""
        self._project, self._sources, self.fingerprint = project, loaded.files(), fingerprint
        # By file, the lines whose effects count, as does whatever they read. None if those are not all known.
        self.effect_lines: dict[str, set[int]] | None = {}
        # Digests, by what each is called in the reason for a miss.
        self.parts = self._load_effects(loaded)
        self.name, self._texts_seen = "", 0

    def branch(self) -> Self:
        """Return a copy that goes on from here without changing this one."""
        self._add_presences()
        other = object.__new__(type(self))
        vars(other).update(vars(self), parts=dict(self.parts), fingerprint=self.fingerprint.branch(), _texts_seen=0)
        other.fingerprint.globals |= self.fingerprint.globals
        return other

    def add(self, values: Mapping[str, object], remembered: dict[str, tuple[object, str]] | None = None) -> None:
        """Digest further parts, or raise `Uncacheable`. `remembered` has the digests that an actor's calls share."""
        for label, value in values.items():
            try:
                if type(value) is not Remembered:
                    self.parts[label] = self.fingerprint.of(value).hex()
                    continue
                remembered = {} if remembered is None else remembered
                if label not in remembered or remembered[label][0] != value.source:
                    remembered[label] = value.source, self.fingerprint.of(value.make()).hex()
                self.parts[label] = remembered[label][1]
            except Uncacheable as error:
                raise error.within(label) from None

    def finish(self) -> Self:
        self._add_presences()
        self.name = hashlib.sha256(ascii(sorted(self.parts.items())).encode()).hexdigest()[:40]
        return self

    def _add_presences(self) -> None:
        """Add the files that it names. The kernel tells which compiled code opens, but not which it only looks for."""
        if len(self.fingerprint.texts) > self._texts_seen:
            self._texts_seen = len(self.fingerprint.texts)
            for file in self._named_files() - self._sources:
                self.parts[f"{PRESENCE}{self._project.shown(file)}"] = "present"

    def _load_effects(self, loaded: LoadedModules) -> dict[str, str]:
        effects, parts, project = LoadEffects(), {}, self._project
        for _, namespace in sorted(loaded.namespaces.items()):
            if (file := loaded.file_of(namespace)) is None or file not in project.files:
                continue
            try:
                found = list(effects.of_module(namespace))
                digests = [self.fingerprint.of_code(effect.code, namespace).hex() for effect in found]
            except Exception:  # Its objects may raise anything as they are looked at. Then all of it counts.
                digests, self.effect_lines = [project.file_state(file)], None
            if digests and self.effect_lines is not None:
                self.effect_lines[file] = {line for effect in found for line in effect.lines}
            if digests:
                parts[f"what {project.shown(file)} does as it loads"] = "".join(digests)
        if parts:
            # Compiled code may have read these as the modules loaded, when nothing was watching it.
            parts |= {project.shown(file): project.files[file] for file in self._named_files() - self._sources}
        return parts

    def _named_files(self) -> set[str]:
        """Return the project's files whose paths are among the texts that have been digested so far."""
        paths, project = map(os.path.abspath, self.fingerprint.texts), self._project
        return {name for name in map(project.name_of, paths) if name is not None and name in project.files}


def new_fingerprint(task: BaseOperator, context: Context, project: Project, loaded: LoadedModules) -> Fingerprint:
    """Make the fingerprint for a task's key. Unless the task is cached, what ties it to its run is refused."""
    ti, dag = context.ti, task.dag
    its_run = (ti.dag_id, ti.run_id, ti.task_id, ti.map_index) if task._policy.cache else Uncacheable(READS_ITS_RUN)
    substitutes: dict[type, object] = dict.fromkeys((*TIED_TO_RUN, type(task)), its_run)
    substitutes |= dict.fromkeys((DAG, type(dag)), (dag.dag_id, dag.default_args, dict(dag.params)))
    substitutes[Checkpoint] = "checkpoint"
    return Fingerprint(project, loaded, str(context.dag_run.runtime.scratch_folder()), substitutes)


def parts_of(task: BaseOperator, context: Context, project: Project) -> dict[str, object]:
    """Return what goes into the key of a task whose fields have been rendered."""
    request = task._resource_request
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
    if request.gpu_memory:
        values["its gpu_memory"] = request.gpu_memory
    if hasattr(task, "skip"):
        # Which tasks a branch or a short circuit rules out is part of its result.
        after = (task, *task.get_flat_relatives())
        values["what comes after it"] = sorted((t.task_id, sorted(t.downstream_task_ids), t.is_teardown) for t in after)
    if not task._policy.cache:
        refuse_ties_to_run(values)
    return values


def refuse_ties_to_run(values: Mapping[str, object]) -> None:
    """Spare digesting the other parts of a key that could serve no other run."""
    if not _TIED.isdisjoint(map(type, values.values())):
        raise Uncacheable(f"{READS_ITS_RUN}, through ti, dag_run or its context")
