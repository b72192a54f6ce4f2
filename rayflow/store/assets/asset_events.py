"""Recording the events of assets, and handing them to the DAGs that are scheduled on them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

import msgspec
from sqlalchemy import Connection, delete, insert, select

from rayflow.model.assets import AssetCondition, AssetLike, AssetSpec, AssetUpdate, EventSource, is_met
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import asset, asset_event, asset_event_alias, asset_link, asset_queue, dag, run_event


def find_or_add(conn: Connection, wanted: AssetLike, now: datetime) -> Record:
    """An asset that nothing has declared comes into being with its first event."""
    spec = wanted if isinstance(wanted, AssetSpec) else AssetSpec(wanted.value, wanted.value)
    named = asset.c.name == spec.name
    query = select(asset).order_by(asset.c.id)
    if found := conn.execute(query.where(named if wanted.key == spec.key else asset.c.uri == spec.uri)).first():
        return found
    extra = msgspec.json.encode(spec.extra).decode()
    row = {"name": spec.name, "uri": spec.uri, "group": spec.group, "extra": extra, "created_at": now}
    conn.execute(dialects.insert(conn, asset).on_conflict_do_nothing(), row)
    return conn.execute(query.where(named)).one()


def record(conn: Connection, updates: Sequence[tuple[AssetUpdate, EventSource]], now: datetime) -> Sequence[int]:
    """Return the events' ids. As in Airflow, a DAG misses the events that come while it is paused."""
    distinct = {update.asset.key: update.asset for update, _ in updates}
    assets = {key: find_or_add(conn, wanted, now) for key, wanted in distinct.items()}
    rows = [
        {"asset_id": assets[update.asset.key].id, "extra": update.extra, "at": now}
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


def has_enough_queued(conn: Connection, dag_id: str, condition: AssetCondition) -> bool:
    keys = select(asset_queue.c.key).where(asset_queue.c.dag_id == dag_id)
    return is_met(condition, set(conn.scalars(keys.distinct())))


def queued(conn: Connection, dag_id: str, most: int | None = None) -> Sequence[int]:
    return conn.scalars(
        select(asset_queue.c.event_id).where(asset_queue.c.dag_id == dag_id).distinct().limit(most)
    ).all()


def consume(conn: Connection, dag_id: str, run: int, event_ids: Sequence[int]) -> None:
    conn.execute(insert(run_event), [{"run": run, "event_id": event_id} for event_id in event_ids])
    for some in chunks(event_ids):
        conn.execute(delete(asset_queue).where(asset_queue.c.dag_id == dag_id, asset_queue.c.event_id.in_(some)))
