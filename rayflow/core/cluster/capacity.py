"""What is free on one node, counting each GPU device."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import UNIT as UNIT
from rayflow.model.resources import ResourceRequest

MOST_REFUSALS = 256


@lru_cache(maxsize=4096)
def units_of(request: ResourceRequest) -> dict[str, int]:
    return {name: round(amount * UNIT) for name, amount in request.amounts.items()}


class Need(NamedTuple):
    """What one process takes on a node with a given card, in units."""

    cpus: int
    memory: int
    # How many devices, and how much of each.
    devices: int
    share: int


@lru_cache(maxsize=4096)
def need_of(request: ResourceRequest, card_memory: int | None) -> Need:
    units, gpus = units_of(request), round(request.gpus_on(card_memory) * UNIT)
    return Need(units.get("CPU", 0), units.get("memory", 0), -(-gpus // UNIT), min(gpus, UNIT))


class Free(NamedTuple):
    """What is free on a node, in units."""

    cpus: int
    memory: int
    # Of each device that has any room, from the least.
    devices: tuple[int, ...]


class Capacity:
    def __init__(self, node: NodeInfo) -> None:
        self.card_memory = node.card_memory
        # Called whenever `state` may have changed.
        self.on_change: Callable[[], None] = lambda: None
        self._free = Counter({name: round(amount * UNIT) for name, amount in node.resources.items()})
        self._devices = [UNIT] * node.gpus
        # Devices that others hold, and until when they are taken to.
        self._withheld: dict[int, float] = {}
        # Requests that this node has no room for. On a full cluster, every pass asks every node.
        self._refused: set[ResourceRequest] = set()

    def gpus_for(self, request: ResourceRequest) -> float:
        """How many of this node's GPUs each of the request's processes takes."""
        return request.gpus_on(self.card_memory)

    def set_card_memory(self, memory: int | None) -> None:
        """Only while no request for GPU memory is taken, or another share would be given back."""
        self.card_memory = memory
        self._refused.clear()

    def state(self) -> Free:
        devices = sorted(free for _, free in self._usable() if free > 0)
        return Free(max(self._free["CPU"], 0), max(self._free["memory"], 0), tuple(devices))

    def device_with(self, free: int) -> int:
        """The first device of which exactly this much is free."""
        return next(device for device, left in self._usable() if left == free)

    def room_for(self, request: ResourceRequest, most: int) -> dict[str, int]:
        """For each resource that the request names, how many of its processes would fit."""
        room = {name: min(max(self._free[name], 0) // units, most) for name, units in units_of(request).items()}
        if request.uses_gpus:
            need = need_of(request, self.card_memory)
            shares = sum(max(free, 0) // need.share for _, free in self._usable())
            room["GPU"] = min(shares // need.devices, most)
        return room

    def fits(self, request: ResourceRequest, most: int = 1) -> int:
        """How many of the request's processes fit, up to `most`."""
        if request in self._refused:
            return 0
        if not (count := min(self.room_for(request, most).values(), default=most)):
            if len(self._refused) >= MOST_REFUSALS:
                self._refused.clear()
            self._refused.add(request)
        return count

    def lacks(self, request: ResourceRequest, count: int = 1) -> frozenset[str]:
        """The resources of which there is too little for `count` of the request's processes."""
        return frozenset(name for name, room in self.room_for(request, count).items() if room < count)

    def take(self, request: ResourceRequest, devices: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Count a request as taken, and return its GPUs: the given ones, or the fullest that fit, to leave others
        whole.
        """
        if request.uses_gpus and not devices:
            need = need_of(request, self.card_memory)
            fitting = sorted((free, device) for device, free in self._usable() if free >= need.share)
            devices = tuple(device for _, device in fitting[: need.devices])
        self._add(request, devices, -1)
        return devices

    def give_back(self, request: ResourceRequest, devices: tuple[int, ...]) -> None:
        self._add(request, devices, 1)
        self._refused.clear()

    def withhold(self, devices: tuple[int, ...], until: float) -> None:
        self._withheld |= dict.fromkeys(devices, until)
        self.on_change()

    def stop_withholding(self, now: float) -> None:
        for device in [device for device, until in self._withheld.items() if until < now]:
            del self._withheld[device]
            self._refused.clear()
            self.on_change()

    @property
    def has_withheld(self) -> bool:
        return bool(self._withheld)

    def _usable(self) -> list[tuple[int, int]]:
        """Each device with what is free of it."""
        return [(device, free) for device, free in enumerate(self._devices) if device not in self._withheld]

    def _add(self, request: ResourceRequest, devices: tuple[int, ...], sign: int) -> None:
        for name, units in units_of(request).items():
            self._free[name] += sign * units
        for device in devices:
            if device < len(self._devices):
                self._devices[device] += sign * need_of(request, self.card_memory).share
        self.on_change()
