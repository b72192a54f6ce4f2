"""Reading the snapshot of code that a run or an attempt had."""

from contextlib import closing
from dataclasses import dataclass
from importlib.util import decode_source

import msgspec

from rayflow.bundles.snapshots.manifests import manifest_name, read_content, read_manifest
from rayflow.model.access import Right, User
from rayflow.model.api import rest
from rayflow.model.dag_spec import DagHeader
from rayflow.operations.auth.ownership import sees_snapshot
from rayflow.operations.dags.catalog import find_snapshot
from rayflow.operations.lookups import missing, missing_dag
from rayflow.storage.files import Storage
from rayflow.store.db.database import Database
from rayflow.store.definitions import dags, versions


@dataclass
class CodeFiles:
    snapshot_id: str
    # The one that defines the DAG.
    dag_file: str
    # Those that the user may read.
    files: list[str]


def list_files(database: Database, storage: Storage, dag_id: str, snapshot_id: str, user: User) -> CodeFiles:
    """List the files of a snapshot that a user may read.

    Any user may read a DAG's file. The rest may hold credentials, so it is for those of its team who may
    download it all.
    """
    # Not the usual error, which names the storage.
    manifest = read_manifest(storage, snapshot_id) if storage.exists(manifest_name(snapshot_id)) else {}
    with database.read() as conn:
        dag = dags.launchable(conn, dag_id) or missing_dag(conn, dag_id)
        if is_seen := sees_snapshot(conn, user.reach, snapshot_id):
            headers = versions.headers(conn, dag_id, first=snapshot_id)
        else:
            # Otherwise a user could read any file of it, by giving that name to the file of a DAG of their own.
            current = dag.version_id if dag.snapshot_id == snapshot_id else None
            headers = versions.headers_with(conn, dag_id, snapshot_id, current)
        with closing(headers):
            files = (msgspec.json.decode(header, type=DagHeader).file for header in headers)
            dag_file = next((file for file in files if file in manifest), None)
    dag_file = dag_file or missing("snapshot", snapshot_id, f"DAG {dag_id!r}")
    return CodeFiles(snapshot_id, dag_file, sorted(manifest) if is_seen and user.has(Right.SUBMIT) else [dag_file])


def read_file(storage: Storage, code: CodeFiles, path: str, user: User) -> bytes:
    if path != code.dag_file:
        user.require(Right.SUBMIT)
    if path not in code.files:
        missing("file", path, f"what {user.username} may read of the snapshot")
    return read_content(storage, read_manifest(storage, code.snapshot_id)[path].digest)


def read_source(database: Database, storage: Storage, dag_id: str, number: int | None) -> tuple[rest.DagVersion, str]:
    """Return a version of a DAG and the text of its file. With no number, that is the file as new runs get it."""
    with database.read() as conn:
        version, snapshot_id = find_snapshot(conn, dag_id, number)
        file = versions.get_spec(conn, version.id.int).header.file
    entry = read_manifest(storage, snapshot_id).get(file) or missing("file", file)
    return version, decode_source(read_content(storage, entry.digest))
