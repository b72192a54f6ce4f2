"""DAGs, their versions and the files that define them."""

from collections.abc import Collection, Iterable
from datetime import datetime

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, case, delete, func, insert, select, update

from rayflow.model.bundles import DAG_FOLDER, GitState, file_key, split_key
from rayflow.model.dag_spec import DagSpec
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.schema import dag, dag_file, dag_label, dag_version


class Registration(Struct, frozen=True):
    """A DAG and its latest version."""

    dag_id: str
    file: str
    is_stale: bool
    version_id: int
    is_paused: bool
    digest: str
    created_at: datetime


class Launchable(Struct, frozen=True):
    """What a new run of a DAG would be made from."""

    file: str
    is_stale: bool
    version_id: int
    # None when the file is gone.
    snapshot_id: str | None
    error: str | None


class Provenance(Struct, frozen=True):
    """Where a version came from, if from the Python client."""

    author: str | None = None
    # It was sent for one run, and not deployed.
    is_submission: bool = False
    git: GitState | None = None


# What a DAG's new runs execute, from `dag_file` and its latest `dag_version`. A large file's DAGs are saved in parts
# and the file last, and meanwhile each new version goes with the code that it came from.
CURRENT_SNAPSHOT = case(
    (dag_version.c.created_at > dag_file.c.parsed_at, dag_version.c.snapshot_id), else_=dag_file.c.snapshot_id
).label("snapshot_id")

_LAUNCHABLE = (
    select(dag.c.file, dag.c.is_stale, dag.c.version_id, CURRENT_SNAPSHOT, dag_file.c.error)
    .outerjoin_from(dag, dag_file, dag_file.c.file == dag.c.file)
    .outerjoin(dag_version, dag_version.c.id == dag.c.version_id)
)


def launchable(conn: Connection, dag_id: str) -> Launchable | None:
    row = conn.execute(_LAUNCHABLE.where(dag.c.dag_id == dag_id)).first()
    return Launchable(*row) if row else None


def registrations(conn: Connection, dag_ids: Collection[str]) -> dict[str, Registration]:
    version = dag_version.c
    query = (
        select(
            dag.c.dag_id, dag.c.file, dag.c.is_stale, version.id, dag.c.is_paused, version.digest, version.created_at
        )
        .join(dag_version, version.id == dag.c.version_id)
        .where(dag.c.dag_id.in_(dag_ids))
    )
    return {row.dag_id: Registration(*row) for row in conn.execute(query)}


def provenance_of(conn: Connection, version_id: int) -> Provenance:
    version = dag_version.c
    author, is_submission = conn.execute(
        select(version.author, version.is_submission).where(version.id == version_id)
    ).one()
    return Provenance(author, bool(is_submission))


def latest_submission(conn: Connection, dag_id: str, author: str) -> tuple[int, str] | None:
    """Its version's id and its snapshot."""
    version = dag_version.c
    own = select(version.id, version.snapshot_id).where(version.dag_id == dag_id, version.author == author)
    found = conn.execute(own.where(version.is_submission).order_by(version.number.desc()).limit(1)).first()
    return (found.id, found.snapshot_id) if found else None


def add_dag(conn: Connection, dag_id: str, file: str, *, is_paused: bool) -> None:
    """It must get its first version in the same transaction."""
    conn.execute(
        insert(dag), {"dag_id": dag_id, "file": file, "version_id": 0, "is_paused": is_paused, "is_stale": True}
    )


