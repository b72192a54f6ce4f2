"""Comparing a DAG's trials: the task instances that have metrics, across the indexes of a sweep and across runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from rayflow.core.changes import InstanceKey
from rayflow.model.access import Reach
from rayflow.model.api.experiments import Comparison, Trial
from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import InvalidError
from rayflow.model.states import TaskState
from rayflow.operations.auth.ownership import require_readable
from rayflow.operations.experiments import conditions, records, run_params
from rayflow.operations.experiments.records import Recorded
from rayflow.operations.lookups import find_dag, missing
from rayflow.operations.monitoring import curves
from rayflow.operations.monitoring.lineages import Lineage
from rayflow.operations.serializers import tags_of, user_of
from rayflow.store.db.database import Connection
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.runs import trials
from rayflow.store.runs.metrics import Stretch

# Of one request, which has them all in memory.
MOST_TRIALS, MOST_VALUES = 100_000, 3_000_000

# A run id, a task id and a map index.
TrialKey = tuple[str, str, int]


@dataclass(frozen=True)
class Scope:
    """The trials to read: of any of the runs and any of the tasks that are named, in runs that have all the tags."""

    reach: Reach
    dag_id: str
    run_ids: Sequence[str] = ()
    task_ids: Sequence[str] = ()
    tags: Sequence[str] = ()
    user: str | None = None


class Trials:
    """All the trials in a scope, those of the newest run first."""

    def __init__(self, conn: Connection, scope: Scope) -> None:
        found: list[Trial] = []
        self._lineages: dict[TrialKey, list[Lineage]] = {}
        params, metrics, values = dict[str, object](), dict[str, object](), 0
        for trial, recorded in _read(conn, scope):
            found.append(trial)
            self._lineages[key_of(trial)] = recorded.lineages
            params |= trial.params
            metrics |= trial.metrics
            if (values := values + len(trial.params) + len(trial.metrics)) > MOST_VALUES:
                _refuse(f"{MOST_VALUES:,} params and metrics")
        self.whole = Comparison(found, len(found), list(params), sorted(metrics))

    def select(self, where: Sequence[str] = (), order_by: Sequence[str] = ()) -> Comparison:
        if not (found := self.whole.trials):
            return self.whole
        columns = dict.fromkeys(self.whole.columns())
        for test in conditions.parse(" and ".join(where), columns):
            found = list(filter(test, found))
        return replace(self.whole, trials=conditions.sorted_by(found, order_by, columns), total_entries=len(found))

    def curves(self, conn: Connection, wanted: Sequence[Trial], name: str) -> list[tuple[Trial, list[Stretch]]]:
        """Find where the points of one metric are, for each of some trials that has it."""
        ranks = [(trial, lineage) for trial in wanted for lineage in self._lineages[key_of(trial)]]
        stretches = curves.stretches_of(conn, [lineage for _, lineage in ranks], name)
        found: dict[TrialKey, tuple[Trial, list[Stretch]]] = {}
        for (trial, _), (_, by_name) in zip(ranks, stretches, strict=True):
            if by_name:
                found.setdefault(key_of(trial), (trial, by_name[name]))
        return list(found.values())


def key_of(trial: Trial) -> TrialKey:
    return trial.run_id, trial.task_id, trial.map_index


def _read(conn: Connection, scope: Scope) -> Iterator[tuple[Trial, Recorded]]:
    keys: list[InstanceKey] = []
    for runs in chunks(_runs_in(conn, scope)):
        keys += trials.instances_with_metrics(conn, runs, scope.task_ids, MOST_TRIALS + 1 - len(keys))
        if len(keys) > MOST_TRIALS:
            _refuse(f"{MOST_TRIALS:,} trials")
    patterns = {run.id: _pattern(run) for run in trials.described_runs(conn, {key[0] for key in keys})}
    for some in chunks(keys, records.INSTANCES_AT_ONCE):
        attempts = [one for one in trials.attempts_at(conn, some) if one.instance.state is not TaskState.REMOVED]
        found = {recorded.attempt.key: recorded for recorded in records.of_attempts(conn, attempts)}
        parents = trials.parents_at(conn, some)
        for recorded in filter(None, map(found.get, some)):
            # Its run may have been deleted meanwhile.
            if recorded.metrics and (pattern := patterns.get(recorded.attempt.run)):
                yield _trial(pattern, recorded, parents.get(recorded.attempt.key)), recorded


def _runs_in(conn: Connection, scope: Scope) -> list[int]:
    find_dag(conn, scope.dag_id)
    runs = trials.runs_of(conn, scope.dag_id, scope.run_ids)
    for unknown in set(scope.run_ids).difference(run.run_id for run in runs):
        missing("run", unknown, f"DAG {scope.dag_id!r}")
    if scope.run_ids:
        for run in runs:
            require_readable(scope.reach, run)
    seen = (run for run in runs if scope.reach.sees(run.team))
    return [run.id for run in seen if set(scope.tags).issubset(tags_of(run)) and scope.user in (None, user_of(run))]


def _pattern(run: Record) -> Trial:
    """Make a trial that has only what all those of a run share."""
    return Trial(
        run_id=run.run_id,
        task_id="",
        map_index=0,
        user=user_of(run),
        tags=tags_of(run),
        label=None,
        parent=None,
        state=None,
        duration=None,
        was_cached=False,
        git_commit=run.git_commit,
        git_dirty=run.git_dirty,
        params=run_params.as_columns(run_params.of(run)),
        metrics={},
    )


def _trial(pattern: Trial, recorded: Recorded, parent: tuple[str, int] | None) -> Trial:
    attempt = recorded.attempt
    start, end = attempt.instance.start_date, attempt.instance.end_date
    return replace(
        pattern,
        task_id=attempt.task_id,
        map_index=attempt.map_index,
        label=attempt.instance.map_label,
        parent=instance_name(*parent) if parent else None,
        state=attempt.instance.state,
        duration=(end - start).total_seconds() if start and end else None,
        was_cached=attempt.reused is not None,
        params=pattern.params | recorded.params,
        metrics=dict(sorted(recorded.metrics.items())),
    )


def _refuse(limit: str) -> NoReturn:
    raise InvalidError(f"At most {limit} can be compared at once. Name some runs, tasks or tags, or a user.")
