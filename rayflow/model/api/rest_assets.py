"""Replies of the REST API about assets. A field with a default stands for a feature that Rayflow does not have."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rayflow.model.states import RunState


@dataclass(kw_only=True)
class DagLink:
    dag_id: str
    created_at: datetime
    updated_at: datetime


@dataclass(kw_only=True)
class TaskLink(DagLink):
    task_id: str


@dataclass(kw_only=True)
class AssetAlias:
    id: int
    name: str
    group: str = "asset"


@dataclass(kw_only=True)
class AssetWatcher:
    name: str
    trigger_id: int
    created_date: datetime


@dataclass(kw_only=True)
class LastEvent:
    id: int
    timestamp: datetime


@dataclass(kw_only=True)
class Asset:
    id: int
    name: str
    uri: str
    group: str
    extra: dict[str, Any]
    created_at: datetime
    updated_at: datetime
    scheduled_dags: list[DagLink]
    producing_tasks: list[TaskLink]
    consuming_tasks: list[TaskLink]
    aliases: list[AssetAlias]
    watchers: list[AssetWatcher]
    last_asset_event: LastEvent | None


@dataclass(kw_only=True)
class StartedRun:
    dag_id: str
    run_id: str
    state: RunState
    logical_date: datetime | None
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    # When it was queued, until it starts.
    start_date: datetime
    end_date: datetime | None
    partition_key: str | None = None
    triggering: bool = True


@dataclass(kw_only=True)
class AssetEvent:
    id: int
    asset_id: int
    name: str
    uri: str
    group: str
    extra: dict[str, Any]
    source_dag_id: str | None
    source_run_id: str | None
    source_task_id: str | None
    source_map_index: int
    timestamp: datetime
    created_dagruns: list[StartedRun]
    partition_key: str | None = None


@dataclass(kw_only=True)
class QueuedEvent:
    dag_id: str
    dag_display_name: str
    asset_id: int
    created_at: datetime
