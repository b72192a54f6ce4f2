"""Turning the result of a parse into DAGs, versions and import errors."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice

from msgspec.structs import replace

from rayflow.model.bundles import DAG_FOLDER, SUBMITTED, file_key, split_key
from rayflow.model.dag_spec import DagSpec
from rayflow.operations.dags.shipping import add_latest_version, digest_of
from rayflow.operations.secrets import version_secrets
from rayflow.operations.secrets.cipher import Cipher
from rayflow.processor.parsing.parse import Result
from rayflow.settings import settings
from rayflow.store.db.database import Connection
from rayflow.store.definitions import dag_files, dags, schedules, versions
from rayflow.store.definitions.dags import Registration
from rayflow.store.runs import dag_runs

# How often the clock alone may give a DAG a new version.
DRIFT_INTERVAL = timedelta(hours=1)
MOST_NAMED = 20
# Takes out of a DAG what its author may have computed from `datetime.now()`.
Normalizer = Callable[[DagSpec], DagSpec]


@dataclass(frozen=True)
class Recorder:
    conn: Connection
    snapshot_id: str
    now: datetime
    paused_at_creation: bool
    # Files that fail to load. They keep their DAG ids, so that a typo cannot hand a DAG's history to a duplicate.
    broken: Container[str]
    bundle: str = DAG_FOLDER
    cipher: Cipher = field(default_factory=lambda: Cipher(settings()))
    team: str | None = None

    def record(self, file: str, result: Result, *, same_inputs: bool) -> None:
        self.conclude(file, result, self.register(file, result, result.dags, same_inputs=same_inputs))

    def register(
        self,
        file: str,
        result: Result,
        specs: Sequence[DagSpec],
        *,
        same_inputs: bool,
        to_revive: list[DagSpec] | None = None,
    ) -> dict[str, str]:
        """Store some of the result's DAGs. Return the ids that belong to other files, each with that file.

        Those that come back with a version that they had are only added to `to_revive`, if that is given.
        """
        file = file_key(self.bundle, file)
        known = dags.registrations(self.conn, [spec.header.dag_id for spec in specs])
        normalize = _without_dates if result.used_outside else _without_dates_or_texts
        clashes = {}
        for spec in specs:
            dag_id = spec.header.dag_id
            current = known.get(dag_id)
            if current and current.file != file and self._is_held(current):
                clashes[dag_id] = current.file
                continue
            sealed = version_secrets.sealed(self.conn, self.cipher, spec)
            if not (current and self._is_unchanged(sealed, current, normalize if same_inputs else None)):
                self._add_version(file, sealed, current)
            elif current.is_stale or current.file != file or current.team != self.team:
                if to_revive is None:
                    dags.activate(self.conn, dag_id, file, current.version_id, self.team)
                else:
                    to_revive.append(spec)
            if forecast := result.forecasts.get(dag_id):
                schedules.save_forecast(self.conn, dag_id, forecast)
        return clashes

    def conclude(self, file: str, result: Result, clashes: Mapping[str, str]) -> None:
        """Save the file's import error and make its other DAGs stale, once all of its DAGs have been through
        `register`.
        """
        file = file_key(self.bundle, file)
        messages = [
            f"The DAG id {dag_id!r} in {file} is already used by {other}. Rename one of them."
            for dag_id, other in islice(clashes.items(), MOST_NAMED)
        ]
        if len(clashes) > MOST_NAMED:
            messages.append(f"So are {len(clashes) - MOST_NAMED:,} more.")
        messages += islice(filter(None, (spec.header.undecided for spec in result.dags)), MOST_NAMED)
        error = "\n".join(filter(None, [result.error, *messages])) or None
        accepted = {spec.header.dag_id for spec in result.dags} - clashes.keys()
        dag_files.record_file(self.conn, file, self.snapshot_id, error, accepted, self.now)

    def _is_held(self, current: Registration) -> bool:
        """Whether a DAG's file still has a claim to its id. One that was only submitted goes to the first file that
        wants it, but none goes to another team while it has runs that a pause or new limits would hold up.
        """
        if dag_runs.of_another_team(self.conn, current.dag_id, self.team, dag_runs.IS_UNFINISHED):
            return True
        bundle, file = split_key(current.file)
        if not current.is_stale:
            return bundle != SUBMITTED
        found = None if bundle == self.bundle else dags.launchable(self.conn, current.dag_id)
        return bool(found.error) if found else file in self.broken

    def _is_unchanged(self, spec: DagSpec, current: Registration, normalize: Normalizer | None) -> bool:
        return digest_of(spec) == current.digest or bool(normalize and self._only_drifted(spec, current, normalize))

    def _add_version(self, file: str, spec: DagSpec, current: Registration | None) -> None:
        header = spec.header
        declared = header.is_paused_upon_creation
        is_paused = self.paused_at_creation if declared is None else declared
        if not current:
            dags.add_dag(self.conn, header.dag_id, file, is_paused=is_paused)
        elif split_key(current.file)[0] == SUBMITTED:
            dags.set_paused(self.conn, header.dag_id, is_paused)
        add_latest_version(self.conn, spec, file, self.snapshot_id, self.now, self.team)

    def _only_drifted(self, spec: DagSpec, current: Registration, normalize: Normalizer) -> bool:
        if self.now - current.created_at >= DRIFT_INTERVAL:
            return False
        return normalize(spec) == normalize(versions.get_spec(self.conn, current.version_id))


def _without_dates(spec: DagSpec) -> DagSpec:
    return replace(
        spec,
        header=replace(spec.header, schedule=replace(spec.header.schedule, start_date=None, end_date=None)),
        tasks=tuple(replace(task, start_date=None, end_date=None) for task in spec.tasks),
    )


def _without_dates_or_texts(spec: DagSpec) -> DagSpec:
    """Blank a DAG's dates and texts.

    It is for a file whose every input is known to be the same, so that only the clock can have changed its texts.
    """
    spec = _without_dates(spec)
    params = {name: replace(param, default=None, description=None) for name, param in spec.header.params.items()}
    return replace(
        spec,
        header=replace(spec.header, params=params, description=None, doc_md=None),
        tasks=tuple(replace(task, doc_md=None) for task in spec.tasks),
    )
