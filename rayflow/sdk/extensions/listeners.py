"""Listeners: the hooks that plugins have for task instances, runs and assets. They are called where callbacks are."""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import pluggy

from rayflow.model.assets import AssetSpec, AssetUpdate
from rayflow.model.protocol.callbacks import ListenerCall, TaskCallback
from rayflow.model.protocol.work import Order, Outcome
from rayflow.model.states import RunState, TaskState
from rayflow.sdk.context.plugins import load_plugins
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.definitions.assets import Asset
from rayflow.sdk.exceptions import TaskTerminated, UnsupportedFeature
from rayflow.sdk.extensions.hook_lineage import forget_lineage
from rayflow.sdk.logs import attempt_log as log
from rayflow.sdk.notifications.callbacks import run_callbacks
from rayflow.sdk.unsupported import NO_DATABASE

PROJECT = "airflow"
hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


class ListenerHooks:
    """The hooks that Rayflow calls, with the arguments of both Airflow 2 and 3. A listener takes those it names."""

    @hookspec
    def on_starting(self, component: Any) -> None: ...

    @hookspec
    def before_stopping(self, component: Any) -> None: ...

    @hookspec
    def on_task_instance_running(self, previous_state: Any, task_instance: Any, session: Any) -> None: ...

    @hookspec
    def on_task_instance_success(self, previous_state: Any, task_instance: Any, session: Any) -> None: ...

    @hookspec
    def on_task_instance_skipped(self, previous_state: Any, task_instance: Any, session: Any) -> None: ...

    @hookspec
    def on_task_instance_failed(self, previous_state: Any, task_instance: Any, error: Any, session: Any) -> None: ...

    @hookspec
    def on_dag_run_running(self, dag_run: Any, msg: str) -> None: ...

    @hookspec
    def on_dag_run_success(self, dag_run: Any, msg: str) -> None: ...

    @hookspec
    def on_dag_run_failed(self, dag_run: Any, msg: str) -> None: ...

    @hookspec
    def on_asset_changed(self, asset: Any) -> None: ...

    @hookspec
    def on_dataset_changed(self, dataset: Any) -> None: ...

    @hookspec
    def on_asset_event_emitted(self, asset_event: Any) -> None: ...


HOOKS = tuple(name for name in vars(ListenerHooks) if not name.startswith("_"))


