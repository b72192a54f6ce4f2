"""What a task may ask of the store. The Task Execution API serves each public method, and `dag.test()` calls them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import wraps
from typing import Annotated, ParamSpec, TypeVar

import msgspec
from msgspec import Meta

from rayflow.model.access import Reach
from rayflow.model.assets import AssetRef, AssetSpec
from rayflow.model.envelopes import DataKey, Envelope
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.protocol.resume import EarlierRun
from rayflow.model.protocol.task_queries import DagOutline, EventFilter, RunFilter, SeenEvent, SeenInstance, StateOwner
from rayflow.model.protocol.work import ConnectionRecord, InstanceSummary, Metric, Pushed, RunRequest, RunSummary
from rayflow.model.rows import XComRow
from rayflow.model.states import RunState, RunType
from rayflow.operations.auth import ownership
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import find_run, missing
from rayflow.operations.monitoring import curves
from rayflow.operations.runs import approvals, clear_and_mark, resuming, triggering
from rayflow.operations.runs.scopes import Scope
from rayflow.operations.secrets import data_keys, run_environments
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.operations.xcoms.values import shown
from rayflow.store.assets import asset_catalog, asset_events
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.paging import Record
from rayflow.store.definitions import dags, versions
from rayflow.store.runs import attempts, dag_runs, metrics, state_store, task_instances, xcoms

P = ParamSpec("P")
T = TypeVar("T")
MapIndex = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
# A longer curve of a child task is thinned, as for a plot.
MOST_POINTS = 10_000


def _summary(run: Record) -> RunSummary:
    return msgspec.convert(run, RunSummary, from_attributes=True)


def _paged_list(pages: Callable[P, Iterator[list[T]]]) -> Callable[P, list[T]]:
    """Make a method that yields pages return one list. The API server unwraps the method, and streams its pages."""

    @wraps(pages)
    def whole(*args: P.args, **kwargs: P.kwargs) -> list[T]:
        return [item for page in pages(*args, **kwargs) for item in page]

    return whole


def _paged_dict(pages: Callable[P, Iterator[dict[int, str]]]) -> Callable[P, Mapping[int, str]]:
    """Do as `_paged_list` does, for pages that are dicts."""

    @wraps(pages)
    def whole(*args: P.args, **kwargs: P.kwargs) -> Mapping[int, str]:
        return {index: text for page in pages(*args, **kwargs) for index, text in page.items()}

    return whole


@dataclass
class TaskRequests:
    """Serves one attempt's requests. The methods are those of the SDK's `TaskRuntime`, which describes them."""

    database: Database
    # Its reach is also that of every request about runs.
    secrets_store: SecretsStore
    attempt_id: int
    # Whether an earlier copy of the request may have been carried out.
    is_repeat: bool = False

    @property
    def _reach(self) -> Reach:
        return self.secrets_store.reach

    def _run(self, conn: Connection, dag_id: str, run_id: str) -> Record | None:
        if run := dag_runs.get_run(conn, dag_id, run_id):
            ownership.require_own_history(conn, self._reach, run)
        return run

    def _check_dag(self, dag_id: str | None) -> None:
        """Refuse another team's DAG, since a sensor would otherwise wait for ever for runs that it cannot see."""
        if dag_id is not None:
            with self.database.read() as conn:
                ownership.require_some_of_dag(conn, self._reach, dag_id)

    def _state_owner(self, owner: StateOwner) -> StateOwner:
        return owner if owner.asset is None else state_store.of_asset(owner.asset, self._reach.team)

    def _as_seen(self, pages: Iterator[list[SeenEvent]]) -> Iterator[list[SeenEvent]]:
        """Give other teams' events with their secrets masked, and trusted no more than a conf."""

        def masked(event: SeenEvent) -> SeenEvent:
            extra = Envelope("the extra of another team's event").around(shown(None, event.extra))
            return msgspec.structs.replace(event, extra=extra)

        return ([one if self._reach.sees(one.team) else masked(one) for one in page] for page in pages)

    def log_metrics(self, batch: list[Metric]) -> None:
        with self.database.write() as conn:
            metrics.save(conn, self.attempt_id, batch)

    def next_metric_steps(self, earlier_id: int | None) -> dict[str, int]:
        """Return where the curves end that this attempt continues: those of the given attempt, or else from before a
        wait.
        """
        with self.database.read() as conn:
            return curves.next_steps(conn, self.attempt_id, earlier_id)

    def child_metrics(
        self, dag_id: str, run_id: str, task_id: str, map_index: MapIndex
    ) -> dict[str, dict[int, float | None]]:
        with self.database.read() as conn:
            ownership.own_run(conn, self._reach, dag_id, run_id)
            found = [curve for curve in curves.find(conn, dag_id, run_id, task_id, map_index) if not curve.rank]
        thinned = curves.series(self.database, found, MOST_POINTS)
        return {one.name: dict(zip(one.steps, one.values, strict=True)) for one in thinned}

    def get_variable(self, key: str) -> str | None:
        return self.secrets_store.get_variable(key)

    def get_variable_with_origin(self, key: str) -> tuple[str, str | None] | None:
        return self.secrets_store.get_variable_with_origin(key)

    def set_variable(self, key: str, value: str, description: str | None, origin: str | None = None) -> None:
        self.secrets_store.set_variable(key, value, description, origin)

    def get_data_key(self, name: str | None) -> DataKey:
        """Return the key that a value was sealed with or, for None, the one to seal with."""
        return data_keys.fetch(self.database, self.secrets_store, name, self._reach)

    def delete_variable(self, key: str) -> None:
        self.secrets_store.delete_variable(key)

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        return self.secrets_store.get_connection(conn_id)

    def get_run_environment(self, run: int) -> dict[str, str]:
        """Return a run's own environment variables, for a worker. Only the run's own attempts may ask."""
        with self.database.read() as conn:
            return run_environments.unseal(self.secrets_store, dag_runs.env_of(conn, run))

    def push_values(self, values: list[Pushed]) -> None:
        """Store those of an attempt's values that its reports do not carry, unless the attempt has been replaced."""
        with self.database.write() as conn:
            if (own := attempts.unfinished_attempt(conn, self.attempt_id)) is None:
                return
            if task_instances.is_awaited(conn, own, self.attempt_id):
                now = datetime.now(UTC)
                rows = {
                    v.key: XComRow(own.run, own.task_id, v.key, own.map_index, v.data, v.length, now) for v in values
                }
                xcoms.put(conn, *rows.values())

    @_paged_dict
    def pull(
        self, dag_id: str, run_id: str, task_id: str | None, key: str, map_index: MapIndex | None
    ) -> Iterator[dict[int, str]]:
        with self.database.read() as conn:
            run = self._run(conn, dag_id, run_id)
        if run:
            yield from xcoms.value_pages(self.database, run.id, task_id, key, map_index)

    @_paged_dict
    def pull_prior(self, dag_id: str, run_id: str, task_id: str, key: str) -> Iterator[dict[int, str]]:
        with self.database.read() as conn:
            run = self._run(conn, dag_id, run_id)
            source = run and xcoms.latest_run_with(conn, run, task_id, key)
        if source:
            yield from xcoms.value_pages(self.database, source, task_id, key, None)

    def trigger_run(self, request: RunRequest) -> RunSummary:
        triggered_by = f"operator:{self.attempt_id}"
        kind = RunType.OPERATOR_TRIGGERED
        with self.database.read() as conn:
            code = triggering.code_for(conn, request.dag_id, kind, self._reach)
        try:
            run = triggering.trigger_run(
                self.database, request, triggered_by, run_type=kind, code=code, cipher=self.secrets_store
            )
        except ConflictError:
            if self.is_repeat and request.run_after:
                with self.database.read() as conn:
                    earlier = dag_runs.made_by(conn, request.dag_id, triggered_by, request.run_id, request.run_after)
                # The first copy of this request succeeded, and its answer was lost.
                if earlier:
                    return _summary(earlier)
            raise
        return msgspec.convert(run, RunSummary, from_attributes=True)

    def reset_run(self, request: RunRequest) -> RunSummary:
        dag_id = request.dag_id
        with self.database.write() as conn:
            run = dag_runs.get_run(conn, dag_id, request.run_id) if request.run_id else None
            if run is None and request.logical_date:
                run = dag_runs.run_at(conn, dag_id, request.logical_date)
            run = run or missing("run", request.run_id or request.logical_date, f"DAG {dag_id!r}")
            clear_and_mark.clear(conn, Scope(dag_id, run.run_id, reach=self._reach))
            return _summary(find_run(conn, dag_id, run.run_id))

    def get_run(self, dag_id: str, run_id: str) -> RunSummary | None:
        return next(iter(self.find_runs(RunFilter(dag_id, run_ids=[run_id]))), None)

    def get_run_conf(self, dag_id: str, run_id: str) -> str:
        with self.database.read() as conn:
            run = self._run(conn, dag_id, run_id) or missing("run", run_id, f"DAG {dag_id!r}")
            return dag_runs.conf_of(conn, run.id)

    def previous_run(self, dag_id: str, run_id: str, state: str | None) -> RunSummary | None:
        if state and state not in list(RunState):
            raise InvalidError(f"{state!r} is not a state of a run")
        with self.database.read() as conn:
            current = ownership.own_run(conn, self._reach, dag_id, run_id)
            run = dag_runs.previous_run(conn, current, RunState(state) if state else None)
        return _summary(run) if run else None

    @_paged_list
    def task_instances(self, dag_id: str, run_id: str) -> Iterator[list[InstanceSummary]]:
        with self.database.read() as conn:
            run = find_run(conn, dag_id, run_id)
            ownership.require_own_history(conn, self._reach, run)
        for rows in task_instances.instances_of(self.database, run.id):
            yield [InstanceSummary(*row) for row in rows]

    @_paged_list
    def find_runs(self, wanted: RunFilter) -> Iterator[list[RunSummary]]:
        self._check_dag(wanted.dag_id)
        return dag_runs.summary_pages(self.database, wanted, self._reach)

    @_paged_list
    def find_instances(
        self, wanted: RunFilter, task_ids: list[str] | None, group_id: str | None
    ) -> Iterator[list[SeenInstance]]:
        self._check_dag(wanted.dag_id)
        if group_id is None:
            return task_instances.state_pages(self.database, wanted, self._reach, task_ids)
        with self.database.read() as conn:
            specs = (versions.get_spec(conn, version) for version in dag_runs.version_ids(conn, wanted, self._reach))
            members = {task_id for spec in specs for task_id in spec.members_of(group_id)}
        return task_instances.state_pages(self.database, wanted, self._reach, members.union(task_ids or ()))

    def outline_dag(self, dag_id: str) -> DagOutline | None:
        with self.database.read() as conn:
            if (dag := dags.get_dag(conn, dag_id)) is None:
                return None
            spec = versions.get_spec(conn, dag.version_id)
        task_ids, group_ids = [task.task_id for task in spec.tasks], [group.group_id for group in spec.groups]
        return DagOutline(dag.is_paused, dag.is_stale, task_ids, group_ids)

    def earlier_runs(self, key: str) -> list[EarlierRun]:
        return resuming.earlier_runs(self.database, self.attempt_id, key)

    def first_computed(self, task_ids: list[str]) -> str | None:
        return resuming.first_computed(self.database, self.attempt_id, task_ids)

    def claim_checkpoint(self, saved_by: Annotated[int, Meta(ge=0, le=2**63 - 1)]) -> bool:
        return resuming.claim_checkpoint(self.database, self.attempt_id, saved_by)

    def count_reschedules(self) -> int:
        with self.database.read() as conn:
            return attempts.count_reschedules(conn, self.attempt_id)

    def close_question(self) -> str | None:
        with self.database.write() as conn:
            return approvals.close_question(conn, self.secrets_store, self.attempt_id)

    def find_asset(self, ref: AssetRef) -> AssetSpec | None:
        with self.database.read() as conn:
            return asset_catalog.find_asset(conn, ref)

    @_paged_list
    def asset_events(self, wanted: EventFilter) -> Iterator[list[SeenEvent]]:
        return self._as_seen(asset_events.event_pages(self.database, wanted))

    @_paged_list
    def triggering_events(self, run: int) -> Iterator[list[SeenEvent]]:
        return self._as_seen(asset_events.triggering_events(self.database, run))

    def get_state(self, owner: StateOwner, key: str) -> str | None:
        with self.database.read() as conn:
            return state_store.get(conn, self._state_owner(owner), key, datetime.now(UTC))

    def set_state(self, owner: StateOwner, key: str, value: str, expires_at: datetime | None) -> None:
        check_name("A state store's key", key)
        with self.database.write() as conn:
            state_store.put(conn, self._state_owner(owner), key, value, expires_at)

    def delete_state(self, owner: StateOwner, key: str | None) -> None:
        with self.database.write() as conn:
            state_store.remove(conn, self._state_owner(owner), key)
