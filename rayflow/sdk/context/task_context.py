"""What templates and callables are given. Each entry is worked out when it is first read."""

import operator
import sys
from collections.abc import Callable, Iterator, MutableMapping
from datetime import timedelta
from functools import cache, cached_property
from typing import Any

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import RunState
from rayflow.sdk import read_notes, timezone
from rayflow.sdk.code_analysis import PACKAGE_FOLDER
from rayflow.sdk.context.asset_events import InletEvents, OutletEvents, TriggeringEvents
from rayflow.sdk.context.dag_run import DagRun, Run
from rayflow.sdk.context.state_stores import AssetStateStores, TaskStateStore
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.definitions.expansion import Expansion
from rayflow.sdk.definitions.params import ParamsDict
from rayflow.sdk.ml.checkpoints import Checkpoint
from rayflow.sdk.runtime import require_attempt
from rayflow.sdk.secrets.connections import ConnectionAccessor
from rayflow.sdk.secrets.variables import VariableAccessor

Entries = dict[str, Callable[["Context"], Any]]


class Context(MutableMapping[str, Any]):
    """The entries that an attempt's templates and callables are given, with `ti` and `dag_run` as attributes too."""

    def __init__(self, dag_run: DagRun, ti: TaskInstance) -> None:
        self.dag_run, self.ti = dag_run, ti
        dag_run.trigger_input.task = ti.task
        self.verbatim: dict[int, Any] = {}
        self._rendered: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._entries = _entries(dag_run.dag.airflow_version, dag_run.nominal_date is not None)

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._entries[key](self)
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._values.pop(key, None)
        self._entries = {name: entry for name, entry in self._entries.items() if name != key}

    def __contains__(self, key: object) -> bool:
        return key in self._entries or key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries | self._values)

    def __len__(self) -> int:
        return len(self._entries | self._values)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, Any]:
        """Return every entry, as for `**kwargs`. Those that take a request to the server wait until they are used."""
        keys = (key for key in self if key != "checkpoint" or self.dag_run.dag.airflow_version is None)
        return {key: LazyDate(self, key) if key in FETCHED and key not in self._values else self[key] for key in keys}

    def has_read(self, key: str) -> bool:
        return key in self._values

    def report_rendered(self, fields: dict[str, Any], map_label: str | None = None) -> None:
        """Add to the fields that are shown for the attempt."""
        self._rendered |= fields
        self.dag_run.runtime.report_rendered(self._rendered, map_label)

    @cached_property
    def item_key(self) -> str | None:
        """The key that the saved state of a mapped task's instance is kept under."""
        expansion = _expansion(self)
        return expansion.item_key(self) if expansion else None

    @cached_property
    def previous_success(self) -> Run | None:
        return self.dag_run.get_previous_dagrun(RunState.SUCCESS)


class LazyDate:
    """Stands in for a date, or None, that is fetched when it is first used."""

    def __init__(self, context: Context, key: str) -> None:
        self._fetch: Callable[[], Any] = lambda: context[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetch(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._fetch()], 0)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._fetch())


def _forward(name: str, operation: Callable[..., Any]) -> None:
    setattr(LazyDate, f"__{name}__", lambda self, *others: operation(self._fetch(), *others))


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub"):
    _forward(_name, getattr(operator, _name))
for _builtin in (bool, str, repr, hash, format):
    _forward(_builtin.__name__, _builtin)
_forward("rsub", lambda value, other: other - value)


def _params(context: Context) -> dict[str, Any]:
    run, task = context.dag_run, context.ti.task
    params = vars(task).get("params") or {**run.dag.params.declared, **task._own_params}
    # Not through the watched `conf`, since passing a key on is not yet reading it.
    return run.trigger_input.watched(ParamsDict(params).overridden_by(dict.items(run.conf)))


def _macros(context: Context) -> Any:
    from rayflow.sdk.context import macros  # Slow to import.

    return macros


def _conf(context: Context) -> Any:
    from rayflow.sdk.context.configuration import conf  # Few tasks need it.

    return conf


def _checkpoint(context: Context) -> Checkpoint:
    run, ti = context.dag_run, context.ti
    keep = ti.task._policy.keep_checkpoints
    return Checkpoint(run.runtime, run.info, ti.order, ti.task_id, keep, item_key=lambda: context.item_key)


def _expansion(context: Context) -> Expansion | None:
    task = context.dag_run.dag.task_dict.get(context.ti.task_id)
    if task is None or context.ti.map_index == UNMAPPED:
        return None
    group = task.task_group and task.task_group.mapped_group
    return group.expansion if group else task._expansion


def _expanded_count(context: Context) -> int | None:
    expansion = _expansion(context)
    return expansion.count(context) if expansion and not context.ti.order.callback else None


def _previous(name: str) -> Callable[[Context], Any]:
    def entry(context: Context) -> Any:
        moment = getattr(context.previous_success, name, None)
        return moment and timezone.coerce_datetime(moment)

    return entry


def _neighbour(context: Context, *, following: bool) -> Any:
    """Airflow 2's next and previous execution dates. Those of a manual run are its own."""
    run = context.dag_run
    if run.external_trigger:
        return context["logical_date"]
    if not run.dag.timetable.periodic:
        return None
    if following:
        return context["data_interval_end"]
    return timezone.convert_to_utc(run.dag.timetable.infer_manual_data_interval(run_after=run.logical_date).start)


