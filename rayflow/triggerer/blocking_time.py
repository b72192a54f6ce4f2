"""Adding up short blocks of the event loop, since many of them hold up other triggers as one long block does."""

import time

from rayflow.triggerer.messages import Job

# The part of the loop's time for which the triggers of one class and DAG may block it.
FORGIVEN = 0.5


class Debts:
    def __init__(self) -> None:
        # By class and DAG, when all their blocks so far will have been forgiven.
        self._paid_at: dict[tuple[str, str], float] = {}

    def of(self, job: Job) -> float:
        """In seconds."""
        return max(self._paid_at.get((job.trigger.classpath, job.dag_id), 0) - time.monotonic(), 0) * FORGIVEN

    def add(self, job: Job, seconds: float) -> None:
        """For a block that has just ended."""
        now, key = time.monotonic(), (job.trigger.classpath, job.dag_id)
        paid_at = max(self._paid_at.get(key, 0), now - seconds) + seconds / FORGIVEN
        self._paid_at = {other: at for other, at in self._paid_at.items() if at > now} | {key: paid_at}
