"""Registering the assets that a DAG's latest version declares, and how it uses them."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec
from sqlalchemy import Connection, delete, insert, select, update

from rayflow.model.assets import AssetLike, AssetSpec, leaves_of
from rayflow.model.dag_spec import DagSpec
from rayflow.store.assets import asset_catalog
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import asset, asset_link, asset_queue, dag, dag_version

link = asset_link.c


def uses_in(spec: DagSpec) -> Iterator[tuple[str, str, AssetLike]]:
    """Yield the role, the task id and the asset of each use that a DAG makes of one. Outlets come last."""
    if condition := spec.header.schedule.assets:
        yield from (("schedule", "", leaf) for leaf in leaves_of(condition))
    yield from (("inlet", task.task_id, used) for task in spec.tasks for used in task.inlets)
    yield from (("outlet", task.task_id, used) for task in spec.tasks for used in task.outlets)


def register(conn: Connection, spec: DagSpec, now: datetime) -> None:
    """Replace a DAG's links with those of its new version, and drop the queued events that it no longer awaits."""
    dag_id, uses = spec.header.dag_id, list(uses_in(spec))
    had_links = conn.execute(delete(asset_link).where(link.dag_id == dag_id)).rowcount
    declared: dict[str, dict[str, str]] = {}
    for _, _, used in uses:
        if isinstance(used, AssetSpec):
            declared[used.name] = declared.get(used.name, {}) | _details(used)
    for name, details in sorted(declared.items()):
        _declare(conn, AssetSpec(name, name), details, now)
    if links := {(role, task_id, used.key) for role, task_id, used in uses}:
        conn.execute(insert(asset_link), [{"dag_id": dag_id, "role": r, "task_id": t, "key": k} for r, t, k in links])
    if had_links:
        awaited = select(link.key).where(link.dag_id == dag_id, link.role == "schedule")
        conn.execute(delete(asset_queue).where(asset_queue.c.dag_id == dag_id, asset_queue.c.key.not_in(awaited)))


def _declare(conn: Connection, bare: AssetSpec, details: dict[str, str], now: datetime) -> None:
    """Insert or update a declared asset. A DAG that only names it leaves alone what another DAG says of it."""
    stored = asset_catalog.find_or_add(conn, bare, now)
    is_shared = conn.scalar(select(link.dag_id).where(link.key == bare.key).limit(1))
    wanted = details if is_shared else _columns(bare) | details
    if any(getattr(stored, name) != value for name, value in wanted.items()):
        conn.execute(update(asset).where(asset.c.id == stored.id).values(wanted))


def _details(spec: AssetSpec) -> dict[str, str]:
    """What a declaration says beyond the name."""
    return dict(_columns(spec).items() - _columns(AssetSpec(spec.name, spec.name)).items())


def _columns(spec: AssetSpec) -> dict[str, str]:
    return {"uri": spec.uri, "group": spec.group, "extra": msgspec.json.encode(spec.extra).decode()}


def links_to(conn: Connection, keys: Sequence[str]) -> list[Record]:
    """Return the links of active DAGs to some asset keys, each with the version that made it."""
    query = select(asset_link, dag.c.version_id, dag.c.team, dag_version.c.created_at).join_from(asset_link, dag)
    query = query.join(dag_version, dag_version.c.id == dag.c.version_id).where(~dag.c.is_stale)
    ordered = query.order_by(link.dag_id, link.task_id)
    return [row for some in chunks(keys) for row in conn.execute(ordered.where(link.key.in_(some)))]