def manager_of(listener: Any) -> pluggy.PluginManager:
    """Each listener has its own, so that one which raises keeps no other from being called."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(ListenerHooks)
    manager.register(listener)
    return manager


def hooks_of(manager: pluggy.PluginManager) -> list[str]:
    """Return the hooks that its listener has, whether Rayflow calls them or not."""
    return [name for name, caller in vars(manager.hook).items() if caller.get_hookimpls()]


class TaskRunnerMarker:
    """The `component` that starts and stops."""


class _NoSession:
    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedFeature(f"session.{name}: {NO_DATABASE}")


class InstanceView:
    """The attempt's `ti` under another class.

    To OpenLineage's listener, an `airflow.models.TaskInstance` is a row that a person has changed, and has no lineage.
    """

    def __init__(self, ti: TaskInstance) -> None:
        vars(self)["_ti"] = ti

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_ti"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ti, name, value)

    def __repr__(self) -> str:
        return repr(self._ti)


class Listeners:
    """Calls the listeners for one attempt. One that fails is logged, and changes nothing else."""

    def __init__(self, context: Context, order: Order) -> None:
        self._context, self._order = context, order
        self._managers: list[pluggy.PluginManager] = []
        self._has_started = False
        # Caught within a listener, and meant for the task.
        self._stop_signal: TaskTerminated | None = None
        # The last thing that went wrong.
        self.failure: str | None = None

    def start(self) -> None:
        if self._has_started or not self._speaks_for_the_task():
            return
        self._has_started = True
        forget_lineage()
        for source in self._context.dag_run.info.extensions.plugins:
            self._guarded(f"The plugin {source}", partial(self._add, source))
        self._call("on_starting", component=TaskRunnerMarker())

    def _add(self, source: str) -> None:
        listeners = [listener for plugin in load_plugins(source) for listener in plugin.listeners]
        if not listeners:
            log.warning("The plugin %s has no listeners here, as it had where the DAG file was read", source)
        for listener in listeners:
            if not any(manager.is_registered(listener) for manager in self._managers):
                self._guarded(f"A listener of {source}", partial(self._register, listener))

    def _register(self, listener: Any) -> None:
        self._managers.append(manager_of(listener))

    def stop(self) -> None:
        if self._has_started:
            self._call("before_stopping", component=TaskRunnerMarker())

    def on_running(self) -> None:
        if self._speaks_for_the_task():
            self.start()
            self._call_for_task("on_task_instance_running", TaskState.QUEUED)
        if self._stop_signal:
            raise self._stop_signal

    def on_outcome(self, outcome: Outcome) -> None:
        """Tell of how an attempt has ended. Of a gang, and of one that died, the scheduler has that told later."""
        ti, request = self._context.ti, self._order.callback
        if isinstance(request, ListenerCall):
            self._on_request(request)
        elif isinstance(request, TaskCallback):
            self._on_end(request.state, self._context.get("exception"))
        elif request is None and self._speaks_for_the_task():
            if outcome.state is TaskState.SKIPPED:
                self._on_end(TaskState.SKIPPED, None)
            elif outcome.state is TaskState.FAILED and "exception" in self._context:
                self._on_end(ti.state or TaskState.FAILED, self._context["exception"])
            elif outcome.state is TaskState.SUCCESS:
                if not self._order.rank:
                    # A listener can pull what the task returned.
                    ti.pushed.update({value.key: value for value in outcome.values})
                    self._on_end(TaskState.SUCCESS, None)
                self._on_asset_updates(outcome.asset_updates)

    def _speaks_for_the_task(self) -> bool:
        return not (self._order.rank and self._order.rank.rank)

    def _on_request(self, request: ListenerCall) -> None:
        if request.task_id:
            self._on_end(TaskState(request.state), request.message, previous_state=None)
            return
        run = self._context.dag_run
        run.state = RunState(request.state)
        run.end_date = None if run.state is RunState.RUNNING else datetime.now(UTC)
        self.start()
        self._call(request.hook, dag_run=run, msg=request.message)

    def _on_end(self, state: TaskState, error: object, previous_state: TaskState | None = TaskState.RUNNING) -> None:
        ti = self._context.ti
        ti.state, ti.end_date = state, ti.end_date or datetime.now(UTC)
        self.start()
        if state in (TaskState.SUCCESS, TaskState.SKIPPED):
            self._call_for_task(f"on_task_instance_{state}", previous_state)
        else:
            self._call_for_task("on_task_instance_failed", previous_state, error=error)

    def _on_asset_updates(self, updates: Iterable[AssetUpdate]) -> None:
        ti = self._context.ti
        for update in updates:
            if isinstance(spec := update.asset, AssetSpec):
                asset = Asset(spec.name, spec.uri, group=spec.group, extra=spec.extra)
            else:
                asset = Asset(spec.value)
            event = SimpleNamespace(
                asset=asset,
                extra=json.loads(update.extra),
                source_dag_id=ti.dag_id,
                source_task_id=ti.task_id,
                source_run_id=ti.run_id,
                source_map_index=ti.map_index,
                source_aliases=list(update.aliases),
                partition_key=None,
            )
            self._call("on_asset_changed", asset=asset)
            self._call("on_dataset_changed", dataset=asset)
            self._call("on_asset_event_emitted", asset_event=event)

    def _call_for_task(self, hook: str, previous_state: TaskState | None, **others: Any) -> None:
        view = InstanceView(self._context.ti)
        self._call(hook, previous_state=previous_state, task_instance=view, session=_NoSession(), **others)

    def _call(self, hook: str, **arguments: Any) -> None:
        # The last to be registered goes first, as in Airflow.
        for manager in reversed(self._managers):
            if (caller := getattr(manager.hook, hook)).get_hookimpls():
                self._guarded(f"The listener's {hook}", partial(caller, **arguments))

    def _guarded(self, what: str, call: Callable[[], object]) -> None:
        def noting_a_stop(_: Context) -> None:
            try:
                call()
            except TaskTerminated as signal:
                self._stop_signal = signal

        # What a listener reads of the run's conf has not gone into the task's commands or values.
        trigger_input = self._context.dag_run.trigger_input
        keys_read = set(trigger_input.keys_read)
        self.failure = run_callbacks(noting_a_stop, self._context, what) or self.failure
        if trigger_input.is_watching:
            trigger_input.keys_read.intersection_update(keys_read)
