"""Cluster policies: the functions of `airflow_local_settings.py`, and the hooks of `airflow.policy` entry points."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import pluggy
from msgspec.structs import asdict, replace

from rayflow.model.dag_spec import LOCAL_SETTINGS
from rayflow.sdk.context.plugins import load_target
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.resources import REQUEST_OPTIONS, read_request
from rayflow.sdk.extensions.instance_mutation import NO_RUN, mutate_ahead
from rayflow.sdk.runtime import running
from rayflow.sdk.unsupported import ARGUMENTS, WITHOUT_EFFECT, refuse_unsupported

PROJECT = "airflow.policy"
hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)

# The attributes of a task that say what it needs of the cluster, or that Rayflow refuses.
WATCHED = frozenset({"executor_config", "resources", *REQUEST_OPTIONS, *ARGUMENTS, *WITHOUT_EFFECT})


class PolicyHooks:
    """The hooks that Rayflow calls."""

    @hookspec
    def dag_policy(self, dag: Any) -> None: ...

    @hookspec
    def task_policy(self, task: Any) -> None: ...

    @hookspec
    def task_instance_mutation_hook(self, task_instance: Any, dag_run: Any) -> None: ...

    @hookspec
    def pod_mutation_hook(self, pod: Any) -> None: ...

    @hookspec
    def get_airflow_context_vars(self, context: Any) -> Any: ...


HOOKS = tuple(name for name in vars(PolicyHooks) if not name.startswith("_"))


def local_function(name: str) -> Callable[..., Any] | None:
    """Return a function of `airflow_local_settings`, which whoever loads DAG files has imported."""
    module = sys.modules.get(LOCAL_SETTINGS)
    return getattr(module, name, None) if name in getattr(module, "__all__", (name,)) else None


class Policies:
    def __init__(self, sources: Iterable[str]) -> None:
        """Each source is `airflow_local_settings` or what an entry point names."""
        self.manager = pluggy.PluginManager(PROJECT)
        self.manager.add_hookspecs(PolicyHooks)
        for source in sources:
            if source != LOCAL_SETTINGS:
                self.manager.register(load_target(source), source)

    def has(self, hook: str) -> bool:
        return bool(local_function(hook) or getattr(self.manager.hook, hook).get_hookimpls())

    def call(self, hook: str, **arguments: Any) -> list[Any]:
        """Call the local function and then the packages' hooks, and return their results."""
        results = []
        if function := local_function(hook):
            # It may have other names for its arguments, and may leave out all but the first.
            first, *others = arguments
            code = getattr(function, "__code__", None)
            taken = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
            results.append(function(arguments[first], **{name: arguments[name] for name in others if name in taken}))
        return [result for result in (*results, *getattr(self.manager.hook, hook)(**arguments)) if result is not None]

    def apply_to_dag(self, dag: DAG) -> None:
        """Let the policies change a DAG and its tasks, or raise what they raise."""
        with _following_requests(dag.tasks):
            self.call("dag_policy", dag=dag)
        for task in dag.tasks:
            self.apply_to_task(task)

    def apply_to_task(self, task: Task) -> None:
        with _following_requests([task]):
            self.call("task_policy", task=task)
            if self.has("task_instance_mutation_hook"):
                mutate_ahead(
                    task, lambda ti: self.call("task_instance_mutation_hook", task_instance=ti, dag_run=NO_RUN)
                )

    def context_variables(self, context: Any) -> dict[str, str]:
        """Return the further variables that an attempt's processes get."""
        found: dict[Any, Any] = next(iter(self.call("get_airflow_context_vars", context=context)), {})
        if not all(isinstance(part, str) for pair in found.items() for part in pair):
            raise TypeError("get_airflow_context_vars must return a dict whose keys and values are strings")
        return {f"AIRFLOW_CTX_{name.upper().removeprefix('AIRFLOW_CTX_')}": value for name, value in found.items()}


@contextmanager
def _following_requests(tasks: list[Task]) -> Iterator[None]:
    """A task's request is worked out as it is made, so what a policy changes of that has to be read again."""
    before = [deepcopy(_watched_of(task)) for task in tasks]
    yield
    for task, old in zip(tasks, before, strict=True):
        if (new := _watched_of(task)) != old:
            refuse_unsupported(f"A policy, for the task {task.task_id!r},", _changes(old, new))
            was, now = read_request(old, {}), read_request(new, {})
            task._resource_request = replace(
                task._resource_request, **_changes(asdict(was.request), asdict(now.request))
            )
            task._policy = replace(task._policy, **_changes(asdict(was.policy), asdict(now.policy)))


def _watched_of(task: Task) -> dict[str, Any]:
    # An operator may have an argument of its own under such a name, as KubernetesPodOperator had `resources`.
    operator_class: Any = getattr(task, "operator_class", type(task))
    own = operator_class._own_arguments - {"executor_config"}
    return {name: value for name, value in vars(task).items() if name in WATCHED and name not in own}


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if name not in old or old[name] != value}


def _in_force() -> Policies:
    return Policies(running[-1].dag._extensions.policies if running else ())


# As `airflow.settings` has them, for providers and for teams' tests of their policies.
def pod_mutation_hook(pod: Any) -> None:
    _in_force().call("pod_mutation_hook", pod=pod)


def dag_policy(dag: Any) -> None:
    _in_force().call("dag_policy", dag=dag)


def task_policy(task: Any) -> None:
    _in_force().call("task_policy", task=task)


def task_instance_mutation_hook(task_instance: Any, dag_run: Any = None) -> None:
    _in_force().call("task_instance_mutation_hook", task_instance=task_instance, dag_run=dag_run)
