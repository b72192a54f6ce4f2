"""The asset events that wait to start a run of a DAG."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select

from rayflow.model.access import Reach
from rayflow.model.assets import AssetCondition, is_met
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record, owned
from rayflow.store.db.schema import asset_event, asset_queue, dag, run_event

event = asset_event.c


def has_enough_queued(conn: Connection, dag_id: str, condition: AssetCondition) -> bool:
    keys = select(asset_queue.c.key).where(asset_queue.c.dag_id == dag_id)
    return is_met(condition, set(conn.scalars(keys.distinct())))


def event_ids(conn: Connection, dag_id: str, most: int | None = None) -> Sequence[int]:
    return conn.scalars(
        select(asset_queue.c.event_id).where(asset_queue.c.dag_id == dag_id).distinct().limit(most)
    ).all()


def consume(conn: Connection, dag_id: str, run: int, event_ids: Sequence[int]) -> None:
    """Move queued events to the run that they have started."""
    conn.execute(insert(run_event), [{"run": run, "event_id": event_id} for event_id in event_ids])
    for some in chunks(event_ids):
        conn.execute(delete(asset_queue).where(asset_queue.c.dag_id == dag_id, asset_queue.c.event_id.in_(some)))


def list_queued(
    conn: Connection, dag_id: str | None, asset_id: int | None, before: datetime | None
) -> Sequence[Record]:
    """Return one row for each DAG and asset that has queued events, with the time of the first."""
    groups = (dag.c.dag_id, event.asset_id, dag.c.version_id)
    query = select(*groups, func.min(event.at).label("at")).select_from(asset_queue.join(dag).join(asset_event))
    return conn.execute(query.where(*_matching(dag_id, asset_id, before)).group_by(*groups).order_by(*groups)).all()


def unqueue(conn: Connection, reach: Reach, dag_id: str | None, asset_id: int | None, before: datetime | None) -> bool:
    """Remove the queued events of a team's DAGs, and return whether there were any."""
    is_own = asset_queue.c.dag_id.in_(select(dag.c.dag_id).where(owned(dag.c.team, reach)))
    return bool(conn.execute(delete(asset_queue).where(is_own, *_matching(dag_id, asset_id, before))).rowcount)


def _matching(dag_id: str | None, asset_id: int | None, before: datetime | None) -> list[ColumnElement[bool]]:
    own = asset_event.alias()
    events = select(own.c.id).where(own.c.id == asset_queue.c.event_id).correlate(asset_queue)
    if asset_id is not None:
        events = events.where(own.c.asset_id == asset_id)
    if before is not None:
        events = events.where(own.c.at < before)
    conditions: list[ColumnElement[bool]] = [events.exists()]
    if dag_id is not None:
        conditions.append(asset_queue.c.dag_id == dag_id)
    return conditions
