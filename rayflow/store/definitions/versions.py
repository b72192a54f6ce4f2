"""The versions of DAGs, each a serialized DAG. A version never changes, so each process decodes it once."""

import threading
from collections.abc import Sequence
from datetime import datetime

import msgspec
from cachetools import LRUCache
from sqlalchemy import Connection, ScalarResult, bindparam, delete, func, insert, select, update

from rayflow.model.api.selection import Selection
from rayflow.model.bundles import Provenance
from rayflow.model.dag_spec import DagSpec
from rayflow.store.db.paging import Fields, Page, Record, fetch_page
from rayflow.store.db.schema import dag, dag_label, dag_run, dag_version

version = dag_version.c

CACHED_VERSIONS = 512
# Of their JSON, which takes a few times as much once it is decoded.
CACHED_BYTES = 32 << 20

_SPEC = select(dag_version.c.spec).where(dag_version.c.id == bindparam("id"))
_cache = LRUCache[tuple[object, int], tuple[DagSpec, int]](CACHED_BYTES, getsizeof=lambda entry: entry[1])
_lock = threading.Lock()
_OWNER = dag.alias("owner")
# What a reply says of a version, wherever one is joined.
VERSION_COLUMNS = (
    dag_version.c.number.label("version_number"),
    dag_version.c.created_at.label("version_created_at"),
    dag_version.c.snapshot_id.label("version_snapshot_id"),
    dag_version.c.author,
    select(_OWNER.c.file).where(_OWNER.c.dag_id == dag_version.c.dag_id).scalar_subquery().label("version_file"),
)
_FIELDS: Fields = {
    "id": version.id,
    "dag_id": version.dag_id,
    "version_number": version.number,
    "bundle_version": version.snapshot_id,
    "created_at": version.created_at,
}


def get_spec(conn: Connection, version_id: int) -> DagSpec:
    # Each engine has a dialect of its own, which unlike its URL costs nothing to hash.
    key = (conn.dialect, version_id)
    with _lock:
        if entry := _cache.get(key):
            return entry[0]
    stored = conn.execute(_SPEC, {"id": version_id}).scalar_one()
    spec = msgspec.json.decode(stored, type=DagSpec)
    with _lock:
        _cache[key] = spec, min(max(len(stored), CACHED_BYTES // CACHED_VERSIONS), CACHED_BYTES)
    return spec


def with_plain_watchers(conn: Connection, dag_id: str) -> dict[int, DagSpec]:
    """Return those of a DAG's versions whose watchers' arguments are not sealed, by id."""
    header = dag_version.c.header
    query = select(dag_version.c.id, dag_version.c.spec).where(
        dag_version.c.dag_id == dag_id,
        header.contains('"watchers":'),
        ~header.contains(r"\"sealed\":", autoescape=True),
    )
    return {row.id: msgspec.json.decode(row.spec, type=DagSpec) for row in conn.execute(query)}


def rewrite(conn: Connection, version_id: int, spec: DagSpec) -> None:
    """Store another spelling of a version. Its meaning must not change, since processes keep what they have read."""
    texts = {"spec": msgspec.json.encode(spec).decode(), "header": msgspec.json.encode(spec.header).decode()}
    conn.execute(update(dag_version).where(dag_version.c.id == version_id).values(texts))


def headers(conn: Connection, dag_id: str, *, first: str) -> ScalarResult[str]:
    """Return the headers of a DAG's versions as JSON: those made from the snapshot `first`, then the rest, newest
    first.
    """
    order = (version.snapshot_id == first).desc(), version.number.desc()
    return conn.scalars(select(version.header).where(version.dag_id == dag_id).order_by(*order))


def headers_with(conn: Connection, dag_id: str, snapshot_id: str, current: int | None) -> ScalarResult[str]:
    """Return the headers of the versions that were made from a snapshot or have run with it, and that of `current`."""
    of_runs = select(dag_run.c.version_id).where(dag_run.c.dag_id == dag_id, dag_run.c.snapshot_id == snapshot_id)
    has_had_it = (version.snapshot_id == snapshot_id) | (version.id == current) | version.id.in_(of_runs)
    return conn.scalars(select(version.header).where(version.dag_id == dag_id, has_had_it))


def provenance_of(conn: Connection, version_id: int) -> Provenance:
    author, is_submission = conn.execute(
        select(version.author, version.is_submission).where(version.id == version_id)
    ).one()
    return Provenance(author, bool(is_submission))


def latest_submission(conn: Connection, dag_id: str, team: str | None, author: str | None = None) -> Record | None:
    """Return the version id, the snapshot and the team of a team's latest submission of a DAG, or an author's in it."""
    query = select(version.id.label("version_id"), version.snapshot_id, version.team)
    query = query.where(version.dag_id == dag_id, version.is_submission, version.team == team)
    if author:
        query = query.where(version.author == author)
    return conn.execute(query.order_by(version.number.desc()).limit(1)).first()


def next_version_number(conn: Connection, dag_id: str) -> int:
    """Lock a DAG and return the number of its next version."""
    conn.execute(select(dag.c.dag_id).where(dag.c.dag_id == dag_id).with_for_update(key_share=True))
    return (conn.scalar(select(func.max(dag_version.c.number)).where(dag_version.c.dag_id == dag_id)) or 0) + 1


def add_version(
    conn: Connection,
    spec: DagSpec,
    number: int,
    digest: str,
    snapshot_id: str,
    now: datetime,
    provenance: Provenance | None = None,
    *,
    is_latest: bool = True,
    team: str | None = None,
) -> int:
    header = spec.header
    row: dict[str, object] = {
        "dag_id": header.dag_id,
        "number": number,
        "digest": digest,
        "spec": msgspec.json.encode(spec).decode(),
        "header": msgspec.json.encode(header).decode(),
        "snapshot_id": snapshot_id,
        "created_at": now,
        "team": team,
    }
    if provenance:
        row |= {"author": provenance.author, "is_submission": provenance.is_submission}
    if provenance and provenance.git:
        row |= {"git_commit": provenance.git.commit, "git_dirty": provenance.git.is_dirty}
    if is_latest:
        conn.execute(delete(dag_label).where(dag_label.c.dag_id == header.dag_id))
    if is_latest and (labels := {("tag", tag) for tag in header.tags} | {("owner", owner) for owner in header.owners}):
        conn.execute(insert(dag_label), [{"dag_id": header.dag_id, "kind": k, "name": name} for k, name in labels])
    version_id: int = conn.execute(insert(dag_version).returning(dag_version.c.id), row).scalar_one()
    return version_id


def list_versions(conn: Connection, selection: Selection) -> Page:
    query = select(version.id.label("version_id"), version.dag_id, *VERSION_COLUMNS)
    return fetch_page(conn, query, selection, _FIELDS, [version.id])


def versions_with_runs(conn: Connection, dag_id: str | None) -> Sequence[int]:
    query = select(dag_run.c.version_id).distinct()
    if dag_id:
        query = query.where(dag_run.c.dag_id == dag_id)
    return conn.scalars(query).all()
