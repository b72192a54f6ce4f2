"""Reading serialized DAGs. A version never changes, so each process decodes it once."""

import threading

import msgspec
from cachetools import LRUCache
from sqlalchemy import Connection, ScalarResult, bindparam, select, update

from rayflow.model.dag_spec import DagSpec
from rayflow.store.db.schema import dag_version

CACHED_VERSIONS = 512
# Of their JSON, which takes a few times as much once it is decoded.
CACHED_BYTES = 32 << 20

_SPEC = select(dag_version.c.spec).where(dag_version.c.id == bindparam("id"))
_cache = LRUCache[tuple[object, int], tuple[DagSpec, int]](CACHED_BYTES, getsizeof=lambda entry: entry[1])
_lock = threading.Lock()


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
    """Those of a DAG's versions whose watchers' arguments are not sealed, by id."""
    header = dag_version.c.header
    query = select(dag_version.c.id, dag_version.c.spec).where(
        dag_version.c.dag_id == dag_id,
        header.contains('"watchers":'),
        ~header.contains(r"\"sealed\":", autoescape=True),
    )
    return {row.id: msgspec.json.decode(row.spec, type=DagSpec) for row in conn.execute(query)}


def rewrite(conn: Connection, version_id: int, spec: DagSpec) -> None:
    """Only for another spelling of the same version, since processes keep the one that they have read."""
    texts = {"spec": msgspec.json.encode(spec).decode(), "header": msgspec.json.encode(spec.header).decode()}
    conn.execute(update(dag_version).where(dag_version.c.id == version_id).values(texts))


def headers(conn: Connection, dag_id: str, *, first: str) -> ScalarResult[str]:
    """As JSON, newest first, but those of the versions that were made from the snapshot `first` before all others."""
    version = dag_version.c
    order = (version.snapshot_id == first).desc(), version.number.desc()
    return conn.scalars(select(version.header).where(version.dag_id == dag_id).order_by(*order))
