"""Writing into scheduled task instances why no worker can be had for them, and failing them if none ever can."""

import logging
from collections import OrderedDict

from rayflow.core import advance, budget
from rayflow.core.admission import Admission
from rayflow.core.changes import Changes
from rayflow.core.fair_queue import Lane
from rayflow.model.cluster import Shape
from rayflow.model.rows import InstanceRow
from rayflow.model.states import TaskState
from rayflow.scheduler.demand import Obstacle
from rayflow.scheduler.live_runs import LiveRuns

log = logging.getLogger(__name__)


class Obstacles:
    def __init__(self, admission: Admission, runs: LiveRuns) -> None:
        self._admission = admission
        self._runs = runs
        self._by_shape: dict[Shape, Obstacle] = {}
        self.to_show: OrderedDict[Lane, None] = OrderedDict()

    def note(self, by_shape: dict[Shape, Obstacle]) -> None:
        """After admission. Only the lanes that have moved, or whose obstacle has changed, are looked at."""
        before, self._by_shape = self._by_shape, by_shape
        lanes, self._admission.moved = self._admission.moved, set()
        for shape in before.keys() | by_shape.keys():
            if before.get(shape) != by_shape.get(shape):
                lanes.update(self._admission.waiting_for(shape))
        self.to_show.update((lane, None) for lane in lanes if self._is_outdated(lane))

    def show(self) -> None:
        """Before the runs advance, so that a long lane's rows can still be written apart."""
        rows = 0
        for _ in range(min(len(self.to_show), budget.RUNS)):
            lane, _ = self.to_show.popitem(last=False)
            if self._runs.loaded.get(lane.run.row.id) is lane.run and self._is_outdated(lane):
                _show(lane, self._of(lane), self._runs.changes_of(lane.run))
                if (rows := rows + len(lane.items)) > budget.ROWS:
                    break

    def _of(self, lane: Lane) -> Obstacle | None:
        return self._by_shape.get(lane.shape) if self._admission.waits_for_worker(lane) else None

    def _is_outdated(self, lane: Lane) -> bool:
        while lane.items and lane.items[-1].state is not TaskState.SCHEDULED:
            lane.items.pop()
        if not (lane.items and isinstance(last := lane.items[-1], InstanceRow)):
            return False
        obstacle = self._of(lane)
        return obstacle.is_final or last.reason != obstacle.reason if obstacle else last.reason is not None


def _show(lane: Lane, obstacle: Obstacle | None, changes: Changes) -> None:
    """None is for one that has gone."""
    run, reason = lane.run, obstacle.reason if obstacle else None
    node = run.nodes[lane.items[-1].task_id]
    if reason and reason != node.obstacle:
        log.warning("%s of %s cannot start. %s", node.spec.task_id, run.row.dag_id, reason)
    node.obstacle = reason
    for instance in lane.items:
        if isinstance(instance, InstanceRow) and instance.state is TaskState.SCHEDULED:
            if obstacle and obstacle.is_final:
                advance.refuse(run, instance, obstacle.reason, changes)
            elif instance.reason != reason:
                run.set_state(instance, TaskState.SCHEDULED, changes, reason)
