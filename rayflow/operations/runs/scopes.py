"""Which task instances of which runs a clear or a mark is about."""

import math
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial

import msgspec
import regex

from rayflow.core.runs import relatives
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.relatives import Target
from rayflow.model.access import UNLIMITED, Reach, team_phrase
from rayflow.model.bundles import SUBMITTED, split_key
from rayflow.model.dag_spec import Marker
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.rows import RunRow
from rayflow.operations.auth.ownership import own_run, require_team_of_dag
from rayflow.operations.lookups import find_dag, missing
from rayflow.store.db.database import Connection
from rayflow.store.definitions import dags, versions
from rayflow.store.runs import children, dag_runs, task_instances
from rayflow.timetables.moments import plain_utc

LONGEST_REGEX = 1000
REGEX_SECONDS = 0.5
# The engine unrolls counted repeats as it compiles.
MOST_REPEATS = 100_000


@dataclass(frozen=True)
class Scope:
    """The runs and tasks that a clear or a mark asks for."""

    dag_id: str
    # One run, and with `past` or `future` those before or after it. Otherwise all between the dates, inclusive.
    run_id: str | None = None
    start_date: datetime | None = None
    end_date: datetime | None = None
    past: bool = False
    future: bool = False
    # With neither, every task. A task group's id stands for all its tasks.
    tasks: Sequence[Target] | None = None
    task_regex: str | None = None
    upstream: bool = False
    downstream: bool = False
    # Follow each ExternalTaskMarker into its DAG.
    recursive: bool = False
    # Row ids, which narrow a range of dates.
    only_runs: Container[int] | None = None
    # Of a range, only this team's runs are chosen.
    reach: Reach = UNLIMITED


@dataclass
class Choice:
    """The version that a run is to have, and its chosen tasks. None chooses them all."""

    graph: Graph
    version_id: int
    snapshot_id: str | None
    targets: set[Target] | None

    def has(self, task_id: str, map_index: int) -> bool:
        return self.targets is None or (task_id, None) in self.targets or (task_id, map_index) in self.targets


