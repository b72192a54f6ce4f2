"""Reading artifacts from storage."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.records import StoredArtifact, Table, artifact_path, script_path
from rayflow.operations.experiments import records
from rayflow.operations.lookups import InstanceName, find_instance
from rayflow.storage.files import Storage
from rayflow.store.db.database import Connection

PIECE_BYTES = 256 << 10
MOST_SUGGESTED = 20


class Found(NamedTuple):
    name: str
    attempt_id: int
    stored: StoredArtifact


def find(conn: Connection, instance: InstanceName, name: str, try_number: int | None = None) -> Found:
    known = records.of_instance(conn, find_instance(conn, *instance), try_number).artifacts
    if name not in known:
        others = ", ".join(map(repr, list(known)[:MOST_SUGGESTED])) or "none"
        raise NotFoundError(f"The task {instance.task_id!r} has no artifact {name!r}. It has {others}.")
    return Found(name, *known[name])


def contents(storage: Storage, artifact: Found) -> Iterator[bytes]:
    return _pieces(storage, artifact, artifact_path(artifact.attempt_id, artifact.stored.file))


def script(storage: Storage, artifact: Found) -> Iterator[bytes]:
    return _pieces(storage, artifact, script_path(artifact.stored.script)) if artifact.stored.script else iter(())


def table(storage: Storage, artifact: Found) -> Table:
    try:
        return msgspec.json.decode(b"".join(contents(storage, artifact)), type=Table)
    except msgspec.DecodeError:
        raise InvalidError(f"The artifact {artifact.name!r} is not a table") from None


def _pieces(storage: Storage, artifact: Found, path: str) -> Iterator[bytes]:
    try:
        file = storage.open(path)
    except FileNotFoundError:
        raise NotFoundError(f"The artifact {artifact.name!r} is no longer in storage") from None
    with file:
        yield from iter(partial(file.read, PIECE_BYTES), b"")
