"""The versions that imported runs are shown with: their DAGs as Airflow stored them, and the text of their files."""

import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from cachetools import LRUCache, cached
from msgspec.structs import replace

from rayflow.airflow_import.report import Finding, Report
from rayflow.airflow_import.serialized_dags import MALFORMED, MAPPED, Translated, translate, without_tasks
from rayflow.bundles.snapshots.manifests import entry_of, pin_snapshot, write_contents, write_manifest
from rayflow.model.dag_spec import DEFAULT_POOL, UNMAPPED, DagSpec, TaskSpec
from rayflow.operations.dags.shipping import digest_of
from rayflow.storage.files import Storage
from rayflow.store import imports
from rayflow.store.airflow import definitions
from rayflow.store.airflow.definitions import AirflowDag
from rayflow.store.airflow.runs import Head, Page
from rayflow.store.airflow.source import Source
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import dags, versions

NO_CODE = "# Airflow had not kept the text of this file.\n"
# What is remembered of the DAGs, in tasks. So much of their code counts as one.
CACHED_TASKS, CHARACTERS_IN_A_TASK = 30_000, 1000
CACHED_VERSIONS = 4096


class Definition(NamedTuple):
    """A version of a DAG in Airflow."""

    translated: Translated
    source_code: str
    stored_at: datetime
    # False if Airflow has none, or none that can be read.
    is_known: bool = True


class Version(NamedTuple):
    id: int
    snapshot_id: str


def read_definition(source: Source, dag: AirflowDag, version: str | None, report: Report) -> Definition:
    """Read one of a DAG's versions or, for None or one that is gone, the latest."""
    try:
        if found := definitions.serialized(source, dag, version) or definitions.serialized(source, dag, None):
            return Definition(translate(found.text, dag, source.release), found.source_code or NO_CODE, found.stored_at)
    except (*MALFORMED, zlib.error):
        report.note(Finding.UNREADABLE, f"the serialized DAG {dag.dag_id}")
    return Definition(Translated(without_tasks(dag, source.release)), NO_CODE, datetime.now(UTC), is_known=False)


class Versions:
    def __init__(
        self,
        source: Source,
        theirs: Mapping[str, AirflowDag],
        conn: Connection,
        storage: Storage,
        teams: Mapping[str, str | None],
        report: Report,
    ) -> None:
        """`teams` has the DAGs that exist here."""
        self._source, self._dags, self._conn, self._storage = source, theirs, conn, storage
        self._teams, self._report = teams, report
        self._definition = cached(LRUCache(CACHED_TASKS, _size_of))(self._read)
        self._version = lru_cache(CACHED_VERSIONS)(self._find_or_add)
        self._snapshot = lru_cache(16)(self._store_code)

    def add_missing_dags(self) -> None:
        """Add the DAGs whose files have not been read here. They are stale until they are, and keep their ids."""
        for dag_id in self._dags:
            if dag_id not in self._teams:
                file = self._definition(dag_id, None).translated.spec.header.file
                dags.add_dag(self._conn, dag_id, file, is_paused=True)
                imports.set_version(self._conn, dag_id, self._version(dag_id, None, ()).id)

    def of_runs(self, page: Page, heads: Sequence[Head]) -> dict[int, Version]:
        """Return each run's version. Airflow 2 keeps only a DAG's latest, so a run may have tasks that this lacks."""
        tasks = {dag_id: list(rows) for dag_id, rows in groupby(sorted(page.tasks(), key=_dag_of), _dag_of)}
        lacking: dict[tuple[str, str | None], dict[str, TaskSpec]] = {}
        found = {}
        for head in heads:
            if (key := (head.dag_id, head.version)) not in lacking:
                declared = {task.task_id for task in self._definition(*key).translated.spec.tasks}
                rows = (row for row in tasks.get(head.dag_id, ()) if row.task_id not in declared)
                lacking[key] = {row.task_id: _former_task(row) for row in rows}
        if former_ids := {task_id for former in lacking.values() for task_id in former}:
            keys = {head.id: (head.dag_id, head.version) for head in heads}
            for run, own in groupby(page.task_ids(former_ids), lambda row: row.id):
                former = lacking[keys[run]]
                added = tuple(former[name] for name in sorted(row.task_id for row in own) if name in former)
                found[run] = self._version(*keys[run], added)
        return {head.id: found.get(head.id) or self._version(head.dag_id, head.version, ()) for head in heads}

    def _read(self, dag_id: str, version: str | None) -> Definition:
        return read_definition(self._source, self._dags[dag_id], version, self._report)

    def _find_or_add(self, dag_id: str, version: str | None, former: tuple[TaskSpec, ...]) -> Version:
        conn, definition = self._conn, self._definition(dag_id, version)
        spec: DagSpec = definition.translated.spec
        snapshot_id = self._snapshot(spec.header.file, definition.source_code)
        spec = replace(spec, tasks=spec.tasks + former, code_digest=snapshot_id)
        if (found := imports.version_with(conn, dag_id, digest := imports.IMPORTED + digest_of(spec))) is None:
            number, team = versions.next_version_number(conn, dag_id), self._teams.get(dag_id)
            found = versions.add_version(
                conn, spec, number, digest, snapshot_id, definition.stored_at, is_latest=number == 1, team=team
            )
            if not definition.is_known:
                imports.set_version(conn, dag_id, found)
        return Version(found, snapshot_id)

    def _store_code(self, file: str, source_code: str) -> str:
        content = source_code.encode(errors="replace")
        files = {file: entry_of(content)}
        pin_snapshot(self._storage, files)
        write_contents(self._storage, [files[file].digest], lambda _: content)
        return write_manifest(self._storage, files)


def _size_of(definition: Definition) -> int:
    return 1 + len(definition.translated.spec.tasks) + len(definition.source_code) // CHARACTERS_IN_A_TASK


def _dag_of(row: Record) -> str:
    dag_id: str = row.dag_id
    return dag_id


def _former_task(row: Record) -> TaskSpec:
    """Describe a task by what its instances say of it."""
    return TaskSpec(
        row.task_id,
        row.operator or "Unknown",
        expansion=None if row.map_index == UNMAPPED else MAPPED,
        queue=row.queue or "default",
        pool=row.pool or DEFAULT_POOL,
    )