class Chooser:
    """Resolves a `Scope` into a `Choice` for each run."""

    def __init__(self, conn: Connection, *, for_clear: bool, latest: bool | None = False) -> None:
        """With `latest` None, each DAG's own setting decides which version its runs get."""
        self._conn = conn
        self._for_clear = for_clear
        self._latest = latest
        self.graph = cache(partial(_graph_of, conn))
        self.choices: dict[int, Choice] = {}

    def choose(self, scope: Scope) -> dict[int, Choice]:
        pending, followed = [scope], set()
        while pending:
            for row, choice in self._add(pending.pop()):
                if not scope.recursive:
                    continue
                for marker, date in self._markers(row, choice):
                    if (marker, date) not in followed and dags.launchable(self._conn, marker.dag_id):
                        followed.add((marker, date))
                        target = Scope(marker.dag_id, None, date, date, tasks=[(marker.task_id, None)])
                        pending.append(replace(target, downstream=True, reach=scope.reach))
        return self.choices

    def _add(self, scope: Scope) -> list[tuple[RunRow, Choice]]:
        if scope.task_regex is not None:
            _compile(scope.task_regex)
        rows, latest_for = self._runs(scope), cache(partial(self._latest_version, scope.dag_id))
        child_tasks = children.tasks_of(self._conn, [row.id for row in rows])
        by_graph: dict[Graph, set[Target] | None] = {}
        added = []
        for row in rows:
            version_id, snapshot_id = latest_for(row.version_id, row.team) or (row.version_id, None)
            graph = self.graph(version_id)
            if row.id in child_tasks:
                graph = graph.with_children(child_tasks[row.id])
            if graph not in by_graph:
                by_graph[graph] = self._targets(scope, graph)
            choice = Choice(graph, version_id, snapshot_id, by_graph[graph])
            if (earlier := self.choices.get(row.id)) and choice.targets is not None:
                choice.targets = None if earlier.targets is None else earlier.targets | choice.targets
            self.choices[row.id] = choice
            added.append((row, choice))
        for name, _ in scope.tasks or ():
            if by_graph and not any(_members(graph, name) for graph in by_graph):
                missing("task", name, f"DAG {scope.dag_id!r}")
        if by_graph and scope.task_regex is not None and not any(by_graph.values()):
            missing("task that matches", scope.task_regex, f"DAG {scope.dag_id!r}")
        return added

    def _runs(self, scope: Scope) -> list[RunRow]:
        start, end = scope.start_date, scope.end_date
        if start and end and start > end:
            raise InvalidError(f"The start date {start.isoformat()} is after the end date {end.isoformat()}")
        if scope.run_id is None:
            dag = find_dag(self._conn, scope.dag_id)
            found = dag_runs.rows_between(
                self._conn, scope.dag_id, None if scope.past else start, None if scope.future else end
            )
            if not (own := [row for row in found if scope.reach.owns(row.team)]):
                require_team_of_dag(scope.reach, scope.dag_id, dag.team)
            return [row for row in own if scope.only_runs is None or row.id in scope.only_runs]
        if start or end:
            raise InvalidError("Give a run or a range of dates, not both")
        run = own_run(self._conn, scope.reach, scope.dag_id, scope.run_id)
        date = run.logical_date or run.run_after
        found = dag_runs.rows_between(
            self._conn, scope.dag_id, None if scope.past else date, None if scope.future else date
        )
        is_range = scope.past or scope.future
        return [row for row in found if row.id == run.id or (is_range and scope.reach.owns(row.team))]

    def _is_latest_wanted(self, version_id: int) -> bool:
        return self.graph(version_id).header.rerun_with_latest_version if self._latest is None else self._latest

    def _latest_version(self, dag_id: str, own_version: int, team: str | None) -> tuple[int, str] | None:
        """Return the version and snapshot to which a clear moves a run, or None if it keeps its own.

        A submitted run gets the latest that its own user submitted. No other run ever gets submitted code,
        and none gets another team's, which could read its secrets.
        """
        if self._latest is False:
            return None
        if (own := versions.provenance_of(self._conn, own_version)).is_submission and own.author:
            latest = versions.latest_submission(self._conn, dag_id, team, own.author)
            is_wanted = latest and self._is_latest_wanted(latest.version_id)
            return (latest.version_id, latest.snapshot_id) if latest and is_wanted else None
        found = dags.launchable(self._conn, dag_id)
        assert found is not None
        if split_key(found.file)[0] == SUBMITTED or not self._is_latest_wanted(found.version_id):
            return None
        if found.team != team:
            if self._latest:
                raise ConflictError(
                    f"The DAG {dag_id!r} now belongs to {team_phrase(found.team)}, so a run of {team_phrase(team)} "
                    "cannot have its latest code. Ask for each run's own version."
                )
            return None
        if found.is_stale and (found.error or self._latest):
            why = "has an import error" if found.error else "no longer defines it"
            raise ConflictError(
                f"The DAG {dag_id!r} has no latest code to rerun with, since {found.file} {why}. "
                "Fix the file, or ask for each run's own version."
            )
        return None if found.is_stale or found.snapshot_id is None else (found.version_id, found.snapshot_id)

    def code_for_imported(self, run: RunRow) -> tuple[int, str]:
        """Return the version and snapshot on which a run from Airflow can go on, whatever was asked for."""
        found = dags.launchable(self._conn, run.dag_id)
        subject = f"The run {run.run_id!r} was imported from Airflow, so it can run again only with the code of"
        if not found or found.is_stale or not found.snapshot_id or split_key(found.file)[0] == SUBMITTED:
            raise ConflictError(f"{subject} a file here, and none that loads defines the DAG {run.dag_id!r}.")
        if found.team != run.team:
            raise ConflictError(f"{subject} its own team. Import again, which gives it to {team_phrase(found.team)}.")
        return found.version_id, found.snapshot_id

    def _targets(self, scope: Scope, graph: Graph) -> set[Target] | None:
        if scope.tasks is None and scope.task_regex is None:
            return None
        named = [(task_id, index) for name, index in scope.tasks or () for task_id in _members(graph, name)]
        if scope.task_regex is not None:
            named += [(task_id, None) for task_id in _matching(scope.task_regex, graph.tasks)]
        found = relatives.widen(graph, named, upstream=scope.upstream, downstream=scope.downstream)
        if self._for_clear and (scope.upstream or scope.downstream or scope.task_regex is not None):
            return relatives.with_setups_and_teardowns(graph, found)
        return found

    def _markers(self, row: RunRow, choice: Choice) -> Iterator[tuple[Marker, datetime]]:
        indexes = defaultdict(set)
        for task_id, index in choice.targets or ():
            indexes[task_id].add(index)
        for task in choice.graph.spec.tasks:
            if task.marker and (choice.targets is None or indexes[task.task_id]):
                rendered = task_instances.rendered_fields(self._conn, row.id, task.task_id)
                dates = {_marked_date(task.task_id, fields) for fields in rendered} or {row.logical_date}
                yield from ((task.marker, date) for date in dates if date)


def _graph_of(conn: Connection, version_id: int) -> Graph:
    return Graph(versions.get_spec(conn, version_id))


def _members(graph: Graph, name: str) -> list[str]:
    return [name] if name in graph.tasks else graph.spec.members_of(name)


def _matching(pattern: str, task_ids: Iterable[str]) -> list[str]:
    search, deadline = _compile(pattern).search, time.monotonic() + REGEX_SECONDS
    try:
        return [one for one in task_ids if search(one, timeout=max(deadline - time.monotonic(), 1e-6), concurrent=True)]
    except TimeoutError:
        raise InvalidError(f"The task regex {pattern!r} takes more than {REGEX_SECONDS} s. Simplify it.") from None


def _compile(pattern: str) -> regex.Pattern[str]:
    if len(pattern) > LONGEST_REGEX:
        raise InvalidError(f"A task regex can have at most {LONGEST_REGEX} characters")
    if math.prod(int(count) or 1 for count in regex.findall(r"\{\s*([0-9]+)", pattern)) > MOST_REPEATS:
        raise InvalidError(f"The task regex {pattern!r} repeats more often than any task id is long")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise InvalidError(f"The task regex {pattern!r} is invalid: {error}") from None


def _marked_date(task_id: str, rendered: str) -> datetime | None:
    text = msgspec.json.decode(rendered).get("logical_date")
    try:
        return plain_utc(datetime.fromisoformat(text)) if text else None
    except (TypeError, ValueError):
        raise InvalidError(f"The logical_date of the marker {task_id!r} is {text!r}, which is not a date") from None
