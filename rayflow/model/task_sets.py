"""Sets of a DAG's tasks as bit masks, so that passing them along every edge of a long chain stays cheap."""

from collections.abc import Callable, Iterable, Mapping, Sequence


def bits_of(task_ids: Iterable[str]) -> dict[str, int]:
    """Give each task a bit, by its position."""
    return {task_id: 1 << position for position, task_id in enumerate(task_ids)}


def members(mask: int, task_ids: Sequence[str]) -> list[str]:
    """The tasks in a set, last first. `task_ids` are those that `bits_of` was given."""
    found = []
    while mask:
        position = mask.bit_length() - 1
        found.append(task_ids[position])
        mask ^= 1 << position
    return found


def reachable(
    task_ids: Iterable[str], neighbours: Callable[[str], Iterable[str]], masks: Mapping[str, int]
) -> dict[str, int]:
    """For each task, the union of the masks of all the other tasks that it can reach.

    `task_ids` has to list each task after its neighbours.
    """
    reached: dict[str, int] = {}
    for task_id in task_ids:
        union = 0
        for other in neighbours(task_id):
            union |= reached[other] | masks.get(other, 0)
        reached[task_id] = union
    return reached
