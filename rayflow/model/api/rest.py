"""Replies of the REST API, shared by the server and the client. Fields are named as Airflow 3 names them.

They are plain dataclasses, which the server can document and the client can load without pydantic.
A field with a default stands for an Airflow feature that Rayflow does not have.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import UUID

from rayflow.model.states import Cause, RunState, RunType, TaskState


@dataclass(kw_only=True)
class Tag:
    name: str
    dag_id: str
    dag_display_name: str


@dataclass(kw_only=True)
class DagVersion:
    id: UUID
    version_number: int
    dag_id: str
    dag_display_name: str
    created_at: datetime
    bundle_name: str
    bundle_version: str
    bundle_url: str | None = None


@dataclass(kw_only=True)
class Dag:
    dag_id: str
    dag_display_name: str
    description: str | None
    is_paused: bool
    is_stale: bool
    has_import_errors: bool
    last_parsed_time: datetime | None
    bundle_name: str
    bundle_version: str | None
    relative_fileloc: str
    fileloc: str
    file_token: str
    tags: list[Tag]
    owners: list[str]
    timetable_summary: str | None
    timetable_description: str
    timetable_periodic: bool
    is_backfillable: bool
    # 0 is unlimited.
    max_active_tasks: int
    max_active_runs: int
    next_dagrun_logical_date: datetime | None
    next_dagrun_data_interval_start: datetime | None
    next_dagrun_data_interval_end: datetime | None
    next_dagrun_run_after: datetime | None
    max_consecutive_failed_dag_runs: int
    allowed_run_types: list[RunType] | None
    # Rayflow's addition.
    team: str | None = None
    last_parse_duration: float | None = None
    last_expired: datetime | None = None
    timetable_partitioned: bool = False
    has_task_concurrency_limits: bool = False


@dataclass(kw_only=True)
class DagDetails(Dag):
    catchup: bool
    dag_run_timeout: timedelta | None
    doc_md: str | None
    start_date: datetime | None
    end_date: datetime | None
    timezone: str
    is_paused_upon_creation: bool | None
    params: dict[str, Any]
    last_parsed: datetime | None
    concurrency: int
    latest_dag_version: DagVersion
    asset_expression: dict[str, Any] | None
    rerun_with_latest_version: bool
    render_template_as_native_obj: bool = False
    template_search_path: list[str] | None = None
    default_args: dict[str, Any] | None = None


@dataclass(kw_only=True)
class Duration:
    days: int
    seconds: int
    microseconds: int


@dataclass(kw_only=True)
class Task:
    task_id: str
    task_display_name: str
    operator_name: str
    class_ref: dict[str, str | None]
    owner: str
    start_date: datetime | None
    end_date: datetime | None
    trigger_rule: str
    retries: int
    retry_delay: Duration | None
    retry_exponential_backoff: float
    execution_timeout: Duration | None
    queue: str
    pool: str
    pool_slots: int
    priority_weight: int
    weight_rule: str
    template_fields: list[str]
    downstream_task_ids: list[str]
    doc_md: str | None
    params: dict[str, Any]
    is_mapped: bool
    depends_on_past: bool
    wait_for_downstream: bool
    ui_color: str | None = None
    ui_fgcolor: str | None = None
    extra_links: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class DagRun:
    dag_id: str
    dag_run_id: str
    dag_display_name: str
    state: RunState
    run_type: RunType
    logical_date: datetime | None
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    run_after: datetime
    queued_at: datetime
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    triggered_by: str | None
    triggering_user_name: str | None
    conf: dict[str, Any]
    note: str | None
    dag_versions: list[DagVersion]
    bundle_version: str
    # Of the project that its code was shipped from.
    git_commit: str | None = None
    git_dirty: bool | None = None
    tags: list[str] = field(default_factory=list)
    # The id of the run whose results it takes over.
    resumed_from: str | None = None
    team: str | None = None
    priority: int = 0
    last_scheduling_decision: datetime | None = None
    partition_key: str | None = None
    partition_date: datetime | None = None


@dataclass(kw_only=True)
class Trigger:
    id: int
    classpath: str
    created_date: datetime
    triggerer_id: int | None
    # Never shown, since they often hold credentials.
    kwargs: str = "{}"
    queue: str | None = None


@dataclass(kw_only=True)
class TaskInstance:
    """A task instance, or one of its tries. The fields from `cause` to `team` are Rayflow's additions."""

    id: UUID
    dag_id: str
    dag_run_id: str
    task_id: str
    map_index: int
    dag_display_name: str
    task_display_name: str
    state: TaskState | None
    try_number: int
    max_tries: int
    logical_date: datetime | None
    run_after: datetime
    queued_when: datetime | None
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    hostname: str | None
    executor: str | None
    pool: str
    pool_slots: int
    queue: str
    priority_weight: int
    operator: str
    operator_name: str
    rendered_map_index: str | None
    rendered_fields: dict[str, Any]
    dag_version: DagVersion
    cause: Cause | None
    error: str | None
    reason: str | None
    # It is skipped only because its run was stopped.
    was_stopped: bool
    cache_reason: str | None
    # For a child task: the task instance that submitted it.
    parent_task_id: str | None
    parent_map_index: int | None
    team: str | None = None
    note: str | None
    trigger: Trigger | None
    scheduled_when: datetime | None = None
    unixname: str | None = None
    pid: int | None = None
    executor_config: str = "{}"
    triggerer_job: None = None


