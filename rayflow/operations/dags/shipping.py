"""Code that arrives through the API. It is only stored here; the processor is what loads it."""

import hashlib
from datetime import UTC, datetime

import msgspec
from msgspec import structs

from rayflow.bundles.configured import check_bundle_name, configured_bundles
from rayflow.bundles.snapshots.manifests import manifest_name, read_manifest
from rayflow.model.access import Reach, User, team_phrase
from rayflow.model.api.selection import Selection
from rayflow.model.bundles import DEPLOYED, SUBMITTED, Bundle, Provenance, Trial, file_key, split_key
from rayflow.model.dag_spec import DagSpec, Schedule
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.protocol.planning import ProcessorRequest
from rayflow.model.protocol.work import RunRequest
from rayflow.model.rows import RunRow
from rayflow.operations.checks.params import check_conf
from rayflow.operations.dags.packages import check_workers
from rayflow.operations.lookups import missing
from rayflow.operations.planning import ask_processor
from rayflow.operations.runs import resuming, triggering
from rayflow.operations.secrets import version_secrets
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.teams import require_team
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.storage.pins import pin
from rayflow.store.assets import asset_links
from rayflow.store.coordination import heartbeats
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection, Database
from rayflow.store.definitions import airflow_releases, dag_files, dags, schedules, uploads, versions
from rayflow.store.definitions.dags import Registration
from rayflow.store.runs import dag_runs
from rayflow.timetables import to_spec
from rayflow.timetables.simple import NullTimetable


def digest_of(spec: DagSpec) -> str:
    return hashlib.sha256(msgspec.json.encode(spec)).hexdigest()


def add_latest_version(
    conn: Connection,
    spec: DagSpec,
    file: str,
    snapshot_id: str,
    now: datetime,
    team: str | None,
    provenance: Provenance | None = None,
) -> int:
    dag_id, number = spec.header.dag_id, versions.next_version_number(conn, spec.header.dag_id)
    version_id = versions.add_version(conn, spec, number, digest_of(spec), snapshot_id, now, provenance, team=team)
    asset_links.register(conn, spec, now)
    dags.activate(conn, dag_id, file, version_id, team)
    return version_id


def try_out(
    database: Database, storage: Storage, cipher: Cipher, snapshot_id: str, file: str, env: str | None, team: str | None
) -> Trial:
    """Have the processor load shipped code, check that workers can run it, and return its DAG with secrets sealed."""
    pin(storage, [manifest_name(snapshot_id)])
    label = file.removesuffix(".py") + ".json"
    if not {file, label} <= read_manifest(storage, snapshot_id).keys():
        raise InvalidError(f"The snapshot has no DAG file {file!r} from the Python client")
    request = ProcessorRequest("", trial=(snapshot_id, file), env=env, team=team)
    answer = ask_processor(database, request, "Submitted code has to be loaded")
    trial = msgspec.json.decode(answer, type=Trial)
    if trial.error or len(trial.dags) != 1:
        raise InvalidError("\n".join([trial.error or f"{file} must define one DAG", *trial.warnings]))
    check_workers(database, trial)
    with database.write_unaudited() as conn:
        specs = [version_secrets.sealed(conn, cipher, resuming.resumable(spec)) for spec in trial.dags]
    return structs.replace(trial, dags=specs)


def submit(
    conn: Connection,
    spec: DagSpec,
    snapshot_id: str,
    provenance: Provenance,
    request: RunRequest,
    env: str | None,
    cipher: Cipher,
    *,
    date_by_default: bool,
    resumed_from: str | None = None,
) -> RunRow:
    """Queue one run of shipped code. It gets no schedule, and a DAG that is deployed under its id stays as it is."""
    never = NullTimetable()
    schedule = Schedule(to_spec(never), description=never.description, timezone=spec.header.schedule.timezone)
    spec = structs.replace(spec, header=structs.replace(spec.header, schedule=schedule))
    dag_id, current = spec.header.dag_id, _claim(conn, spec, provenance)
    if current and not current.is_stale and current.is_paused:
        raise ConflictError(f"The DAG {dag_id!r} is paused, so the run would not start. Unpause it, or use another id.")
    if current and not current.is_stale and split_key(current.file)[0] == DEPLOYED:
        # The run would count against the deployment's limits, and could take the logical date of a scheduled run.
        if current.team != provenance.team:
            raise ConflictError(f"The DAG id {dag_id!r} is deployed for {team_phrase(current.team)}. Use another id.")
        number, now = versions.next_version_number(conn, dag_id), datetime.now(UTC)
        version_id = versions.add_version(
            conn, spec, number, digest_of(spec), snapshot_id, now, provenance, is_latest=False, team=provenance.team
        )
    else:
        version_id = _register(conn, spec, SUBMITTED, snapshot_id, provenance, current, is_paused=False)
    check_conf(spec.header.params, request.conf)
    code = triggering.Code(spec, version_id, snapshot_id, provenance.team)
    by = f"rest_api:{provenance.author}"
    return triggering.insert_run(
        conn, request, by, date_by_default=date_by_default, code=code, env=env, cipher=cipher, resumed_from=resumed_from
    )


