"""When each task of a run waited, and when it ran."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from rayflow.model.dag_spec import DagSpec, TaskSpec
from rayflow.model.states import FINISHED
from rayflow.operations.monitoring.usage import Timeline
from rayflow.operations.transactions import Record
from rayflow.server.ui import states
from rayflow.server.ui.charts import Axis

WAITING = "waiting"


class Span(NamedTuple):
    """One bar of the chart, in seconds since its start. The kind is a state, or `WAITING`."""

    kind: str
    start: float
    end: float


class Line(NamedTuple):
    task_id: str
    counts: states.Counts
    spans: list[Span]
    # How far below a task of the DAG a child task is.
    depth: int

    def seconds(self, *, waiting: bool) -> float | None:
        lengths = [span.end - span.start for span in self.spans if (span.kind == WAITING) is waiting]
        return sum(lengths) if lengths else None


def _with_children(
    tasks: Sequence[TaskSpec], children: Sequence[TaskSpec], depth: int = 0
) -> Iterator[tuple[TaskSpec, int]]:
    for task in tasks:
        yield task, depth
        yield from _with_children([one for one in children if one.parent == task.task_id], children, depth + 1)


def gantt(
    run: Record, spec: DagSpec, children: Sequence[TaskSpec], timeline: Timeline, counts: Mapping[str, states.Counts]
) -> tuple[Axis, list[Line]]:
    """Lay out a run's tasks in time. A task waits from when its upstream tasks, or its own previous attempt, ended."""
    latest: datetime = run.end_date or datetime.now(UTC)

    def at(moment: datetime | None) -> float:
        return ((moment or latest) - timeline.origin).total_seconds()

    ends, lines = dict[str, float](), []
    for task, depth in (one for one in _with_children(spec.tasks, children) if one[0].task_id in counts):
        state, spans = states.overall(counts[task.task_id]), list[Span]()
        freed = [at(run.start_date), *(ends[name] for name in task.upstream if name in ends)]
        if task.parent:  # It did not wait before it was submitted.
            freed = [at(one.queued_at) for one in timeline.spans.get(task.task_id, ())] or [at(None)]
        for attempt in timeline.spans.get(task.task_id, ()):
            start, end = at(attempt.start_date or attempt.end_date), at(None if attempt.is_open else attempt.end_date)
            ready = max((moment for moment in freed if moment <= start), default=at(attempt.queued_at))
            spans.append(Span(WAITING, ready, start))
            if attempt.start_date:
                spans.append(Span(state if task.has_indexes else attempt.state, start, end))
            freed.append(end)
        if state not in (*FINISHED, "none", "queued", "running"):
            spans.append(Span(WAITING, max(freed), at(None)))
        ends[task.task_id] = max(freed)
        lines.append(Line(task.task_id, counts[task.task_id], spans, depth))
    return Axis([0, *(span.end for line in lines for span in line.spans)], "seconds"), lines
