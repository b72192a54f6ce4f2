"""From stored rows to the replies of the REST API."""

import json
import zlib
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import Any
from uuid import NAMESPACE_OID, UUID, uuid5

import msgspec

from rayflow.model.access import Reach
from rayflow.model.api import rest
from rayflow.model.assets import AssetCondition, AssetGroup, AssetSpec
from rayflow.model.bundles import DAG_FOLDER, split_key
from rayflow.model.dag_spec import UNMAPPED, DagHeader, DagSpec
from rayflow.model.masking import Redactor, redact
from rayflow.model.rows import user_in
from rayflow.model.states import RunType
from rayflow.operations.secrets import confs
from rayflow.operations.specs import SpecReader
from rayflow.settings import Settings
from rayflow.store.db.paging import Record


@lru_cache(maxsize=1024)
def header_of(stored: str) -> DagHeader:
    return msgspec.json.decode(stored, type=DagHeader)


def relative_path(file: str) -> str:
    return split_key(file)[1].removeprefix("dags/")


def dag(row: Record, settings: Settings) -> rest.Dag:
    header = header_of(row.header)
    name, schedule = header.display_name or header.dag_id, header.schedule
    is_periodic, allowed = schedule.timetable.is_periodic, header.allowed_run_types
    return rest.Dag(
        dag_id=row.dag_id,
        dag_display_name=name,
        description=header.description,
        is_paused=row.is_paused,
        is_stale=row.is_stale,
        has_import_errors=row.has_error,
        last_parsed_time=row.parsed_at,
        bundle_name=(bundle := split_key(row.file)[0]),
        bundle_version=row.snapshot_id,
        relative_fileloc=relative_path(row.file),
        fileloc=str(settings.bundle_folders["dags"] / relative_path(row.file)) if bundle == DAG_FOLDER else row.file,
        file_token=row.file.encode().hex(),
        tags=[rest.Tag(name=tag, dag_id=row.dag_id, dag_display_name=name) for tag in header.tags],
        owners=list(header.owners),
        timetable_summary=schedule.summary,
        timetable_description=schedule.description,
        timetable_periodic=is_periodic,
        is_backfillable=is_periodic and (allowed is None or RunType.BACKFILL_JOB in allowed),
        allowed_run_types=None if allowed is None else list(allowed),
        max_consecutive_failed_dag_runs=header.max_consecutive_failed_dag_runs,
        max_active_tasks=header.max_active_tasks or 0,
        max_active_runs=header.max_active_runs,
        next_dagrun_logical_date=row.next_interval_start,
        next_dagrun_data_interval_start=row.next_interval_start,
        next_dagrun_data_interval_end=row.next_interval_end,
        next_dagrun_run_after=row.next_run_after,
        team=row.team,
    )


def dag_details(row: Record, settings: Settings) -> rest.DagDetails:
    header, summary = header_of(row.header), dag(row, settings)
    return rest.DagDetails(
        **vars(summary),
        catchup=header.schedule.catchup,
        dag_run_timeout=None if header.dagrun_timeout is None else timedelta(seconds=header.dagrun_timeout),
        doc_md=header.doc_md,
        start_date=header.schedule.start_date,
        end_date=header.schedule.end_date,
        timezone=header.schedule.timezone,
        is_paused_upon_creation=header.is_paused_upon_creation,
        params=_params(header),
        last_parsed=row.parsed_at,
        concurrency=summary.max_active_tasks,
        latest_dag_version=version(row, summary.dag_display_name),
        asset_expression=_expression(header.schedule.assets) if header.schedule.assets else None,
        rerun_with_latest_version=header.rerun_with_latest_version,
    )


def _expression(condition: AssetCondition) -> dict[str, Any]:
    match condition:
        case AssetGroup():
            return {condition.needs: list(map(_expression, condition.parts))}
        case AssetSpec():
            return {"asset": {"name": redact(condition.name), "uri": redact(condition.uri), "group": condition.group}}
    if condition.by == "alias":
        return {"alias": {"name": condition.value, "group": "asset"}}
    return {"asset_ref": {condition.by: condition.value}}


def tasks(spec: DagSpec) -> list[rest.Task]:
    downstream = defaultdict(list)
    for task in spec.tasks:
        for upstream in task.upstream:
            downstream[upstream].append(task.task_id)
    schedule, params = spec.header.schedule, _params(spec.header)
    return [
        rest.Task(
            task_id=task.task_id,
            task_display_name=task.display_name or task.task_id,
            operator_name=task.operator,
            class_ref={"module_path": None, "class_name": task.operator},
            owner=task.owner,
            start_date=task.start_date or schedule.start_date,
            end_date=task.end_date or schedule.end_date,
            trigger_rule=task.trigger_rule,
            retries=task.retries,
            retry_delay=_duration(task.retry_delay),
            retry_exponential_backoff=task.retry_backoff,
            execution_timeout=_duration(task.execution_timeout),
            queue=task.queue,
            pool=task.pool,
            pool_slots=task.pool_slots,
            priority_weight=task.priority_weight,
            weight_rule=task.weight_rule,
            template_fields=list(task.template_fields),
            extra_links=[name for name, _ in task.links],
            downstream_task_ids=sorted(downstream[task.task_id]),
            doc_md=task.doc_md,
            params=params,
            is_mapped=task.expansion is not None,
            depends_on_past=task.depends_on_past,
            wait_for_downstream=task.wait_for_downstream,
        )
        for task in spec.tasks
    ]


