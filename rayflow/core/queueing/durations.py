"""How long each task's attempts take, which sets how many go in a batch and what a turn costs."""

from cachetools import LRUCache

from rayflow.core.cluster.registry import BATCH_SECONDS, LARGEST_BATCH

# What a turn costs at most. Quicker tasks get as many turns as add up to this, for each of a longer one's.
WHOLE_TURN_SECONDS = 2 * BATCH_SECONDS
SHORTEST_SECONDS = BATCH_SECONDS / LARGEST_BATCH
MOST_TIMED_TASKS = 50_000


class Durations:
    """Keeps a moving average for each task."""

    def __init__(self) -> None:
        self._seconds = LRUCache[tuple[str, str], float](MOST_TIMED_TASKS)

    def observe(self, dag_id: str, task_id: str, seconds: float) -> None:
        usual = self._seconds.get((dag_id, task_id), seconds)
        self._seconds[dag_id, task_id] = 0.7 * min(usual, 4 * BATCH_SECONDS) + 0.3 * seconds

    def expected(self, dag_id: str, task_id: str) -> float:
        """The seconds to plan with. Work of unknown length fills a batch by itself, and takes a whole turn."""
        seconds = self._seconds.get((dag_id, task_id), WHOLE_TURN_SECONDS)
        return min(max(seconds, SHORTEST_SECONDS), WHOLE_TURN_SECONDS)
