"""The steps of an import, and of a look at what one would do."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from sqlalchemy.exc import IntegrityError

from rayflow.airflow_import import assets, dry_run, keys
from rayflow.airflow_import.entries import Entries, Entry, read_entries, secrets_of
from rayflow.airflow_import.handover import Handover, has_moved, is_scheduler_running
from rayflow.airflow_import.history import HistoryWriter
from rayflow.airflow_import.logs import LogCopier, checked_folder
from rayflow.airflow_import.report import Finding, Progress, Report
from rayflow.airflow_import.run_selection import RunSelection
from rayflow.airflow_import.versions import Versions
from rayflow.model.access import ADMIN, Action
from rayflow.model.errors import UnavailableError
from rayflow.operations.auth import audit
from rayflow.operations.maintenance.storage_gc import claim_storage
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import SealingStorage
from rayflow.store import imports
from rayflow.store.airflow import definitions, runs
from rayflow.store.airflow.connecting import AirflowDatabase
from rayflow.store.airflow.definitions import AirflowDag
from rayflow.store.airflow.source import Source
from rayflow.store.coordination import heartbeats
from rayflow.store.db import bulk, dialects, schema
from rayflow.store.db.database import OUTAGES, Connection, Database, existing_database, open_database
from rayflow.store.db.paging import Record
from rayflow.store.definitions import airflow_releases

# After so many, the planner's statistics are too far off to wait for.
MANY_INSTANCES = 10_000


class AirflowImport:
    def __init__(
        self, settings: Settings, url: str, logs: Path | None, progress: Progress, *, is_running: bool = False
    ) -> None:
        """With `is_running`, Airflow's scheduler counts as running whatever its database shows."""
        self._settings, self._progress, self._is_running = settings, progress, is_running
        self._airflow, self._key = AirflowDatabase(url), keys.AirflowKey(os.environ)
        self._logs = logs and checked_folder(logs)

    def preview(self, *, compare: bool) -> Report:
        """Say what an import would do, and change nothing. With `compare`, also load the DAG files."""
        settings = self._settings
        with ExitStack() as stack:
            source, entries, is_running = self._open_source(stack)
            database = None if self._is_database_new() else existing_database(settings)
            if database is None:
                _, database = stack.enter_context(dry_run.scratch_installation(settings))
            conn = stack.enter_context(stack.enter_context(closing(database)).read())
            keys.check_own_key(conn, settings)
            report, theirs = self._new_report(source), definitions.dags(source)
            known = Entries(conn, SecretsStore(database, settings), settings.storage_url)
            changed = list(known.changed(entries, report))
            assets.count_new(source, conn, report)
            selection = RunSelection(source, conn, report, self._progress)
            for _ in selection.pages():
                pass
            states = imports.dag_states(conn, theirs)
            Handover(source, theirs, report, is_running=is_running).plan(states, selection.unfinished)
            if compare:
                dry_run.compare(settings, conn, source, theirs, changed, selection.unfinished, report, self._progress)
        return report

    def run(self) -> Report:
        """Import all in one transaction, and then copy the logs."""
        with ExitStack() as stack:
            source, entries, is_running = self._open_source(stack)
            report, templates = self._new_report(source), runs.log_templates(source)
            database = open_database(self._settings, migrate=self._is_database_new())
            stack.callback(database.close)
            with _only_transaction(database) as conn:
                self._write(database, conn, source, entries, report, is_running=is_running)
        with closing(database):
            claim_storage(database, self._settings)
            if self._logs:
                copier = LogCopier(self._logs, templates, Storage(self._settings.storage_url), report)
                copier.copy_all(database, self._progress)
        return report

    def _open_source(self, stack: ExitStack) -> tuple[Source, list[Entry], bool]:
        """Return the source, its entries and whether its scheduler is running. A wrong schema or key fails here."""
        with self._airflow.live() as conn:
            (source := Source(conn, self._airflow.name)).tables.check()
            read_entries(source, self._key)
        # Before the snapshot, which must have all that a scheduler did until it stopped.
        is_running = self._is_running or is_scheduler_running(self._airflow, self._progress)
        source = Source(stack.enter_context(self._airflow.snapshot()), self._airflow.name)
        return source, read_entries(source, self._key), is_running

    def _is_database_new(self) -> bool:
        """Whether a database has been configured that has no tables yet."""
        if (url := self._settings.database.sql_alchemy_conn) is None:
            return False
        with closing(Database(url)) as database:
            return database.revision() is None

    def _new_report(self, source: Source) -> Report:
        report, settings = Report(f"{source.tables.label} at {self._airflow.name}"), self._settings
        if (version := settings.core.airflow_version) not in (None, source.release):
            report.note(
                Finding.SETTING, f"[core] airflow_version has files read as Airflow {version}, which moves dates."
            )
        if days := settings.retention.days:
            report.note(
                Finding.SETTING, f"[retention] days deletes imported runs too, once they are {days:g} days old."
            )
        return report

    def _write(
        self,
        database: Database,
        conn: Connection,
        source: Source,
        entries: list[Entry],
        report: Report,
        *,
        is_running: bool,
    ) -> None:
        keys.check_own_key(conn, self._settings)
        store = SecretsStore(database, keys.with_lasting_key(conn, self._settings, os.environ))
        keyring, seen = data_keys.keyring_for_sealing(conn, store), secrets_of(entries)
        storage = SealingStorage(self._settings.storage_url, keyring, lambda: seen)
        theirs = definitions.dags(source)
        before, handover = imports.dag_states(conn, theirs), Handover(source, theirs, report, is_running=is_running)
        teams = {dag_id: state.team for dag_id, state in before.items()}

        versions = Versions(source, theirs, conn, storage, teams, report)
        versions.add_missing_dags()
        asset_writer = assets.AssetWriter(source, conn, storage, report)
        asset_writer.write_assets()
        asset_writer.write_events(teams, handover.followers(before), self._progress)
        selection = RunSelection(source, conn, report, self._progress)
        history = HistoryWriter(source, conn, store, storage, versions, teams, report, self._progress)
        for page in selection.pages():
            history.write(page)
        if report.taken["task instance"] > MANY_INSTANCES:
            bulk.analyze(conn, [schema.dag_run, schema.task_instance, schema.attempt, schema.xcom, schema.imported_run])

        # What others may be waiting to change comes last, so that it is locked only briefly.
        known = Entries(conn, store, storage.url)
        known.write(list(known.changed(entries, report)))
        states = imports.dag_states(conn, theirs, lock=True)
        handover.apply(conn, states, selection.unfinished)
        asset_writer.copy_queues({dag_id for dag_id, state in states.items() if not has_moved(state)})
        imports.recheck_live_runs(conn, history.changed_dags)
        airflow_releases.record_imported(conn, source.release, _still_airflows(theirs, states))
        audit.record(conn, Action("import_airflow", ADMIN, None, {"from": report.airflow, **+report.taken}))


@contextmanager
def _only_transaction(database: Database) -> Iterator[Connection]:
    """Open a transaction that other imports wait for, and so does the processor, which adds DAGs and versions too."""
    try:
        with database.write() as conn:
            dialects.limit_idle_transactions(conn, 0, only_this_one=True)
            dialects.lock_for_migration(conn)
            with heartbeats.locked(conn, "dag_processor"):
                yield conn
    except (*OUTAGES, IntegrityError) as error:
        # A conflict is with a run that was made meanwhile, which the next import will see.
        cause = str(error.orig).strip().partition("\n")[0]
        raise UnavailableError(f"Nothing was imported, since Rayflow's database said: {cause}. Try again.") from None


def _still_airflows(theirs: Mapping[str, AirflowDag], states: Mapping[str, Record]) -> list[str]:
    """Leave out the DAGs that moved after an earlier import. They keep their dates, even if Airflow is upgraded."""
    return [dag_id for dag_id in theirs if not states[dag_id].has_moved]
