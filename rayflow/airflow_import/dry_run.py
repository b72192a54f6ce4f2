"""Comparing the DAGs that Airflow stored with their files as Rayflow would read them after the import."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath

from cryptography.fernet import Fernet
from msgspec.structs import replace

from rayflow.airflow_import.comparison import Position, differences
from rayflow.airflow_import.dag_files import Loaded, load_bundles
from rayflow.airflow_import.entries import Entries, Entry
from rayflow.airflow_import.handover import last_intervals
from rayflow.airflow_import.report import Finding, Progress, Report
from rayflow.airflow_import.serialized_dags import Translated
from rayflow.airflow_import.versions import read_definition
from rayflow.bundles.configured import configured_bundles
from rayflow.model.bundles import SUBMITTED, split_key
from rayflow.model.dag_spec import DagSpec
from rayflow.model.protocol.planning import Span
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import Settings
from rayflow.settings.sources import own_fernet_key
from rayflow.store import secrets, teams
from rayflow.store.airflow import definitions
from rayflow.store.airflow.definitions import AirflowDag
from rayflow.store.airflow.source import Source
from rayflow.store.db.database import Connection, Database, scratch_database
from rayflow.store.definitions import dags, schedules, versions


@contextmanager
def scratch_installation(settings: Settings) -> Iterator[tuple[Settings, Database]]:
    """Make an installation to throw away, which has the same bundles and can open the same secrets."""
    with tempfile.TemporaryDirectory(prefix="rayflow-dry-run-") as home:
        keys = (Fernet.generate_key().decode(), settings.core.fernet_key or own_fernet_key(os.environ))
        core = replace(settings.core, storage=None, fernet_key=",".join(filter(None, keys)))
        with closing(scratch_database(f"{home}/rayflow.db")) as database:
            yield replace(settings, home=Path(home), core=core), database


def compare(
    settings: Settings,
    conn: Connection,
    source: Source,
    theirs: Mapping[str, AirflowDag],
    entries: Sequence[tuple[Entry, bool]],
    unfinished: Mapping[str, object],
    report: Report,
    progress: Progress,
) -> None:
    """`entries` are those that the import would write, and `unfinished` has the DAGs with such scheduled runs."""
    active = [dag for dag in theirs.values() if dag.is_active]
    lasts = last_intervals(source)
    loaded = _load(settings, conn, source, entries, lasts, progress)
    for name, error in loaded.unread.items():
        report.note(Finding.SETTING, f"The bundle {name} cannot be read: {error}")
    if not (loaded.dags or loaded.errors):
        report.note(Finding.SETTING, f"[core] dags_folder is {settings.bundle_folders['dags']}, which has no DAGs.")
    stored = {dag.dag_id: read_definition(source, dag, None, report) for dag in active}
    # Airflow 2 stores `catchup` only where it is not the default, so any DAG that has it shows what that is.
    shown = (not one.translated.catchup for one in stored.values() if one.translated.catchup is not None)
    by_default = next(shown, settings.scheduler.catchup_by_default is not False)
    for dag in active:
        ours = loaded.dags.get(dag.dag_id) or _shipped(settings, conn, dag.dag_id)
        if ours is None:
            found = [_why_missing(stored[dag.dag_id].translated.spec.header.file, loaded)]
        elif not stored[dag.dag_id].is_known:
            found = ["Airflow has no serialized DAG to compare it with"]
        else:
            is_taken = dag.next_interval and definitions.has_run_at(source, dag.dag_id, dag.next_interval[0])
            is_known = not (is_taken or (dag.dag_id in unfinished and dag.next_run_after is None))
            spec = _with_catchup(stored[dag.dag_id].translated, by_default)
            position = Position(dag, lasts.get(dag.dag_id), is_known)
            found = list(differences(spec, ours, position, loaded.forecasts.get(dag.dag_id)))
        report.compared += 1
        if found:
            report.differences[dag.dag_id] = found
    for dag_id, spec in sorted(loaded.dags.items()):
        if spec.header.airflow_version and dag_id not in stored:
            report.differences[dag_id] = [f"{spec.header.file} defines it here, and no file does in Airflow"]


def _load(
    settings: Settings,
    conn: Connection,
    source: Source,
    entries: Sequence[tuple[Entry, bool]],
    lasts: Mapping[str, Span],
    progress: Progress,
) -> Loaded:
    """Load the files with the Variables, the Connections and the last runs that they would have after the import."""
    with scratch_installation(settings) as (scratch, database):
        core = replace(scratch.core, airflow_version=scratch.core.airflow_version or source.release)
        with database.write() as own:
            secrets.copy_secrets(conn, own)
            for team in teams.all_teams(conn):
                teams.add_if_absent(own, team.name)
            Entries(own, SecretsStore(database, scratch), scratch.storage_url).write(entries)
            for dag_id in lasts:
                dags.add_dag(own, dag_id, "", is_paused=True)
            schedules.move_on(own, lasts)
        return load_bundles(replace(scratch, core=core), database, progress)


def _shipped(settings: Settings, conn: Connection, dag_id: str) -> DagSpec | None:
    """Return a DAG that was uploaded or deployed, and so has no file on this machine."""
    found = dags.launchable(conn, dag_id)
    if found is None or found.is_stale or split_key(found.file)[0] in (SUBMITTED, *configured_bundles(settings)):
        return None
    return versions.get_spec(conn, found.version_id)


def _why_missing(file: str, loaded: Loaded) -> str:
    name = PurePosixPath(file).name
    alike = (own for own in (file, *loaded.errors) if own in loaded.errors and PurePosixPath(own).name == name)
    if own := next(alike, None):
        lines = loaded.errors[own].strip().splitlines()
        cause = next((line for line in lines if not line.startswith((" ", "Traceback"))), lines[-1])
        return f"missing here, since {own} does not load: {cause}"
    return f"missing here: no file defines it. In Airflow, {file.removeprefix('dags/')} does"


def _with_catchup(translated: Translated, by_default: bool) -> DagSpec:
    header = translated.spec.header
    schedule = replace(header.schedule, catchup=by_default if translated.catchup is None else translated.catchup)
    return replace(translated.spec, header=replace(header, schedule=schedule))
