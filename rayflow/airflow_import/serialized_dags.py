"""From a DAG as Airflow serialized it to a `DagSpec`, as far as it takes to show its runs and to compare it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta, timezone
from graphlib import TopologicalSorter
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec

from rayflow.model.assets import AssetCondition, AssetGroup, AssetRef, AssetSpec
from rayflow.model.bundles import AirflowVersion
from rayflow.model.dag_spec import (
    DEFAULT_POOL,
    DagHeader,
    DagSpec,
    FixedLength,
    GroupSpec,
    ParamSpec,
    Schedule,
    TaskSpec,
    TimetableSpec,
)
from rayflow.model.errors import InvalidError
from rayflow.model.states import TriggerRule
from rayflow.settings import settings
from rayflow.store.airflow.definitions import AirflowDag
from rayflow.timetables import parse_zone, to_spec, zone_name
from rayflow.timetables.moments import decode_delta
from rayflow.timetables.schedules import from_schedule, from_spec
from rayflow.timetables.simple import NullTimetable

Json = dict[str, Any]
# Whatever reading JSON of an unexpected shape may raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, InvalidError)
# Nothing runs on an imported version, so it is enough to know that a task is mapped.
MAPPED = FixedLength(0)
NEVER = to_spec(NullTimetable())


class Translated(NamedTuple):
    spec: DagSpec
    # Airflow 2 leaves out what is as its settings say, and this is None then.
    catchup: bool | None = None


def without_tasks(dag: AirflowDag, release: AirflowVersion) -> DagSpec:
    """Return the stand-in for a DAG of which Airflow has kept no definition."""
    header = DagHeader(dag.dag_id, _file(dag.file), Schedule(NEVER), airflow_version=release, is_imported=True)
    return DagSpec(header, ())


def translate(text: str | bytes, dag: AirflowDag, release: AirflowVersion) -> Translated:
    """Raise one of `MALFORMED` if the text is not a serialized DAG."""
    whole = _unwrapped(json.loads(text))
    own = whole["dag"]
    groups, places = list[GroupSpec](), dict[str, tuple[str | None, str | None]]()
    _read_group(own.get("task_group") or own.get("_task_group") or {}, None, None, groups, places)
    # Before 3.1, Airflow did not store the defaults that it had from its settings. Those have come here too.
    from_settings = {"retries": settings().core.default_task_retries} if whole.get("__version", 1) < 3 else {}
    defaults = from_settings | whole.get("client_defaults", {}).get("tasks", {})
    tasks = {task["task_id"]: defaults | task | task.get("partial_kwargs", {}) for task in own["tasks"]}
    upstream: dict[str, list[str]] = defaultdict(list)
    for task_id, task in sorted(tasks.items()):
        for later in task.get("downstream_task_ids") or task.get("_downstream_task_ids") or ():
            upstream[later].append(task_id)
    order = TopologicalSorter({task_id: upstream[task_id] for task_id in tasks}).static_order()
    specs = tuple(_task(tasks[name], upstream[name], *places.get(name, (None, None))) for name in order)
    path, folder = PurePosixPath(own.get("fileloc") or dag.file), own.get("_processor_dags_folder")
    header = DagHeader(
        dag.dag_id,
        _file(str(path.relative_to(folder)) if release == 2 and folder and path.is_relative_to(folder) else dag.file),
        _schedule(own, list(tasks.values())),
        airflow_version=release,
        params=dict(_params(own.get("params") or {})),
        max_active_runs=own.get("max_active_runs") or 16,
        display_name=own.get("dag_display_name") or own.get("_dag_display_property_value"),
        description=own.get("description") or own.get("_description"),
        tags=tuple(sorted(filter(None, set(own.get("tags") or ())))),
        owners=tuple(sorted({task.owner for task in specs})),
        is_imported=True,
    )
    # By way of JSON, so that a field of the wrong type fails here and not in whoever reads it.
    spec = msgspec.json.decode(msgspec.json.encode(DagSpec(header, specs, tuple(groups))), type=DagSpec)
    return Translated(spec, own.get("catchup"))


def _file(path: str) -> str:
    return "/".join(["dags", *(part for part in path.split("/") if part not in ("", ".", ".."))])


def _unwrapped(item: Any) -> Any:
    """Take off the wrapper that says which type a value has. A timetable's stays, since that says which it is."""
    if isinstance(item, list):
        return list(map(_unwrapped, item))
    if not isinstance(item, dict):
        return item
    if item.keys() == {"__type", "__var"} and "." not in item["__type"]:
        inner = _unwrapped(item["__var"])
        is_asset = item["__type"].startswith(("dataset", "asset"))
        if is_asset:
            return {"__type": item["__type"]} | (inner if isinstance(inner, dict) else {"objects": inner})
        return inner
    return {key: _unwrapped(value) for key, value in item.items()}


def _read_group(
    group: Json,
    parent_id: str | None,
    mapped_id: str | None,
    groups: list[GroupSpec],
    places: dict[str, tuple[str | None, str | None]],
) -> None:
    """Add a group and those within it to `groups`, and each task's group and mapped group to `places`."""
    for name, (kind, child) in group.get("children", {}).items():
        if kind == "operator":
            places[child] = parent_id, mapped_id
        else:
            groups.append(
                GroupSpec(name, parent_id, child.get("group_display_name") or None, child.get("tooltip") or "")
            )
            _read_group(child, name, name if child.get("is_mapped") else mapped_id, groups, places)


