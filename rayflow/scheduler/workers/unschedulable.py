"""Writing into scheduled task instances why no worker can be had for them, and failing them if none ever can."""

import logging
from collections import OrderedDict

from rayflow.core import budget
from rayflow.core.changes import Changes
from rayflow.core.queueing.admission import Admission
from rayflow.core.queueing.ready_queue import ReadyQueue
from rayflow.core.runs import instances
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.rows import InstanceRow
from rayflow.model.states import TaskState
from rayflow.scheduler.runs.live_runs import LiveRuns
from rayflow.scheduler.workers.demand import Obstacle

log = logging.getLogger(__name__)


class Obstacles:
    def __init__(self, admission: Admission, runs: LiveRuns) -> None:
        self._admission = admission
        self._runs = runs
        self._by_sched_class: dict[SchedulingClass, Obstacle] = {}
        self.to_write: OrderedDict[ReadyQueue, None] = OrderedDict()

    def note(self, by_sched_class: dict[SchedulingClass, Obstacle]) -> None:
        """Find the ready queues that show the wrong reason, among those that have moved or have a new obstacle."""
        before, self._by_sched_class = self._by_sched_class, by_sched_class
        ready_queues, self._admission.moved = self._admission.moved, set()
        for sched_class in before.keys() | by_sched_class.keys():
            if before.get(sched_class) != by_sched_class.get(sched_class):
                ready_queues.update(self._admission.waiting_for(sched_class))
        self.to_write.update((ready_queue, None) for ready_queue in ready_queues if self._is_outdated(ready_queue))

    def write_reasons(self) -> None:
        """Write the reasons, before the runs advance, so that a long ready queue's rows can still be written apart."""
        rows = 0
        for _ in range(min(len(self.to_write), budget.RUNS)):
            ready_queue, _ = self.to_write.popitem(last=False)
            if self._runs.loaded.get(ready_queue.run.row.id) is ready_queue.run and self._is_outdated(ready_queue):
                _write_reason(ready_queue, self._of(ready_queue), self._runs.changes_of(ready_queue.run))
                if (rows := rows + len(ready_queue.items)) > budget.ROWS:
                    break

    def _of(self, ready_queue: ReadyQueue) -> Obstacle | None:
        return (
            self._by_sched_class.get(ready_queue.sched_class) if self._admission.waits_for_worker(ready_queue) else None
        )

    def _is_outdated(self, ready_queue: ReadyQueue) -> bool:
        while ready_queue.items and ready_queue.items[-1].state is not TaskState.SCHEDULED:
            ready_queue.items.pop()
        if not (ready_queue.items and isinstance(last := ready_queue.items[-1], InstanceRow)):
            return False
        obstacle = self._of(ready_queue)
        if obstacle is None:
            return last.reason is not None
        return obstacle.is_final or last.reason != obstacle.reason


def _write_reason(ready_queue: ReadyQueue, obstacle: Obstacle | None, changes: Changes) -> None:
    """Give each instance the obstacle as its reason, or fail it for a final one. None clears the reason."""
    run, reason = ready_queue.run, obstacle.reason if obstacle else None
    task_run = run.task_runs[ready_queue.items[-1].task_id]
    if reason and reason != task_run.obstacle:
        log.warning("%s of %s cannot start. %s", task_run.spec.task_id, run.row.dag_id, reason)
    task_run.obstacle = reason
    for instance in ready_queue.items:
        if isinstance(instance, InstanceRow) and instance.state is TaskState.SCHEDULED:
            if obstacle and obstacle.is_final:
                instances.refuse(run, instance, obstacle.reason, changes)
            elif instance.reason != reason:
                run.set_state(instance, TaskState.SCHEDULED, changes, reason)
