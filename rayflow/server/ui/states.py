"""Showing the states of many task instances as one."""

from collections import Counter
from collections.abc import Iterable, Mapping

from rayflow.model.dag_spec import TaskSpec

Counts = Mapping[str, int]

# What most needs a look comes first.
URGENCY = (
    *("failed", "running", "restarting", "up_for_retry", "awaiting_input", "deferred", "up_for_reschedule"),
    *("queued", "scheduled", "upstream_failed", "none", "success", "skipped", "removed"),
)


def label(word: str | None) -> str:
    return "not started" if word in (None, "none") else str(word).replace("_", " ")


def in_order(counts: Counts) -> list[tuple[str, int]]:
    return [(state, counts[state]) for state in URGENCY if counts.get(state)]


def overall(counts: Counts) -> str:
    return min(counts, key=URGENCY.index, default="none")


def in_words(counts: Counts) -> str:
    if sum(counts.values()) <= 1:
        return label(overall(counts))
    return ", ".join(f"{count:,} {label(state)}" for state, count in in_order(counts))


def total(parts: Iterable[Counts]) -> Counter[str]:
    counts = Counter[str]()
    for part in parts:
        counts.update(part)
    return counts


def by_parent(children: Iterable[TaskSpec], counts: Mapping[str, Counts]) -> Counter[str | None]:
    """Count the child task instances of each task."""
    found = Counter[str | None]()
    for child in children:
        found[child.parent] += sum(counts.get(child.task_id, {}).values())
    return found


def of_tasks(counts: Mapping[str, Counts], task_ids: list[str]) -> Counts:
    return counts.get(task_ids[0], {}) if len(task_ids) == 1 else total(counts.get(name, {}) for name in task_ids)