def run(row: Record, specs: SpecReader) -> rest.DagRun:
    name = specs.dag_name(row.version_id)
    # It is stored as the way in and, after a colon, the user or the attempt.
    way = (row.triggered_by or "").partition(":")[0]
    return rest.DagRun(
        dag_id=row.dag_id,
        dag_run_id=row.run_id,
        dag_display_name=name,
        state=row.state,
        run_type=row.run_type,
        logical_date=row.logical_date,
        data_interval_start=row.data_interval_start,
        data_interval_end=row.data_interval_end,
        run_after=row.run_after,
        queued_at=row.queued_at,
        start_date=row.start_date,
        end_date=row.end_date,
        duration=_elapsed(row),
        triggered_by=way or None,
        triggering_user_name=user_of(row),
        conf=confs.shown(row.conf),
        note=row.note,
        dag_versions=[version(row, name)],
        bundle_version=row.snapshot_id,
        git_commit=row.git_commit,
        git_dirty=row.git_dirty,
        tags=tags_of(row),
        resumed_from=row.resumed_from,
        team=row.team,
        priority=row.priority,
    )


def run_for(reach: Reach, one: rest.DagRun) -> rest.DagRun:
    """Leave out what is private to the run's team, unless that is the reader's."""
    return one if reach.sees(one.team) else replace(one, conf={})


def instance_for(reach: Reach, one: rest.TaskInstance) -> rest.TaskInstance:
    """Leave out all that a task's code has had a hand in, unless its team is the reader's."""
    if reach.sees(one.team):
        return one
    index = None if one.map_index == UNMAPPED else str(one.map_index)
    return replace(one, rendered_fields={}, rendered_map_index=index, error=None, reason=None, cache_reason=None)


def user_of(run: Record) -> str | None:
    return user_in(run.triggered_by)


def tags_of(run: Record) -> list[str]:
    return json.loads(run.tags) if run.tags else []


def instance(row: Record, specs: SpecReader) -> rest.TaskInstance:
    name, task = specs.dag_name(row.version_id), specs.task(row.version_id, row.task_id, row.run)
    return rest.TaskInstance(
        id=uuid5(NAMESPACE_OID, f"{row.run}/{row.task_id}/{row.map_index}"),
        dag_id=row.dag_id,
        dag_run_id=row.run_id,
        task_id=row.task_id,
        map_index=row.map_index,
        dag_display_name=name,
        task_display_name=task.display_name or task.task_id,
        state=row.state,
        try_number=row.try_number,
        max_tries=row.max_tries,
        logical_date=row.logical_date,
        run_after=row.run_after,
        queued_when=row.queued_at,
        start_date=row.start_date,
        end_date=row.end_date,
        duration=_elapsed(row),
        hostname=row.host,
        executor=row.executor,
        pool=task.pool,
        pool_slots=task.pool_slots,
        queue=task.queue_of(row.try_number),
        priority_weight=task.priority_weight,
        operator=task.operator,
        operator_name=task.operator,
        rendered_map_index=row.map_label or (None if row.map_index == UNMAPPED else str(row.map_index)),
        rendered_fields=rendered_fields(row),
        dag_version=version(row, name),
        cause=row.cause,
        error=row.error,
        reason=row.reason,
        was_stopped=bool(row.was_stopped),
        cache_reason=row.cache_reason,
        parent_task_id=row.parent_task_id,
        parent_map_index=row.parent_map_index,
        team=row.team,
        note=row.note,
        trigger=_trigger(row) if row.trigger_classpath else None,
    )


def rendered_fields(row: Record) -> dict[str, Any]:
    """Return an attempt's rendered fields, masked again, since an earlier Rayflow masked fewer names."""
    fields: dict[str, Any] = json.loads(Redactor().json(row.rendered or "{}"))
    return fields


def _trigger(row: Record) -> rest.Trigger:
    return rest.Trigger(
        id=row.trigger_id,
        classpath=row.trigger_classpath,
        created_date=row.trigger_created_at,
        triggerer_id=row.trigger_owner and int(row.trigger_owner),
    )


def xcom(row: Record, specs: SpecReader) -> rest.XCom:
    return rest.XCom(
        dag_id=row.dag_id,
        run_id=row.run_id,
        task_id=row.task_id,
        map_index=row.map_index,
        key=row.key,
        dag_display_name=specs.dag_name(row.version_id),
        task_display_name=specs.task(row.version_id, row.task_id).display_name or row.task_id,
        timestamp=row.pushed_at,
        logical_date=row.logical_date,
        run_after=row.run_after,
    )


def version(row: Record, dag_name: str) -> rest.DagVersion:
    return rest.DagVersion(
        id=UUID(int=row.version_id),
        version_number=row.version_number,
        dag_id=row.dag_id,
        dag_display_name=dag_name,
        created_at=row.version_created_at,
        bundle_name=split_key(row.version_file)[0],
        bundle_version=row.version_snapshot_id,
    )


def import_error(row: Record) -> rest.ImportProblem:
    return rest.ImportProblem(
        import_error_id=zlib.crc32(row.file.encode()),
        filename=relative_path(row.file),
        bundle_name=split_key(row.file)[0],
        timestamp=row.parsed_at,
        stack_trace=row.error,
    )


def _params(header: DagHeader) -> dict[str, Any]:
    return {
        name: {"value": param.default, "description": param.description, "schema": param.schema}
        for name, param in confs.shown_params(header.params).items()
    }


def _duration(seconds: float | None) -> rest.Duration | None:
    if seconds is None:
        return None
    return rest.Duration(days=int(seconds // 86400), seconds=int(seconds % 86400), microseconds=int(seconds % 1 * 1e6))


def _elapsed(row: Record) -> float | None:
    return (row.end_date - row.start_date).total_seconds() if row.start_date and row.end_date else None