def next_version_number(conn: Connection, dag_id: str) -> int:
    """It holds until the transaction ends."""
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
) -> int:
    header = spec.header
    version: dict[str, object] = {
        "dag_id": header.dag_id,
        "number": number,
        "digest": digest,
        "spec": msgspec.json.encode(spec).decode(),
        "header": msgspec.json.encode(header).decode(),
        "snapshot_id": snapshot_id,
        "created_at": now,
    }
    if provenance:
        version |= {"author": provenance.author, "is_submission": provenance.is_submission}
    if provenance and provenance.git:
        version |= {"git_commit": provenance.git.commit, "git_dirty": provenance.git.is_dirty}
    if is_latest:
        conn.execute(delete(dag_label).where(dag_label.c.dag_id == header.dag_id))
    if is_latest and (labels := {("tag", tag) for tag in header.tags} | {("owner", owner) for owner in header.owners}):
        conn.execute(insert(dag_label), [{"dag_id": header.dag_id, "kind": k, "name": name} for k, name in labels])
    version_id: int = conn.execute(insert(dag_version).returning(dag_version.c.id), version).scalar_one()
    return version_id


def activate(conn: Connection, dag_id: str, file: str, version_id: int) -> None:
    conn.execute(update(dag).where(dag.c.dag_id == dag_id).values(file=file, version_id=version_id, is_stale=False))
    outbox.send(conn, outbox.Subject.DAG, [dag_id])


def set_paused(conn: Connection, dag_id: str, is_paused: bool) -> bool:
    """False if there is no such DAG."""
    found = conn.scalars(update(dag).where(dag.c.dag_id == dag_id).values(is_paused=is_paused).returning(dag.c.dag_id))
    outbox.send(conn, outbox.Subject.DAG, dag_ids := found.all())
    return bool(dag_ids)


def begin_file(conn: Connection, file: str, snapshot_id: str, now: datetime) -> None:
    """Before the first part of its DAGs. A file that is new or was broken has no code yet for them to run."""
    if not conn.scalar(select(dag.c.dag_id).where(dag.c.file == file, ~dag.c.is_stale).limit(1)):
        record_file(conn, file, snapshot_id, None, (), now)


def record_file(
    conn: Connection, file: str, snapshot_id: str, error: str | None, dag_ids: Collection[str], now: datetime
) -> None:
    """Any other DAG that the file used to define becomes stale."""
    values = {"snapshot_id": snapshot_id, "parsed_at": now, "error": error}
    statement = dialects.insert(conn, dag_file).on_conflict_do_update(index_elements=[dag_file.c.file], set_=values)
    conn.execute(statement, {"file": file, **values})
    if gone := set(conn.scalars(select(dag.c.dag_id).where(dag.c.file == file, ~dag.c.is_stale))).difference(dag_ids):
        _make_stale(conn, dag.c.file == file, dag.c.dag_id.in_(gone))


def bundles_with_files(conn: Connection) -> set[str]:
    return {split_key(file)[0] for file in conn.scalars(select(dag_file.c.file))}


def keep_only_files(conn: Connection, bundle: str, files: Iterable[str]) -> None:
    remove_files(conn, set(conn.scalars(select(dag_file.c.file).where(_is_in(bundle)))).difference(files))


def remove_files(conn: Connection, files: Collection[str]) -> None:
    if files:
        conn.execute(delete(dag_file).where(dag_file.c.file.in_(files)))
        _make_stale(conn, dag.c.file.in_(files))


def move_to_snapshot(conn: Connection, bundle: str, snapshot_id: str, *, but: Collection[str]) -> None:
    conn.execute(update(dag_file).where(_is_in(bundle), dag_file.c.file.not_in(but)).values(snapshot_id=snapshot_id))


def _is_in(bundle: str) -> ColumnElement[bool]:
    return in_bundle(dag_file.c.file, bundle)


def in_bundle(file: ColumnElement[str], bundle: str) -> ColumnElement[bool]:
    # Not LIKE, which in SQLite ignores case.
    prefix = file_key(bundle, "") or "@"
    matches = func.substr(file, 1, len(prefix)) == prefix
    return ~matches if bundle == DAG_FOLDER else matches


def _make_stale(conn: Connection, *conditions: ColumnElement[bool]) -> None:
    statement = update(dag).where(~dag.c.is_stale, *conditions).values(is_stale=True).returning(dag.c.dag_id)
    outbox.send(conn, outbox.Subject.DAG, conn.scalars(statement).all())
