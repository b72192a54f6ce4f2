"""Adding up short blocks of the event loop, since many of them hold up other triggers as one long block does."""

import time

from rayflow.triggerer.messages import Job

# The part of the loop's time for which the triggers of one class and DAG may block it.
ALLOWED_SHARE = 0.5


class BlockingTime:
    """How long the triggers of each class and DAG have lately blocked the event loop, beyond their allowed share."""

    def __init__(self) -> None:
        # By class and DAG, when the sum of their blocks so far will have decayed to zero.
        self._zero_at: dict[tuple[str, str], float] = {}

    def of(self, job: Job) -> float:
        """Return the seconds that count against a job."""
        return max(self._zero_at.get((job.trigger.classpath, job.dag_id), 0) - time.monotonic(), 0) * ALLOWED_SHARE

    def add(self, job: Job, seconds: float) -> None:
        """Add a block that has just ended."""
        now, key = time.monotonic(), (job.trigger.classpath, job.dag_id)
        zero_at = max(self._zero_at.get(key, 0), now - seconds) + seconds / ALLOWED_SHARE
        self._zero_at = {other: at for other, at in self._zero_at.items() if at > now} | {key: zero_at}
