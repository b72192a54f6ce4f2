"""An Airflow's assets, or datasets as Airflow 2 calls them, with their events and what waits in their queues."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from sqlalchemy import func, select

from rayflow.store.airflow.source import Source
from rayflow.store.db.dialects import among
from rayflow.store.db.paging import Record

# An event's extra can be of any size.
EVENTS_AT_ONCE = 1000


def assets(source: Source) -> Iterator[Record]:
    """Yield the assets, newest first: of several with one name, that is the one which DAGs declare."""
    asset = source.tables.asset.c
    query = select(
        *asset["id", "name", "uri", "group"],
        source.raw(asset.extra).label("extra"),
        source.stamp(asset.created_at).label("created_at"),
    )
    return chain.from_iterable(source.batches(query.order_by(asset.id.desc())))


def events(source: Source) -> Iterator[Sequence[Record]]:
    event = source.tables.asset_event.c
    query = select(
        *event["id", "asset_id", "source_dag_id", "source_run_id", "source_task_id", "source_map_index"],
        source.raw(event.extra).label("extra"),
        source.stamp(event.timestamp).label("at"),
    )
    return source.batches(query.order_by(event.id), EVENTS_AT_ONCE)


def aliases(source: Source, first: int, last: int) -> Sequence[Record]:
    """Return the event id and the name of the aliases that a range of events came through."""
    alias = source.tables.event_alias
    return [] if alias is None else source.all(select(alias).where(alias.c.event_id.between(first, last)).distinct())


def consumers(source: Source, event_ids: Collection[int]) -> set[tuple[int, str]]:
    """Return which DAGs Airflow has started for these events, as pairs of an event's id and a DAG's."""
    link, run = source.tables.run_event, source.tables.run
    query = select(link.c.event_id, run.c.dag_id).join_from(link, run, run.c.id == link.c.dag_run_id)
    return {
        (event, dag_id) for event, dag_id in source.all(query.where(among(source.conn, link.c.event_id, event_ids)))
    }


def queued(source: Source) -> Iterator[Sequence[Record]]:
    """Yield the events that have yet to start a run of a DAG, each with that DAG's id.

    Airflow's queue has only when an asset was put on it. That was for its last event until then.
    """
    queue, event = source.tables.asset_queue, source.tables.asset_event
    earlier = event.alias()
    first = select(func.max(earlier.c.timestamp)).where(
        earlier.c.asset_id == queue.c.asset_id, earlier.c.timestamp <= queue.c.created_at
    )
    since = func.min(func.coalesce(first.scalar_subquery(), queue.c.created_at)).label("since")
    waiting = select(*queue.c["dag_id", "asset_id"], since).group_by(*queue.c["dag_id", "asset_id"]).subquery()
    is_waiting = (event.c.asset_id == waiting.c.asset_id) & (event.c.timestamp >= waiting.c.since)
    query = select(waiting.c.dag_id, *event.c["id", "asset_id"], source.stamp(event.c.timestamp).label("at"))
    return source.batches(query.join_from(waiting, event, is_waiting))


def states(source: Source) -> Sequence[Record]:
    """Return the asset's name, the key and the JSON of each entry of the assets' state stores."""
    state, asset = source.tables.asset_state, source.tables.asset
    if state is None:
        return []
    query = select(asset.c.name, state.c.key, state.c.value).join_from(state, asset, asset.c.id == state.c.asset_id)
    return source.all(query.order_by(asset.c.id))