def deploy(
    conn: Connection, trial: Trial, snapshot_id: str, provenance: Provenance, reach: Reach, *, replace: bool
) -> str | None:
    """Make shipped code a DAG's latest version. Return the other user whose deployment it has replaced, if any."""
    (spec,) = trial.dags
    current, displaced = _claim(conn, spec, provenance), None
    is_paused = bool(spec.header.is_paused_upon_creation)
    if current and split_key(current.file)[0] == DEPLOYED:
        is_paused, owner = current.is_paused, versions.provenance_of(conn, current.version_id).author
        _require_replaceable(f"The DAG {current.dag_id!r}", reach, current.team, is_own=owner == provenance.author)
        displaced = _displace(f"The DAG {current.dag_id!r} was deployed", owner, provenance.author, replace=replace)
    elif current and (busy := dag_runs.of_another_team(conn, current.dag_id, provenance.team, dag_runs.IS_UNFINISHED)):
        reach.require(busy.team, f"The DAG {current.dag_id!r} has the unfinished run {busy.run_id!r}, which")
    _register(conn, spec, DEPLOYED, snapshot_id, provenance, current, is_paused=is_paused)
    for dag_id, forecast in trial.forecasts.items():
        schedules.save_forecast(conn, dag_id, forecast)
    return displaced


def _require_replaceable(what: str, reach: Reach, team: str | None, *, is_own: bool) -> None:
    """Refuse to replace another team's code. What a user sent before they had a team, they may bring into it."""
    if not (is_own and team is None):
        reach.require(team, what)


def _displace(what: str, owner: str | None, user: str | None, *, replace: bool) -> str | None:
    if owner in (None, user):
        return None
    if not replace:
        raise ConflictError(f"{what} by {owner}. Use another name or, to take its place, replace=True (--replace).")
    return owner


def _claim(conn: Connection, spec: DagSpec, provenance: Provenance) -> Registration | None:
    """Lock out the processor, refuse a DAG id that belongs to a file, and return the DAG that has the id, if any."""
    heartbeats.lock(conn, "dag_processor")
    require_team(conn, provenance.team)
    dag_id = spec.header.dag_id
    current, found = dags.registrations(conn, [dag_id]).get(dag_id), dags.launchable(conn, dag_id)
    if current and found and (not current.is_stale or found.error):
        bundle, file = split_key(current.file)
        if bundle not in (SUBMITTED, DEPLOYED):
            raise ConflictError(f"The DAG id {dag_id!r} belongs to {file} in the bundle {bundle}. Use another id.")
    if (
        current
        and current.is_stale
        and (busy := dag_runs.of_another_team(conn, dag_id, provenance.team, dag_runs.IS_UNFINISHED))
    ):
        raise ConflictError(f"The DAG {dag_id!r} still has a run of {team_phrase(busy.team)}. Use another id.")
    return current


def _register(
    conn: Connection,
    spec: DagSpec,
    bundle: str,
    snapshot_id: str,
    provenance: Provenance,
    current: Registration | None,
    *,
    is_paused: bool,
) -> int:
    dag_id, file, now = spec.header.dag_id, file_key(bundle, spec.header.file), datetime.now(UTC)
    if current is None:
        dags.add_dag(conn, dag_id, file, is_paused=is_paused)
    elif current.is_paused != is_paused:
        dags.set_paused(conn, dag_id, is_paused)
    version_id = add_latest_version(conn, spec, file, snapshot_id, now, provenance.team, provenance)
    dag_files.record_file(conn, file, snapshot_id, None, [dag_id], now)
    if current and current.file != file and split_key(current.file)[0] == SUBMITTED:
        dag_files.remove_files(conn, [current.file])
    return version_id


def list_bundles(conn: Connection, settings: Settings) -> list[Bundle]:
    configured = [
        Bundle(name, "git" if one.is_git else "folder", one.team) for name, one in configured_bundles(settings).items()
    ]
    return configured + [Bundle(row.name, "upload", row.team) for row in uploads.table.page(conn, Selection()).rows]


def check_upload_name(settings: Settings, name: str) -> None:
    check_bundle_name(name)
    if name in configured_bundles(settings):
        raise ConflictError(f"The bundle {name!r} comes from the settings")


def put_upload(conn: Connection, name: str, snapshot_id: str, user: User, *, replace: bool) -> str | None:
    """Set an uploaded bundle's snapshot. Return the other user whose bundle it has replaced, if any."""
    require_team(conn, user.team)
    row, displaced = {"name": name, "snapshot_id": snapshot_id, "owner": user.username, "team": user.team}, None
    if not uploads.table.add(conn, row):
        if current := uploads.table.get(conn, name, lock=True):
            _require_replaceable(
                f"The bundle {name!r}", user.reach, current.team, is_own=current.owner == user.username
            )
            displaced = _displace(f"The bundle {name!r} was uploaded", current.owner, user.username, replace=replace)
        uploads.table.put(conn, row)
    dialects.notify(conn, "processor")
    return displaced


def delete_upload(conn: Connection, name: str, reach: Reach) -> None:
    current = uploads.table.get(conn, name, lock=True) or missing("uploaded bundle", name)
    reach.require(current.team, f"The bundle {name!r}")
    uploads.table.remove(conn, name)
    airflow_releases.forget(conn, name)
    dialects.notify(conn, "processor")