def _as_days(prefix: str, moment: Callable[[Context], Any]) -> Entries:
    def day(context: Context) -> str | None:
        found = moment(context)
        return found and found.isoformat()[:10]  # type: ignore[no-any-return]

    return {
        f"{prefix}ds": day,
        f"{prefix}ds_nodash": lambda c: c[f"{prefix}ds"] and c[f"{prefix}ds"].replace("-", ""),
    }


FETCHED: Entries = {
    f"prev_{name}_success": _previous(name)
    for name in ("data_interval_start", "data_interval_end", "start_date", "end_date")
} | {"prev_execution_date_success": _previous("logical_date")}

ALWAYS: Entries = {
    "ti": lambda c: c.ti,
    "task_instance": lambda c: c.ti,
    "task": lambda c: c.ti.task,
    "dag": lambda c: c.dag_run.dag,
    "dag_run": lambda c: c.dag_run,
    "run_id": lambda c: c.dag_run.run_id,
    "params": _params,
    "macros": _macros,
    "var": lambda c: {"value": VariableAccessor(as_json=False), "json": VariableAccessor(as_json=True)},
    "conn": lambda c: ConnectionAccessor(),
    "inlets": lambda c: c.ti.task.inlets,
    "outlets": lambda c: c.ti.task.outlets,
    "map_index_template": lambda c: c.ti.task.map_index_template,
    "task_instance_key_str": lambda c: f"{c.ti.dag_id}__{c.ti.task_id}__{c.get('ds_nodash') or c.ti.run_id}",
    "checkpoint": _checkpoint,
    "test_mode": lambda c: False,
    "task_reschedule_count": lambda c: c.dag_run.runtime.count_reschedules() if c.ti.order.try_started_at else 0,
    "expanded_ti_count": _expanded_count,
    "triggering_asset_events": lambda c: TriggeringEvents(c.dag_run),
    "inlet_events": lambda c: InletEvents(c.ti),
    "outlet_events": lambda c: OutletEvents(c.ti),
    "task_state_store": lambda c: TaskStateStore(c.ti, c.dag_run.id, lambda: c.item_key),
    "asset_state_store": lambda c: AssetStateStores(c.ti),
    **FETCHED,
}

DATED: Entries = {
    "logical_date": lambda c: c.dag_run.logical_date,
    "data_interval_start": lambda c: c.dag_run.data_interval_start,
    "data_interval_end": lambda c: c.dag_run.data_interval_end,
    "ts": lambda c: c.dag_run.nominal_date.isoformat(),  # type: ignore[union-attr]
    "ts_nodash": lambda c: c["ts_nodash_with_tz"][:15],
    "ts_nodash_with_tz": lambda c: c["ts"].replace("-", "").replace(":", ""),
    **_as_days("", lambda c: c.dag_run.nominal_date),
}

AIRFLOW_2: Entries = {
    "execution_date": lambda c: c["logical_date"],
    "next_execution_date": lambda c: _neighbour(c, following=True),
    "prev_execution_date": lambda c: _neighbour(c, following=False),
    **_as_days("next_", lambda c: c["next_execution_date"]),
    **_as_days("prev_", lambda c: c["prev_execution_date"]),
    **_as_days("yesterday_", lambda c: c.dag_run.nominal_date - timedelta(days=1)),  # type: ignore[operator]
    **_as_days("tomorrow_", lambda c: c.dag_run.nominal_date + timedelta(days=1)),  # type: ignore[operator]
    "conf": _conf,
    "triggering_dataset_events": lambda c: TriggeringEvents(c.dag_run, by_uri=True),
}

# A task's function need not be given these: it gets them from the context.
CONTEXT_NAMES = frozenset({*ALWAYS, *DATED, *AIRFLOW_2, "templates_dict"})


@cache
def _entries(airflow_version: int | None, is_dated: bool) -> Entries:
    return ALWAYS | (DATED if is_dated else {}) | (AIRFLOW_2 if airflow_version == 2 else {})


def get_current_context() -> Context:
    context: Context = require_attempt().context
    if read_notes.listeners and not sys._getframe(1).f_code.co_filename.startswith(PACKAGE_FOLDER):
        # Through the context, a cached task can read anything about its run.
        read_notes.note(read_notes.Kind.RUN, "")
    return context


def context_merge(context: MutableMapping[str, Any], *args: Any, **kwargs: Any) -> None:
    context.update(*args, **kwargs)


def context_to_airflow_vars(context: Any, in_env_var_format: bool = False) -> dict[str, str]:
    """Return the `AIRFLOW_CTX_*` variables that tell a subprocess which task it belongs to."""
    ti = context["ti"]
    variables = {
        "AIRFLOW_CTX_DAG_ID": ti.dag_id,
        "AIRFLOW_CTX_TASK_ID": ti.task_id,
        "AIRFLOW_CTX_DAG_RUN_ID": ti.run_id,
        "AIRFLOW_CTX_TRY_NUMBER": str(ti.try_number),
        "AIRFLOW_CTX_DAG_OWNER": ti.task.owner,
    }
    if moment := ti.dag_run.nominal_date:
        variables["AIRFLOW_CTX_LOGICAL_DATE"] = moment.isoformat()
        if ti.dag_run.dag.airflow_version == 2:
            variables["AIRFLOW_CTX_EXECUTION_DATE"] = variables["AIRFLOW_CTX_LOGICAL_DATE"]
    if email := ti.task.email:
        variables["AIRFLOW_CTX_DAG_EMAIL"] = email if isinstance(email, str) else ",".join(email)
    if in_env_var_format:
        return variables
    return {name.lower().replace("_", ".", 2): value for name, value in variables.items()}
