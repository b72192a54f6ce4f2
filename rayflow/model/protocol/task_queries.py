"""What a task can ask about other DAGs and about assets, and what it is told."""

from datetime import datetime

from msgspec import Struct

from rayflow.model.assets import AssetRef, AssetSpec, EventSource
from rayflow.model.protocol.work import RunSummary
from rayflow.model.states import RunState, RunType, TaskState


class RunFilter(Struct, frozen=True):
    """Which runs are wanted. What is unset rules nothing out."""

    dag_id: str | None
    logical_dates: list[datetime] | None = None
    run_ids: list[str] | None = None
    states: list[RunState] | None = None
    run_types: list[RunType] | None = None
    # Of the logical date, and inclusive.
    earliest: datetime | None = None
    latest: datetime | None = None
    # Of those that meet the rest, only the one with the latest date.
    only_latest: bool = False


class SeenInstance(Struct, frozen=True, array_like=True):
    run_id: str
    task_id: str
    map_index: int
    state: TaskState | None


class DagOutline(Struct, frozen=True):
    is_paused: bool
    is_stale: bool
    task_ids: list[str]
    group_ids: list[str]


class EventFilter(Struct, frozen=True):
    """The events of an asset or an alias. Both dates are inclusive."""

    of: AssetRef
    after: datetime | None = None
    before: datetime | None = None
    ascending: bool = True
    limit: int | None = None


class SeenEvent(Struct, frozen=True):
    id: int
    asset: AssetSpec
    # A JSON object.
    extra: str
    at: datetime
    aliases: list[str]
    source: EventSource
    source_run: RunSummary | None
    team: str | None = None


class StateOwner(Struct, frozen=True):
    """Whose state store it is: an asset's, by name, or else a task instance's."""

    asset: str | None = None
    run: int | None = None
    task_id: str = ""
    map_index: int = -1
    # A mapped task's store is its item's, whichever index that has.
    item: str | None = None
