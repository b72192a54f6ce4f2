"""Turning a DAG into the plain data that the scheduler works from."""

import json
import re
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from rayflow.model.dag_spec import UNMAPPED, DagHeader, DagSpec, EdgeLabel, GroupSpec, ParamSpec, Schedule, TaskSpec
from rayflow.model.resources import ExecutionPolicy, ResourceRequest
from rayflow.model.states import RunType, TriggerRule
from rayflow.sdk.bases.operator import MappedOperator
from rayflow.sdk.code_analysis import lending_for
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.assets import specs_of
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.options import CONVERTERS, WeightRule, converted, whole_number
from rayflow.sdk.definitions.params import Param
from rayflow.sdk.definitions.setup_teardown import setups_by_task
from rayflow.sdk.notifications.callbacks import on_failure
from rayflow.sdk.notifications.deadlines import DeadlineAlert
from rayflow.sdk.parameters import parameters_of, wants_checkpoint
from rayflow.sdk.timezone import as_moment
from rayflow.sdk.unsupported import warn_of_no_effect
from rayflow.sdk.values.item_identity import ADDRESS
from rayflow.timetables import to_spec, zone_name
from rayflow.timetables.moments import plain_utc

FAIL_FAST_RULES = (TriggerRule.ALL_SUCCESS, TriggerRule.ALL_DONE_SETUP_SUCCESS)


def serialize_dag(dag: DAG, file: str) -> DagSpec:
    at: DAG | Task = dag
    try:
        for at in dag.tasks:
            _validate(at)
        at = dag
        header = _header(dag, file)
    except Exception as error:
        raise definition_context.with_location(error, at._defined_at) from None
    ordered = dag.topological_sort()
    setups = setups_by_task(ordered)
    return DagSpec(
        header,
        tuple(_task(task, header.schedule, setups.get(task.task_id, ())) for task in ordered),
        tuple(
            GroupSpec(
                group_id,
                group.parent_group.group_id if group.parent_group else None,
                _text(group.group_display_name),
                _text(group.tooltip) or "",
            )
            for group_id, group in dag.task_group_dict.items()
        ),
        tuple(EdgeLabel(*edge, str(label)) for edge, label in sorted(dag.edge_labels.items())),
    )


def serialize_child(task: Task) -> TaskSpec:
    _validate(task)
    return _task(task, None, ())


def _validate(task: Task) -> None:
    """Check what the file may have changed since it made the task."""
    owner, state = f"Task {task.task_id!r}", vars(task)
    # Each keeps its place among the attributes, so that the task is pickled the same way each time.
    for name in state.keys() & CONVERTERS.keys():
        state[name] = converted(owner, name, CONVERTERS[name], state[name])
        if state[name] is None:
            del state[name]
    if meant_for := sorted(
        map(str, task.executor_config.keys() - {"RayExecutor", "KubernetesExecutor", "pod_override"})
    ):
        warn_of_no_effect(f"executor_config[{meant_for[0]!r}]", "it is for an executor that Rayflow does not have")
    if "pod_override" in task.executor_config or "KubernetesExecutor" in task.executor_config:
        if getattr(getattr(task.executor_config.get("pod_override"), "spec", None), "node_selector", None):
            warn_of_no_effect("A pod's node_selector", "its labels are Kubernetes's. Give Ray's as label_selector")
        warn_of_no_effect("The rest of a pod's settings", "Rayflow takes only its image and its requests")
    if not isinstance(task.weight_rule, WeightRule):
        first_try = SimpleNamespace(
            task=task, dag_id=task.dag_id, task_id=task.task_id, try_number=1, map_index=UNMAPPED
        )
        weight = converted(owner, "weight_rule", whole_number(None), task.weight_rule.get_weight(first_try))
        task.weight_rule, task.priority_weight = WeightRule.ABSOLUTE, weight or 0
    task._follow_inputs()
    if task.dag.fail_fast and task.trigger_rule not in FAIL_FAST_RULES:
        raise ValueError(f"{owner} has the trigger rule {task.trigger_rule}, which a DAG with fail_fast cannot have")
    if task.on_failure_fail_dagrun and not task.is_teardown:
        raise ValueError(f"{owner} is not a teardown, so it cannot have on_failure_fail_dagrun")