def _task(task: Json, upstream: list[str], group_id: str | None, mapped_group: str | None) -> TaskSpec:
    rule = task.get("trigger_rule", TriggerRule.ALL_SUCCESS)
    renamed = {"dummy": TriggerRule.ALWAYS, "none_failed_or_skipped": TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS}
    name = task.get("task_display_name") or task.get("_task_display_name") or task.get("_task_display_property_value")
    return TaskSpec(
        task["task_id"],
        task.get("_operator_name") or task.get("task_type") or task["_task_type"],
        upstream=tuple(upstream),
        trigger_rule=renamed.get(rule) or TriggerRule(rule),
        expansion=MAPPED if mapped_group or task.get("_is_mapped") else None,
        mapped_group=mapped_group,
        is_setup=bool(task.get("is_setup")),
        is_teardown=bool(task.get("is_teardown")),
        depends_on_past=bool(task.get("depends_on_past") or task.get("wait_for_downstream")),
        wait_for_downstream=bool(task.get("wait_for_downstream")),
        retries=int(task.get("retries") or 0),
        queue=task.get("queue") or "default",
        pool=task.get("pool") or DEFAULT_POOL,
        pool_slots=int(task.get("pool_slots") or 1),
        priority_weight=int(task.get("priority_weight", 1)),
        group_id=group_id,
        owner=task.get("owner") or "airflow",
        display_name=None if name == task["task_id"] else name,
        template_fields=tuple(task.get("template_fields") or ()),
    )


def _params(stored: Any) -> Iterator[tuple[str, ParamSpec]]:
    for name, param in dict(stored).items():
        if isinstance(param, dict) and "__class" in param:
            yield name, ParamSpec(param.get("schema") or {}, True, param.get("default"), param.get("description"))


def _zone(stored: str | int) -> str:
    return zone_name(timezone(timedelta(seconds=stored)) if isinstance(stored, int) else stored)


def _schedule(own: Json, tasks: list[Json]) -> Schedule:
    zone = _zone(own.get("timezone") or "UTC")
    if stored := own.get("timetable"):
        timetable = _timetable(stored)
        condition = stored["__var"].get("asset_condition") or stored["__var"].get("dataset_condition")
    else:
        interval = own.get("schedule_interval", timedelta(days=1).total_seconds())
        interval = interval if interval is None or isinstance(interval, str) else decode_delta(interval)
        timetable = to_spec(
            from_schedule(interval, parse_zone(zone), cron_data_intervals=True, delta_data_intervals=True)
        )
        condition = None
    if triggers := own.get("dataset_triggers"):
        condition = {"__type": "dataset_all", "objects": triggers} if isinstance(triggers, list) else triggers
    summary = timetable.kind if timetable.is_custom else from_spec(timetable).summary
    # As here, a DAG without dates of its own spans those of its tasks.
    starts, ends = ([task.get(name) for task in tasks] for name in ("start_date", "end_date"))
    start = own.get("start_date") or min(filter(None, starts), default=None)
    end = own.get("end_date") or (max(filter(None, ends), default=None) if all(ends) else None)
    return Schedule(
        timetable,
        summary=("Asset" if condition else None) if timetable == NEVER else summary,
        timezone=zone,
        start_date=start and datetime.fromtimestamp(start, UTC),
        end_date=end and datetime.fromtimestamp(end, UTC),
        catchup=bool(own.get("catchup", True)),
        assets=_condition(condition) if condition else None,
    )


def _timetable(stored: Json) -> TimetableSpec:
    module, _, kind = stored["__type"].rpartition(".")
    arguments = stored["__var"]
    if module.startswith("airflow."):
        if kind in ("DatasetOrTimeSchedule", "AssetOrTimeSchedule"):
            return _timetable(arguments["timetable"])
        if kind in ("DatasetTriggeredTimetable", "AssetTriggeredTimetable"):
            return NEVER
        try:
            return to_spec(from_spec(TimetableSpec(kind, _with_defaults(arguments))))
        except MALFORMED:
            pass  # Rayflow has no such timetable of its own.
    return TimetableSpec(kind, is_custom=True)


def _with_defaults(arguments: Mapping[str, Any]) -> Json:
    """Add the arguments that earlier releases did not store."""
    defaults = {"interval": 0, "run_immediately": False, "description": None, "restrict_to_events": False}
    return defaults | {**arguments, "timezone": _zone(arguments.get("timezone") or "UTC")}


def _condition(stored: Json) -> AssetCondition:
    kind = stored.get("__type", "asset").rpartition("_")[2]
    if kind in ("all", "any"):
        return AssetGroup(kind, tuple(map(_condition, stored["objects"])))
    if kind == "alias":
        return AssetRef("alias", stored["name"])
    if kind == "ref":
        return AssetRef("name", stored["name"]) if "name" in stored else AssetRef("uri", stored["uri"])
    return AssetSpec(stored.get("name") or stored["uri"], stored["uri"])
