"""Whether the tasks that would be moved out of a large request's way could all go on elsewhere."""

from collections.abc import Iterable
from contextlib import ExitStack

from rayflow.core.cluster.node_selection import Slot
from rayflow.core.cluster.preemption.room_search import Room, RoomSearch
from rayflow.core.cluster.preemption.victims import Ground, Reach, Scene
from rayflow.core.cluster.workers import Worker
from rayflow.model.protocol.cluster import SchedulingClass


def can_all_move(scene: Scene, sched_class: SchedulingClass, room: Room) -> bool:
    """Each needs free room, or room that it may itself take back. This only tries that out, and changes nothing."""
    registry, gone = scene.registry, set[Worker]()
    with ExitStack() as undo:

        def take_away(victims: Iterable[Worker]) -> None:
            for victim in victims:
                gone.add(victim)
                for member, node in registry.ranks_of(victim):
                    registry.count_as_gone(member, node)
                    undo.callback(registry.count_as_there, member, node)

        def put(of_class: SchedulingClass, place: list[Slot]) -> None:
            for node, devices in place:
                registry.charge(trial := Worker("", of_class, node.info.id, devices), node)
                undo.callback(registry.discharge, trial, node)

        take_away(room.victims)
        put(sched_class, room.place)
        moved = (worker for worker, ground in room.victims.items() if ground is Ground.CAN_MOVE)
        for worker in sorted(moved, key=lambda worker: -worker.gpus):
            if (found := RoomSearch(scene, worker.sched_class, Reach.EITHER, without=gone).find()) is None:
                return False
            take_away(found.victims)
            put(worker.sched_class, found.place)
    return True
