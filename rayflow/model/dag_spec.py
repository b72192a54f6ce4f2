"""The serialized DAG: all that the scheduler and the API server know of a DAG, since neither runs its code.

It is stored as JSON, and its hash names its version. So it must hold nothing that differs between two
parses of the same code, such as a memory address or the order of a set. Durations are in seconds.
"""

from datetime import datetime
from typing import Any, Literal

from msgspec import field

from rayflow.model.assets import AssetCondition, AssetLike
from rayflow.model.resources import ExecutionPolicy, ResourceRequest
from rayflow.model.spec import Spec
from rayflow.model.states import RunType, TriggerRule

RETURN_KEY = "return_value"
DEFAULT_POOL = "default_pool"
UNMAPPED = -1
# Under this key a branch keeps the tasks that it ruled out, so that they stay skipped when they are cleared.
SKIPPED_KEY = "skipmixin_key"
LOCAL_SETTINGS = "airflow_local_settings"


def instance_name(task_id: str, map_index: int) -> str:
    """How a task instance is named to people: `train`, or `train[3]` if it is mapped."""
    return task_id if map_index == UNMAPPED else f"{task_id}[{map_index}]"


class ValueRef(Spec, frozen=True):
    task_id: str
    key: str = RETURN_KEY


class FixedLength(Spec, frozen=True, tag="fixed"):
    length: int


class ValueLength(Spec, frozen=True, tag="value"):
    """The length of a task's value or, for a mapped task, how many of its instances pushed one."""

    source: ValueRef


class CombinedLength(Spec, frozen=True, tag="combined"):
    how: Literal["product", "sum", "min", "max"]
    parts: tuple["Length", ...]


Length = FixedLength | ValueLength | CombinedLength


class Marker(Spec, frozen=True):
    """A task of another DAG that a recursive clear goes on to. Its date is the rendered field `logical_date`."""

    dag_id: str
    task_id: str


class TaskSpec(Spec, frozen=True):
    """A task, as the scheduler sees it."""

    task_id: str
    operator: str
    upstream: tuple[str, ...] = ()
    trigger_rule: TriggerRule = TriggerRule.ALL_SUCCESS
    # Values known to be read, which travel with the work order.
    inputs: tuple[ValueRef, ...] = ()
    # How many instances a mapped task has. Every task of a mapped group has the group's expansion, and
    # an edge or an input between two of them joins equal indexes only.
    expansion: Length | None = None
    mapped_group: str | None = None
    is_setup: bool = False
    is_teardown: bool = False
    on_failure_fail_dagrun: bool = False
    # For a teardown, its own setups. For any other task, the setups whose scope it is in but which are
    # not directly upstream: they must succeed, whatever its trigger rule.
    setups: tuple[str, ...] = ()
    # It has no code, callback or outlet, so the scheduler completes it without a worker.
    is_empty: bool = False
    depends_on_past: bool = False
    wait_for_downstream: bool = False
    ignore_first_depends_on_past: bool = True
    wait_for_past_depends_before_skipping: bool = False
    # A sensor that sleeps in its worker, so that the worker does not count towards the size of the pool.
    pokes: bool = False
    inlets: tuple[AssetLike, ...] = ()
    outlets: tuple[AssetLike, ...] = ()
    marker: Marker | None = None
    # Who alone may answer an approval. Those that a task names only as it runs are in its question.
    assigned_users: tuple[str, ...] = ()
    retries: int = 0
    retry_delay: float = 300
    # What the delay is multiplied by after each try; 0 keeps it constant.
    retry_backoff: float = 0
    max_retry_delay: float | None = None
    execution_timeout: float | None = None
    # Whether a callback or an e-mail is due when the task fails, or will be retried.
    notifies_on_failure: bool = False
    notifies_on_retry: bool = False
    notifies_on_success: bool = False
    request: ResourceRequest = ResourceRequest()
    policy: ExecutionPolicy = field(default=ExecutionPolicy(), name="care")  # stored name
    executor: str | None = None
    queue: str = "default"
    # If a policy moves its retries: the queue of each, of which the last also holds for any further ones.
    retry_queues: tuple[str, ...] = ()
    pool: str = DEFAULT_POOL
    pool_slots: int = 1
    priority_weight: int = 1
    weight_rule: Literal["downstream", "upstream", "absolute"] = "downstream"
    max_active_tis_per_dag: int | None = None
    max_active_tis_per_dagrun: int | None = None
    # Set only where they are narrower than the DAG's, since a run outside the DAG's dates has all its tasks.
    start_date: datetime | None = None
    end_date: datetime | None = None
    group_id: str | None = None
    owner: str = "airflow"
    display_name: str | None = None
    doc_md: str | None = None
    template_fields: tuple[str, ...] = ()
    # Links to other systems: the name of each, and the key of the value that an attempt leaves its address in.
    links: tuple[tuple[str, str], ...] = ()
    # For a child task, which is no part of its DAG: the task whose instances submit it.
    parent: str | None = None

    @property
    def has_indexes(self) -> bool:
        return self.expansion is not None or self.parent is not None

    def queue_of(self, try_number: int) -> str:
        return (self.queue, *self.retry_queues)[: max(try_number, 1)][-1]


