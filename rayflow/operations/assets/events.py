"""Reading and posting the events of assets, and removing those that wait to start a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from rayflow.model.access import Reach
from rayflow.model.api.rest_assets import AssetEvent, QueuedEvent, StartedRun
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.assets import AssetRef, AssetUpdate, EventSource
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.masking import redact_text
from rayflow.operations.assets.catalog import find_asset, foreign_link, shown_extra
from rayflow.operations.lookups import find_dag, find_run
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.specs import SpecReader
from rayflow.operations.xcoms import values
from rayflow.store.assets import asset_events, asset_queue
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record

LARGEST_EXTRA = 2**20
NOTHING_QUEUED = "No such event is queued"


def list_events(conn: Connection, selection: Selection) -> tuple[list[AssetEvent], int]:
    rows, total = asset_events.list_events(conn, selection)
    return _describe(conn, rows), total


def list_upstream_events(conn: Connection, dag_id: str, run_id: str) -> list[AssetEvent]:
    """List the events that started a run."""
    return _describe(conn, asset_events.list_events(conn, Selection(), started=find_run(conn, dag_id, run_id).id).rows)


def list_queued(
    conn: Connection, dag_id: str | None, asset_id: int | None, before: datetime | None
) -> list[QueuedEvent]:
    """List the events that wait to start a run, as one entry for each DAG and asset."""
    _check_path(conn, dag_id, asset_id)
    name = SpecReader(conn).dag_name
    return [
        QueuedEvent(dag_id=row.dag_id, dag_display_name=name(row.version_id), asset_id=row.asset_id, created_at=row.at)
        for row in asset_queue.list_queued(conn, dag_id, asset_id, before)
    ]


def show_queued(conn: Connection, dag_id: str, asset_id: int, before: datetime | None) -> QueuedEvent:
    if not (found := list_queued(conn, dag_id, asset_id, before)):
        raise NotFoundError(NOTHING_QUEUED)
    return found[0]


def unqueue(conn: Connection, reach: Reach, dag_id: str | None, asset_id: int | None, before: datetime | None) -> None:
    _check_path(conn, dag_id, asset_id)
    if not asset_queue.unqueue(conn, reach, dag_id, asset_id, before):
        raise NotFoundError(NOTHING_QUEUED)


def _check_path(conn: Connection, dag_id: str | None, asset_id: int | None) -> None:
    if dag_id is not None:
        find_dag(conn, dag_id)
    if asset_id is not None:
        find_asset(conn, asset_id)


def _describe(conn: Connection, rows: Sequence[Record]) -> list[AssetEvent]:
    started = defaultdict(list)
    for run in asset_events.runs_started_by(conn, [row.id for row in rows]):
        started[run.event_id].append(
            StartedRun(
                dag_id=run.dag_id,
                run_id=run.run_id,
                state=run.state,
                logical_date=run.logical_date,
                data_interval_start=run.data_interval_start,
                data_interval_end=run.data_interval_end,
                start_date=run.start_date or run.queued_at,
                end_date=run.end_date,
            )
        )
    return [
        AssetEvent(
            id=row.id,
            asset_id=row.asset_id,
            name=redact_text(row.name),
            uri=redact_text(row.uri),
            group=row.group,
            extra=shown_extra(row.extra),
            source_dag_id=row.source_dag_id,
            source_run_id=row.source_run_id,
            source_task_id=row.source_task_id,
            source_map_index=row.source_map_index,
            timestamp=row.at,
            created_dagruns=started[row.id],
        )
        for row in rows
    ]


def post_event(conn: Connection, cipher: Cipher, reach: Reach, asset_id: int, extra: Mapping[str, Any]) -> AssetEvent:
    # Airflow adds the same key, and DAGs test for it.
    text = msgspec.json.encode({**extra, "from_rest_api": True}).decode()
    if len(text) > LARGEST_EXTRA:
        raise InvalidError(f"An event's extra can have {LARGEST_EXTRA:,} characters, and this has {len(text):,}")
    stored = values.posted(conn, cipher, text, None, "the extra of an event that was posted through the API")
    asset = find_asset(conn, asset_id)
    if link := foreign_link(conn, reach, asset):
        reach.require(link.team, f"The asset {redact_text(asset.name)!r} of the DAG {link.dag_id!r}")
    update = AssetUpdate(AssetRef("name", asset.name), stored)
    (event_id,) = asset_events.record(conn, [(update, EventSource())], datetime.now(UTC), reach.team)
    (posted,), _ = list_events(conn, Selection([Condition("id", "is", event_id)]))
    return posted