def _header(dag: DAG, file: str) -> DagHeader:
    if not all(isinstance(alert, DeadlineAlert) for alert in dag.deadline):
        raise TypeError(f"DAG {dag.dag_id!r}: deadline must be a DeadlineAlert or a list of them")
    needed = {RunType.SCHEDULED: dag.timetable.can_be_scheduled, RunType.ASSET_TRIGGERED: dag.asset_condition}
    for kind, is_needed in needed.items():
        if is_needed and dag.allowed_run_types and kind not in dag.allowed_run_types:
            raise ValueError(
                f"DAG {dag.dag_id!r}: allowed_run_types must have {kind}, since its schedule makes such runs"
            )
    return DagHeader(
        dag.dag_id,
        file,
        _schedule(dag),
        airflow_version=dag.airflow_version,
        params={name: _param(dag, name, param) for name, param in dag.params.declared.items()},
        max_active_runs=min(dag.max_active_runs, dag.timetable.active_runs_limit or dag.max_active_runs),
        max_active_tasks=dag.max_active_tasks,
        dagrun_timeout=_seconds(dag.dagrun_timeout),
        deadlines=tuple(alert.to_spec() for alert in dag.deadline),
        max_consecutive_failed_dag_runs=dag.max_consecutive_failed_dag_runs,
        allowed_run_types=dag.allowed_run_types,
        rerun_with_latest_version=dag.rerun_with_latest_version is None or bool(dag.rerun_with_latest_version),
        extensions=dag._extensions,
        fail_fast=bool(dag.fail_fast),
        notifies_on_success=bool(dag.on_success_callback),
        notifies_on_failure=bool(dag.on_failure_callback),
        is_paused_upon_creation=None if dag.is_paused_upon_creation is None else bool(dag.is_paused_upon_creation),
        display_name=None if dag.dag_display_name == dag.dag_id else _text(dag.dag_display_name),
        description=_text(dag.description),
        doc_md=_documentation(dag),
        tags=tuple(sorted(filter(None, set(map(_text, dag.tags))))),
        owners=tuple(sorted({task.owner for task in dag.tasks})),
        undecided=dag._why_undecided(),
    )


def _schedule(dag: DAG) -> Schedule:
    timetable = dag.timetable
    spec = to_spec(timetable)
    # A DAG without dates of its own spans those of its tasks.
    starts, ends = ([_utc(dag, getattr(task, name)) for task in dag.tasks] for name in ("start_date", "end_date"))
    start = _utc(dag, dag.start_date) or min(filter(None, starts), default=_utc(dag, dag._given_start))
    end = _utc(dag, dag.end_date) or (max(filter(None, ends), default=None) if all(ends) else None)
    if dag._asked_for_catchup and start is None and timetable.can_be_scheduled:
        raise ValueError(f"DAG {dag.dag_id!r} has catchup=True, so it needs a start_date to catch up from")
    summary, description = timetable.summary if timetable.can_be_scheduled else None, timetable.description
    if assets := dag.asset_condition:
        if summary:
            summary, description = f"Asset or {summary}", f"When its assets are updated, and also: {description}"
        else:
            summary, description = "Asset", "When its assets are updated"
    return Schedule(
        spec,
        summary=summary,
        description=description,
        timezone=zone_name(dag.timezone),
        start_date=start,
        end_date=end,
        catchup=bool(dag.catchup and start),
        assets=assets.to_spec() if assets else None,
    )


def _param(dag: DAG, name: str, param: Param) -> ParamSpec:
    is_scheduled = dag.timetable.can_be_scheduled or dag.asset_condition
    if is_scheduled and not param.has_value:
        raise ValueError(f"DAG {dag.dag_id!r} has a schedule, so its param {name!r} needs a default")
    # Airflow files with no schedule make a param required by giving it a default that fails its schema.
    if param.has_value and param.value is not None and (is_scheduled or not dag.airflow_version):
        param.resolve(name=name)
    default = _as_json(param.value) if param.has_value else None
    return ParamSpec(_as_json(param.schema), param.has_value, default, _text(param.description))