class GroupSpec(Spec, frozen=True):
    group_id: str
    parent_id: str | None = None
    display_name: str | None = None
    tooltip: str = ""


class EdgeLabel(Spec, frozen=True):
    upstream: str
    downstream: str
    label: str


class ParamSpec(Spec, frozen=True):
    schema: dict[str, Any] = {}
    has_default: bool = True
    default: Any = None
    description: str | None = None


class TimetableSpec(Spec, frozen=True):
    """A built-in timetable, by its class name and what its `serialize` gave. A custom one is known by name alone."""

    kind: str
    arguments: dict[str, Any] = {}
    is_periodic: bool = True
    is_custom: bool = False
    # It has a `generate_run_id` of its own.
    names_runs: bool = False


class Schedule(Spec, frozen=True):
    timetable: TimetableSpec
    summary: str | None = None
    description: str = ""
    timezone: str = "UTC"
    start_date: datetime | None = None
    end_date: datetime | None = None
    catchup: bool = False
    # Runs also start whenever this is met.
    assets: AssetCondition | None = None


class DeadlineSpec(Spec, frozen=True):
    """A deadline, due `interval` after its reference. The average runtime counts from when the run was queued."""

    reference: Literal["queued_at", "logical_date", "fixed", "average_runtime"]
    interval: float
    moment: datetime | None = None
    # The average is of the last `max_runs` successful runs. With fewer than `min_runs`, there is no deadline.
    max_runs: int = 10
    min_runs: int = 10


class Extensions(Spec, frozen=True):
    """What the installation added to a DAG where its file was read, so that no worker has to look for it."""

    # The modules with cluster policies, and those with plugins that have listeners. A member may follow after a space.
    policies: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    # The hooks that any of those listeners has.
    hooks: tuple[str, ...] = ()

    @property
    def listens_to_tasks(self) -> bool:
        return any(not hook.startswith("on_dag_run_") for hook in self.hooks)


class DagHeader(Spec, frozen=True):
    """A DAG without its tasks, which is small whatever the DAG's size."""

    dag_id: str
    # The file's path from the root of its snapshot, such as dags/etl/orders.py.
    file: str
    schedule: Schedule
    # The Airflow release whose defaults the file expects. None for a native DAG.
    airflow_version: Literal[2, 3] | None = None
    params: dict[str, ParamSpec] = {}
    max_active_runs: int = 16
    # Counted over all the DAG's runs in Airflow 2 files, and within each run otherwise.
    max_active_tasks: int | None = None
    dagrun_timeout: float | None = None
    deadlines: tuple[DeadlineSpec, ...] = ()
    max_consecutive_failed_dag_runs: int = 0
    # None allows all.
    allowed_run_types: tuple[RunType, ...] | None = None
    # What a clear does when it is not told.
    rerun_with_latest_version: bool = True
    fail_fast: bool = False
    notifies_on_success: bool = False
    notifies_on_failure: bool = False
    is_paused_upon_creation: bool | None = None
    display_name: str | None = None
    description: str | None = None
    doc_md: str | None = None
    tags: tuple[str, ...] = ()
    owners: tuple[str, ...] = ()
    # Set for code from the Python client or `rayflow run`, whose runs can be resumed.
    is_resumable: bool = False
    extensions: Extensions = Extensions()
    # It is what an Airflow had stored, for the runs that were imported from there. Nothing can run on it.
    is_imported: bool = False
    # Why it starts no runs, if its dates depend on an Airflow release that nothing has decided.
    undecided: str | None = None


class DagSpec(Spec, frozen=True):
    header: DagHeader
    # Upstream tasks come first.
    tasks: tuple[TaskSpec, ...]
    groups: tuple[GroupSpec, ...] = ()
    edge_labels: tuple[EdgeLabel, ...] = ()
    # Of the files that its code is made of. Empty for a DAG from the Python client, whose every upload is a version.
    code_digest: str = ""

    def tasks_at(self, logical_date: datetime | None) -> list[TaskSpec]:
        """The tasks that a run has: a task's own start and end dates leave it out of runs beyond them."""
        if logical_date is None:
            return list(self.tasks)
        return [t for t in self.tasks if (t.start_date or logical_date) <= logical_date <= (t.end_date or logical_date)]

    def members_of(self, group_id: str) -> list[str]:
        """The ids of the tasks in a group and in the groups within it."""
        groups = {group_id}
        for group in self.groups:  # Each comes after its parent.
            if group.parent_id in groups:
                groups.add(group.group_id)
        return [task.task_id for task in self.tasks if task.group_id in groups]
