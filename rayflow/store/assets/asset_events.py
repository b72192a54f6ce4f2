"""The events of assets: recording them, queueing them for the DAGs that are scheduled on them, and reading them."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Select, func, insert, select

from rayflow.model.api.selection import Selection
from rayflow.model.assets import AssetSpec, AssetUpdate, EventSource
from rayflow.model.protocol.task_queries import EventFilter, SeenEvent
from rayflow.model.protocol.work import RunSummary
from rayflow.store.assets.asset_catalog import find_or_add, is_asset
from rayflow.store.coordination import outbox
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import among, chunks, size_of
from rayflow.store.db.paging import Fields, Page, Record, count_fitting, fetch_page
from rayflow.store.db.schema import (
    RUN_SUMMARY_COLUMNS,
    asset,
    asset_event,
    asset_event_alias,
    asset_link,
    asset_queue,
    dag,
    dag_run,
    run_event,
)

run, event = dag_run.c, asset_event.c
RunName = tuple[str | None, str | None]

_EVENTS = select(asset_event, *asset.c["name", "uri", "group"]).join_from(asset_event, asset)
_FIELDS: Fields = {
    "timestamp": event.at,
    "name": asset.c.name,
    **{column.name: column for column in event if column.name.startswith("source_") or column.name.endswith("id")},
}
EVENTS_ON_A_PAGE = 1000
_EVENTS_WITH_SOURCE = (
    select(asset_event, *asset.c["name", "uri", "group"], asset.c.extra.label("asset_extra"), *RUN_SUMMARY_COLUMNS)
    .join_from(asset_event, asset)
    .outerjoin(dag_run, (run.dag_id == event.source_dag_id) & (run.run_id == event.source_run_id))
)


def record(
    conn: Connection, updates: Sequence[tuple[AssetUpdate, EventSource]], now: datetime, team: str | None = None
) -> Sequence[int]:
    """Insert events, queue them for the DAGs that are scheduled on their assets, and return their ids.

    As in Airflow, a DAG misses the events that come while it is paused. An event is its run's team's or, if no run
    made it, that of `team`.
    """
    distinct = {update.asset.key: update.asset for update, _ in updates}
    assets = {key: find_or_add(conn, wanted, now) for key, wanted in distinct.items()}
    teams = _teams_of(conn, {(source.dag_id, source.run_id) for _, source in updates if source.run_id})
    rows = [
        {"asset_id": assets[update.asset.key].id, "extra": update.extra, "at": now}
        | {"team": teams.get((source.dag_id, source.run_id), team)}
        | {f"source_{name}": value for name, value in msgspec.structs.asdict(source).items()}
        for update, source in updates
    ]
    ids = conn.scalars(insert(asset_event).returning(asset_event.c.id, sort_by_parameter_order=True), rows).all()
    by_key: dict[str, list[int]] = defaultdict(list)
    aliases = []
    for event_id, (update, _) in zip(ids, updates, strict=True):
        found = assets[update.asset.key]
        for key in {f"name:{found.name}", f"uri:{found.uri}", *(f"alias:{alias}" for alias in update.aliases)}:
            by_key[key].append(event_id)
        aliases += [{"alias": alias, "event_id": event_id} for alias in set(update.aliases)]
    if aliases:
        conn.execute(insert(asset_event_alias), aliases)
    links = select(asset_link.c.dag_id, asset_link.c.key).join(dag).where(asset_link.c.role == "schedule")
    consumers = [
        link
        for keys in chunks(list(by_key))
        for link in conn.execute(links.where(asset_link.c.key.in_(keys), ~dag.c.is_paused))
    ]
    if consumers:
        queued = [{"dag_id": dag_id, "key": key, "event_id": id} for dag_id, key in consumers for id in by_key[key]]
        conn.execute(insert(asset_queue), queued)
        outbox.send(conn, outbox.Subject.ASSET, {dag_id for dag_id, _ in consumers})
    return ids


def _teams_of(conn: Connection, runs: Collection[RunName]) -> dict[RunName, str | None]:
    # Not a list of pairs, for which SQLite would read every run.
    dag_ids, run_ids = {dag_id for dag_id, _ in runs}, {run_id for _, run_id in runs}
    query = select(run.dag_id, run.run_id, run.team)
    query = query.where(among(conn, run.dag_id, dag_ids), among(conn, run.run_id, run_ids))
    return {(row.dag_id, row.run_id): row.team for row in conn.execute(query)} if runs else {}


def last_events(conn: Connection, asset_ids: Sequence[int]) -> list[Record]:
    own = asset_event.alias()
    latest = select(select(func.max(own.c.id)).where(own.c.asset_id == asset.c.id).scalar_subquery())
    queries = (latest.select_from(asset).where(asset.c.id.in_(some)) for some in chunks(asset_ids))
    return [row for ids in queries for row in conn.execute(select(asset_event).where(event.id.in_(ids)))]


def list_events(conn: Connection, selection: Selection, *, started: int | None = None) -> Page:
    """Return a page of events or, with `started`, of those that started that run."""
    query = _EVENTS.join(run_event, run_event.c.event_id == event.id).where(run_event.c.run == started)
    return fetch_page(conn, _EVENTS if started is None else query, selection, _FIELDS, [event.id])


def runs_started_by(conn: Connection, event_ids: Sequence[int]) -> list[Record]:
    query = select(run_event.c.event_id, dag_run).join_from(run_event, dag_run).order_by(dag_run.c.id)
    return [row for some in chunks(event_ids) for row in conn.execute(query.where(run_event.c.event_id.in_(some)))]


def event_pages(database: Database, wanted: EventFilter) -> Iterator[list[SeenEvent]]:
    """Yield the events that a task asks for, in pages of bounded size."""
    if wanted.of.by == "alias":
        query = _EVENTS_WITH_SOURCE.join(asset_event_alias).where(asset_event_alias.c.alias == wanted.of.value)
    else:
        query = _EVENTS_WITH_SOURCE.where(is_asset(wanted.of))
    if wanted.after:
        query = query.where(event.at >= wanted.after)
    if wanted.before:
        query = query.where(event.at <= wanted.before)
    return _pages(database, query, wanted.limit, ascending=wanted.ascending)


def triggering_events(database: Database, run_row: int) -> Iterator[list[SeenEvent]]:
    """Yield the events that started a run, in pages of bounded size."""
    started = _EVENTS_WITH_SOURCE.join(run_event, run_event.c.event_id == event.id).where(run_event.c.run == run_row)
    return _pages(database, started, None, ascending=True)


def _pages(database: Database, query: Select[Any], limit: int | None, *, ascending: bool) -> Iterator[list[SeenEvent]]:
    left = sys.maxsize if limit is None else limit
    page = ordered = query.order_by(event.id if ascending else event.id.desc())
    while left > 0:
        with database.read() as conn:
            sizes = page.with_only_columns(
                event.id, size_of(conn, event.extra) + size_of(conn, asset.c.extra), maintain_column_froms=True
            )
            found = conn.execute(sizes.limit(min(left, EVENTS_ON_A_PAGE))).all()
            events = _read_events(conn, page.limit(count_fitting(size for _, size in found))) if found else []
        if not events:
            return
        yield events
        left -= len(events)
        page = ordered.where(event.id > events[-1].id if ascending else event.id < events[-1].id)


def _read_events(conn: Connection, query: Select[Any]) -> list[SeenEvent]:
    rows = conn.execute(query).all()
    aliases: dict[int, list[str]] = defaultdict(list)
    for ids in chunks([row.id for row in rows]):
        for alias, event_id in conn.execute(select(asset_event_alias).where(asset_event_alias.c.event_id.in_(ids))):
            aliases[event_id].append(alias)
    return [_event(row, aliases[row.id]) for row in rows]


def _event(row: Record, aliases: list[str]) -> SeenEvent:
    return SeenEvent(
        row.id,
        AssetSpec(row.name, row.uri, row.group, msgspec.json.decode(row.asset_extra)),
        row.extra,
        row.at,
        aliases,
        EventSource(row.source_dag_id, row.source_run_id, row.source_task_id, row.source_map_index),
        RunSummary(*row[-len(RUN_SUMMARY_COLUMNS) :]) if row.run_id else None,
        row.team,
    )