def _task(task: Task, schedule: Schedule | None, setups: tuple[str, ...]) -> TaskSpec:
    group = task.task_group
    mapped_group = group and group.mapped_group
    expansion = mapped_group.expansion if mapped_group else task._expansion
    inputs = {(output.operator.task_id, output.key): output for output in task._outputs_read()}
    start, end = _utc(task.dag, task.start_date), _utc(task.dag, task.end_date)
    hooks = (task.on_execute_callback, task.on_success_callback, task._pre_execute_hook, task._post_execute_hook)
    listened_to = task.dag._extensions.hooks
    return TaskSpec(
        task.task_id,
        task.operator_name,
        upstream=tuple(sorted(task.upstream_task_ids)),
        trigger_rule=task.trigger_rule,
        inputs=tuple(inputs[key].ref for key in sorted(inputs)),
        expansion=expansion.length() if expansion else None,
        mapped_group=mapped_group.group_id if mapped_group else None,
        is_setup=task.is_setup,
        is_teardown=task.is_teardown,
        on_failure_fail_dagrun=bool(task.on_failure_fail_dagrun),
        setups=setups,
        is_empty=task._does_nothing() and not (any(hooks) or task.outlets),
        # As in Airflow, waiting for the last run's downstream tasks is a way of depending on the past.
        depends_on_past=bool(task.depends_on_past or task.wait_for_downstream),
        wait_for_downstream=bool(task.wait_for_downstream),
        ignore_first_depends_on_past=bool(task.ignore_first_depends_on_past),
        wait_for_past_depends_before_skipping=bool(task.wait_for_past_depends_before_skipping),
        pokes=task._pokes(),
        inlets=specs_of(task.inlets) if task.inlets else (),
        outlets=specs_of(task.outlets) if task.outlets else (),
        marker=task._marker(),
        assigned_users=task._assigned_users(),
        retries=task.retries,
        retry_delay=task.retry_delay.total_seconds(),
        retry_backoff=task.retry_exponential_backoff,
        max_retry_delay=_seconds(task.max_retry_delay),
        execution_timeout=_seconds(task.execution_timeout),
        notifies_on_failure=bool(on_failure(task, will_retry=False)) or "on_task_instance_failed" in listened_to,
        notifies_on_retry=bool(on_failure(task, will_retry=True)) or "on_task_instance_failed" in listened_to,
        notifies_on_success=bool(task.on_success_callback) or "on_task_instance_success" in listened_to,
        request=_request(task),
        policy=_policy(task),
        executor=task.executor,
        queue=task.queue,
        retry_queues=task._retry_queues,
        pool=task.pool,
        pool_slots=task.pool_slots,
        priority_weight=task.priority_weight,
        weight_rule=WeightRule(str(task.weight_rule)).value,
        max_active_tis_per_dag=task.max_active_tis_per_dag,
        max_active_tis_per_dagrun=task.max_active_tis_per_dagrun,
        start_date=None if schedule is None or start == schedule.start_date else start,
        end_date=None if schedule is None or end == schedule.end_date else end,
        group_id=group.group_id if group else None,
        owner=task.owner,
        display_name=task.task_display_name,
        doc_md=_text(task.doc_md or task.doc),
        template_fields=tuple(_in_order(task.template_fields)),
        links=tuple((str(link.name), link.xcom_key) for link in task.operator_extra_links or ()),
    )


def _request(task: Task) -> ResourceRequest:
    request = task._resource_request
    if task._lends_as_told or not (request.num_cpus or request.uses_gpus):
        return request
    lend = lending_for(*task._own_code())
    # A fraction keeps its whole device from the rest of Ray, which would leave none of it for the task's own work.
    return msgspec.structs.replace(request, lend="all" if lend == "cpus" and request.shares_a_gpu else lend)


def _policy(task: Task) -> ExecutionPolicy:
    if task._policy.preemptible is None and task._resource_request.amounts and _gets_checkpoint(task):
        return msgspec.structs.replace(task._policy, preemptible=True)
    return task._policy


def _gets_checkpoint(task: Task) -> bool:
    """Return whether its function names `checkpoint`, and its author passes nothing for it, such as a model's path."""
    arguments = task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)
    function, args, kwargs = (arguments.get(name) or () for name in ("python_callable", "op_args", "op_kwargs"))
    if not (callable(function) and isinstance(args, Collection) and isinstance(kwargs, Collection)):
        return False
    # Methods that differed in this would have different replicas, and would not see each other's state.
    methods = function.__self__._methods() if task._resource_request.replicas else ()
    if not all("checkpoint" in parameters_of(method).names for method in methods):
        return False
    names, positional, _ = parameters_of(function)
    given = {*names[: min(len(args), positional)], *kwargs, *(task._expansion.known_names() if task._expansion else ())}
    return "checkpoint" in set(names) - given and wants_checkpoint(function, task.dag.airflow_version)


def _documentation(dag: DAG) -> str | None:
    """Return `doc_md`, or the Markdown file beside the DAG's that it names."""
    text = _text(dag.doc_md)
    if text and re.fullmatch(r"[^\n]{1,200}\.md", text) and (file := Path(dag.folder, text)).is_file():
        return _text(file.read_text("utf-8-sig", errors="replace"))
    return text


def _in_order(items: Iterable[Any]) -> list[Any]:
    return sorted(items, key=repr) if isinstance(items, set | frozenset) else list(items)


def _as_json(value: Any) -> Any:
    """Return a param's default or schema as JSON's types.

    Tasks get a param's default from the code. This form is only shown, so it may be a description.
    """

    def shown(item: Any) -> Any:
        return _in_order(item) if isinstance(item, set | frozenset) else ADDRESS.sub("", str(item))

    return json.loads(json.dumps(value, default=shown, skipkeys=True), parse_constant=str)


def _text(value: Any) -> str | None:
    """Return the value as text that any database can store."""
    return str(value).replace("\0", "").encode(errors="replace").decode() if value else None


def _seconds(span: timedelta | None) -> float | None:
    return span.total_seconds() if span else None


def _utc(dag: DAG, value: Any) -> datetime | None:
    if value is None:
        return None
    return plain_utc(value if getattr(value, "tzinfo", None) else as_moment(value, dag.timezone))
