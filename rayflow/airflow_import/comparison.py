"""How a DAG as Rayflow reads its file differs from the DAG that Airflow stored."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from rayflow.model.assets import AssetCondition, AssetGroup, AssetSpec
from rayflow.model.dag_spec import DagSpec, Schedule, TaskSpec
from rayflow.model.phrases import first_few
from rayflow.model.protocol.planning import Forecast, PlannedRun, Span
from rayflow.store.airflow.definitions import AirflowDag
from rayflow.timetables.base import DataInterval, TimeRestriction
from rayflow.timetables.schedules import from_spec

MOST_NAMED = 20
# What decides whether and when a task runs, by the name that its author knows.
TASK_OPTIONS: dict[str, Callable[[TaskSpec], object]] = {
    "trigger_rule": lambda task: task.trigger_rule.value,
    "depends_on_past": lambda task: task.depends_on_past,
    "wait_for_downstream": lambda task: task.wait_for_downstream,
    "mapped": lambda task: task.expansion is not None,
    "retries": lambda task: task.retries,
    "pool": lambda task: task.pool,
}


class Position(NamedTuple):
    """Where a DAG stands in Airflow."""

    dag: AirflowDag
    last: Span | None
    # At its limit of active runs, Airflow leaves its next run as it was, or empty.
    is_next_known: bool


def differences(theirs: DagSpec, ours: DagSpec, position: Position, forecast: Forecast | None) -> Iterator[str]:
    yield from _of_schedules(theirs.header.schedule, ours.header.schedule, position.last)
    if position.is_next_known:
        yield from _of_next_runs(ours.header.schedule, position, forecast)
    yield from _of_tasks(theirs, ours)
    yield from _only_in_one("edges", _edges(theirs), _edges(ours))


def _unless_equal(subject: str, theirs: object, ours: object) -> Iterator[str]:
    if theirs != ours:
        yield f"{subject}: {theirs} in Airflow, and {ours} here"


def _only_in_one(subject: str, theirs: set[str], ours: set[str]) -> Iterator[str]:
    for where, names in (("in Airflow", theirs - ours), ("here", ours - theirs)):
        if names:
            yield f"{subject} only {where}: {first_few(sorted(names), MOST_NAMED)}"


def _of_schedules(theirs: Schedule, ours: Schedule, last: Span | None) -> Iterator[str]:
    yield from _unless_equal("schedule", _timetable(theirs), _timetable(ours))
    for kind in ("Cron", "Delta"):
        if {theirs.timetable.kind, ours.timetable.kind} == {f"{kind}DataIntervalTimetable", f"{kind}TriggerTimetable"}:
            yield f"Every date would move. [scheduler] create_{kind.lower()}_data_intervals chooses between the two."
    yield from _unless_equal("schedule's assets", _condition(theirs.assets), _condition(ours.assets))
    if not (theirs.timetable.is_periodic and ours.timetable.is_periodic):
        return
    yield from _unless_equal("catchup", theirs.catchup and bool(theirs.start_date), ours.catchup)
    yield from _unless_equal("end_date", _date(theirs.end_date), _date(ours.end_date))
    # Once runs have passed it, it changes nothing, and many files work it out from the clock.
    if not last or any(start and start > last[0] for start in (theirs.start_date, ours.start_date)):
        yield from _unless_equal("start_date", _date(theirs.start_date), _date(ours.start_date))


def _date(moment: datetime | None) -> str:
    return moment.isoformat(timespec="seconds") if moment else "none"


def _timetable(schedule: Schedule) -> str:
    spec = schedule.timetable
    if spec.kind == "NullTimetable":
        return "no timetable"
    # These two do not move a run once there is a last one, and not every release stores them.
    shown = {name: value for name, value in spec.arguments.items() if name not in ("run_immediately", "description")}
    arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items() if value)
    return f"{spec.kind.rpartition('.')[2]}({arguments})"


def _condition(condition: AssetCondition | None) -> str:
    """Describe a condition so that those which differ only in order and in needless brackets read the same."""
    if not isinstance(condition, AssetGroup):
        return "none" if condition is None else condition.name if isinstance(condition, AssetSpec) else condition.value
    parts = sorted(set(_parts(condition, condition.needs)))
    return parts[0] if len(parts) == 1 else f"({(' & ' if condition.needs == 'all' else ' | ').join(parts)})"


def _parts(condition: AssetCondition, needs: str) -> Iterator[str]:
    if isinstance(condition, AssetGroup) and condition.needs == needs:
        for part in condition.parts:
            yield from _parts(part, needs)
    else:
        yield _condition(condition)


def _of_next_runs(schedule: Schedule, position: Position, forecast: Forecast | None) -> Iterator[str]:
    dag, now = position.dag, datetime.now(UTC)
    if schedule.timetable.is_custom:
        coming = forecast and forecast.after(position.last)
        if coming is None:
            return
        candidates = [coming[0] if coming else None]
    else:
        # Without catch-up the next run moves on with the clock, and Airflow's may have been worked out long ago.
        moments = [now, *([dag.next_run_after or dag.next_interval[1]] if dag.next_interval else [])]
        candidates = [_next_run(schedule, position.last, moment) for moment in moments]
    theirs = dag.next_interval and PlannedRun(dag.next_interval, dag.next_run_after or dag.next_interval[1])
    is_continuous = schedule.timetable.kind == "ContinuousTimetable"
    if not is_continuous and _run(theirs) not in map(_run, candidates):
        yield from _unless_equal("next run", _run(theirs), _run(candidates[0]))


def _next_run(schedule: Schedule, last: Span | None, now: datetime) -> PlannedRun | None:
    restriction = TimeRestriction(schedule.start_date, schedule.end_date, schedule.catchup)
    found = from_spec(schedule.timetable).following(last and DataInterval(*last), restriction, now)
    return found and PlannedRun((found.start, found.end), found.end)


def _run(run: PlannedRun | None) -> str:
    if run is None:
        return "none"
    start, end = map(_date, run.interval)
    covered = start if start == end else f"{start} to {end}"
    return covered if _date(run.run_after) == end else f"{covered} due at {_date(run.run_after)}"


def _of_tasks(theirs: DagSpec, ours: DagSpec) -> Iterator[str]:
    own = {task.task_id: task for task in ours.tasks}
    yield from _only_in_one("tasks", {task.task_id for task in theirs.tasks}, set(own))
    for option, read in TASK_OPTIONS.items():
        by_values = defaultdict(list)
        for task in theirs.tasks:
            if task.task_id in own:
                by_values[read(task), read(own[task.task_id])].append(task.task_id)
        for values, names in by_values.items():
            yield from _unless_equal(f"{option} of {first_few(sorted(names), MOST_NAMED)}", *values)


def _edges(spec: DagSpec) -> set[str]:
    return {f"{upstream} >> {task.task_id}" for task in spec.tasks for upstream in task.upstream}
