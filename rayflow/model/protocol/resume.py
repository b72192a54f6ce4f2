"""What a task is told of the runs that its own run resumes, and what people are told of the outcome."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from msgspec import Struct

from rayflow.model.phrases import counted
from rayflow.model.protocol.work import Pushed
from rayflow.model.states import TaskState

# How an attempt's `cache_reason` begins in a run that resumes another.
TAKEN_OVER, NOT_TAKEN_OVER = "Taken over", "Not taken over"
MOST_NAMED, MOST_REASONS = 20, 30


def stored_key(run: int, task_id: str, key: str) -> str:
    """Return an attempt's `resume_key`, by which alone its result is looked up.

    A query that also named the run would let a planner with no statistics of that run read all its attempts.
    """
    return f"{run} {task_id} {key}"


class EarlierResult(Struct):
    """What a task instance has computed or reused under a key."""

    # Of the attempt that computed it.
    attempt_id: int
    # One for each rank.
    records: list[str]
    # As they are stored now.
    values: list[Pushed]


class EarlierInstance(Struct):
    """The task instance that had the same task id and index. It serves to say why there is no result."""

    state: TaskState | None
    was_marked: bool
    has_key: bool
    record: str | None


class EarlierRun(Struct):
    id: int
    run_id: str
    run_after: datetime
    instance: EarlierInstance | None
    result: EarlierResult | None


@dataclass(frozen=True)
class ResumeReport:
    """Which task instances a run has taken over. Each is named as `train`, or as `train[3]` if it is mapped."""

    resumed_from: str
    taken_over: list[str]
    # For each of the others that has ended an attempt, why it was not.
    not_taken_over: dict[str, str]

    @classmethod
    def of(cls, resumed_from: str, reasons: Iterable[tuple[str, str | None]]) -> "ResumeReport":
        """`reasons` has each task instance's name and `cache_reason`."""
        report = cls(resumed_from, [], {})
        for name, reason in reasons:
            if reason and reason.startswith(TAKEN_OVER):
                report.taken_over.append(name)
            elif reason:
                report.not_taken_over[name] = reason.removeprefix(f"{NOT_TAKEN_OVER}: ")
        return report

    def __str__(self) -> str:
        taken = f"{counted(len(self.taken_over), 'task instance')} from {self.resumed_from}"
        lines = [f"Took over {taken}: {_some(self.taken_over)}" if self.taken_over else f"Took over {taken}"]
        by_reason: dict[str, list[str]] = defaultdict(list)
        for name, reason in self.not_taken_over.items():
            by_reason[reason].append(name)
        lines += [f"Did not take over {_some(names)}: {why}" for why, names in list(by_reason.items())[:MOST_REASONS]]
        if len(by_reason) > MOST_REASONS:
            lines.append(f"There are {len(by_reason) - MOST_REASONS:,} more reasons.")
        return "\n".join(lines)


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + rest