Change = Literal["cleared", "marked", "added", "removed"]


@dataclass(kw_only=True)
class ChangedInstance(TaskInstance):
    """What a clear or a mark does to a task instance, or would do."""

    change: Change


@dataclass(kw_only=True)
class Dependency:
    name: str
    reason: str


@dataclass(kw_only=True)
class Person:
    id: str
    name: str


@dataclass(kw_only=True)
class Question:
    # Rayflow's addition, by which an answer says what it is for. As text, since JavaScript would round it.
    question_id: str
    subject: str
    body: str | None
    options: list[str]
    defaults: list[str] | None
    multiple: bool
    params: dict[str, Any]
    assigned_users: list[Person]
    created_at: datetime
    response_received: bool
    responded_by_user: Person | None
    responded_at: datetime | None
    chosen_options: list[str] | None
    params_input: dict[str, Any]
    task_instance: TaskInstance


@dataclass(kw_only=True)
class Answer:
    responded_by: Person
    responded_at: datetime
    chosen_options: list[str]
    params_input: dict[str, Any]


@dataclass(kw_only=True)
class LogLine:
    event: str


@dataclass(kw_only=True)
class Log:
    content: list[LogLine]
    # Set while there may be more to read.
    continuation_token: str | None
    # Rayflow's addition: where the log ends for now, in case the try goes on in another attempt.
    resume_token: str | None = None


@dataclass(kw_only=True)
class XCom:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    key: str
    dag_display_name: str
    task_display_name: str
    timestamp: datetime
    logical_date: datetime | None
    run_after: datetime


@dataclass(kw_only=True)
class XComValue(XCom):
    value: Any


@dataclass(kw_only=True)
class Variable:
    key: str
    value: str | None
    description: str | None
    is_encrypted: bool
    # Rayflow's addition: a PATCH that sends it is refused once someone else has changed this.
    version: str | None = None
    team_name: str | None = None


@dataclass(kw_only=True)
class Connection:
    connection_id: str
    conn_type: str | None
    description: str | None
    host: str | None
    login: str | None
    schema: str | None
    port: int | None
    password: str | None
    extra: str | None
    # Rayflow's addition: a PATCH that sends it is refused once someone else has changed this.
    version: str | None = None
    team_name: str | None = None


@dataclass(kw_only=True)
class Pool:
    name: str
    # -1 is unlimited, here and in `open_slots`.
    slots: int
    description: str | None
    occupied_slots: int
    running_slots: int
    queued_slots: int
    scheduled_slots: int
    deferred_slots: int
    open_slots: int
    include_deferred: bool
    # Rayflow's addition: each GPU takes a slot. The counts above are then rounded up.
    counts_gpus: bool
    # Rayflow's addition: a PATCH that sends it is refused once someone else has changed this.
    version: str | None = None
    team_name: str | None = None


@dataclass(kw_only=True)
class ImportProblem:
    import_error_id: int
    filename: str
    bundle_name: str
    timestamp: datetime
    stack_trace: str


@dataclass(kw_only=True)
class Submission:
    run: DagRun
    warnings: list[str]


@dataclass(kw_only=True)
class Deployment:
    dag: Dag
    warnings: list[str]


@dataclass(kw_only=True)
class StoredValues:
    """A task's values as the JSON text that Python clients decode, by map index."""

    snapshot_id: str
    is_mapped: bool
    values: dict[int, str]
