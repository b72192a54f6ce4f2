"""What tasks read of other DAGs' runs, and of the events of assets."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, func, select

from rayflow.model.assets import AssetRef, AssetSpec, EventSource
from rayflow.model.protocol.task_queries import EventFilter, RunFilter, SeenEvent, SeenInstance
from rayflow.model.protocol.work import RunSummary
from rayflow.model.states import TaskState
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import chunks, size_of
from rayflow.store.db.paging import Record, count_fitting, pages_by_key
from rayflow.store.db.schema import asset, asset_event, asset_event_alias, attempt, dag_run, run_event, task_instance

run, instance, event = dag_run.c, task_instance.c, asset_event.c

EVENTS_ON_A_PAGE = 1000

_RUN_COLUMNS = [run[name] for name in RunSummary.__struct_fields__]
_EVENTS = (
    select(asset_event, *asset.c["name", "uri", "group"], asset.c.extra.label("asset_extra"), *_RUN_COLUMNS)
    .join_from(asset_event, asset)
    .outerjoin(dag_run, (run.dag_id == event.source_dag_id) & (run.run_id == event.source_run_id))
)


def _matching(wanted: RunFilter) -> list[ColumnElement[bool]]:
    lists = ((run.logical_date, wanted.logical_dates), (run.run_id, wanted.run_ids))
    return [run.dag_id == wanted.dag_id, *(column.in_(values) for column, values in lists if values is not None)]


def runs(database: Database, wanted: RunFilter) -> Iterator[list[RunSummary]]:
    for rows in pages_by_key(database, select(run.id, *_RUN_COLUMNS).where(*_matching(wanted)), [run.id]):
        yield [RunSummary(*row[1:]) for row in rows]


def version_ids(conn: Connection, wanted: RunFilter) -> Sequence[int]:
    return conn.scalars(select(run.version_id).where(*_matching(wanted)).distinct()).all()


def instances(database: Database, wanted: RunFilter, task_ids: Collection[str] | None) -> Iterator[list[SeenInstance]]:
    key = instance.run, instance.task_id, instance.map_index
    query = select(run.run_id, *key, instance.state)
    query = query.join_from(dag_run, task_instance, instance.run == run.id).where(*_matching(wanted))
    queries = [query] if task_ids is None else [query.where(instance.task_id.in_(some)) for some in chunks([*task_ids])]
    for query in queries:
        for rows in pages_by_key(database, query, key):
            yield [SeenInstance(run_id, *rest) for run_id, _, *rest in rows]


def count_reschedules(conn: Connection, attempt_id: int) -> int:
    """In the try that an attempt belongs to."""
    own = attempt.alias()
    same_try = [attempt.c[name] == own.c[name] for name in ("run", "task_id", "map_index", "try_number")]
    query = select(func.count()).where(own.c.id == attempt_id, *same_try)
    return conn.execute(query.where(attempt.c.state == TaskState.UP_FOR_RESCHEDULE)).scalar_one()


def find_asset(conn: Connection, ref: AssetRef) -> AssetSpec | None:
    query = select(*asset.c["name", "uri", "group", "extra"]).where(_is_asset(ref)).order_by(asset.c.id)
    row = conn.execute(query).first()
    return AssetSpec(row.name, row.uri, row.group, msgspec.json.decode(row.extra)) if row else None


def events(database: Database, wanted: EventFilter) -> Iterator[list[SeenEvent]]:
    if wanted.of.by == "alias":
        query = _EVENTS.join(asset_event_alias).where(asset_event_alias.c.alias == wanted.of.value)
    else:
        query = _EVENTS.where(_is_asset(wanted.of))
    query = query.where(event.at >= wanted.after) if wanted.after else query
    query = query.where(event.at <= wanted.before) if wanted.before else query
    return _pages(database, query, wanted.limit, ascending=wanted.ascending)


def triggering_events(database: Database, run_row: int) -> Iterator[list[SeenEvent]]:
    started = _EVENTS.join(run_event, run_event.c.event_id == event.id).where(run_event.c.run == run_row)
    return _pages(database, started, None, ascending=True)


def _is_asset(ref: AssetRef) -> ColumnElement[bool]:
    return (asset.c.uri if ref.by == "uri" else asset.c.name) == ref.value


def _pages(database: Database, query: Select[Any], limit: int | None, *, ascending: bool) -> Iterator[list[SeenEvent]]:
    left = sys.maxsize if limit is None else limit
    page = ordered = query.order_by(event.id if ascending else event.id.desc())
    while left > 0:
        with database.read() as conn:
            sizes = page.with_only_columns(
                event.id, size_of(conn, event.extra) + size_of(conn, asset.c.extra), maintain_column_froms=True
            )
            found = conn.execute(sizes.limit(min(left, EVENTS_ON_A_PAGE))).all()
            events = _seen(conn, page.limit(count_fitting(size for _, size in found))) if found else []
        if not events:
            return
        yield events
        left -= len(events)
        page = ordered.where(event.id > events[-1].id if ascending else event.id < events[-1].id)


def _seen(conn: Connection, query: Select[Any]) -> list[SeenEvent]:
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
        RunSummary(*row[-len(_RUN_COLUMNS) :]) if row.run_id else None,
    )
