"""What is free on one node, counting each GPU device."""

from collections import Counter
from functools import lru_cache

from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import ResourceRequest

# Ray's own precision. Whole numbers keep rounding errors from adding up.
UNIT = 10_000


@lru_cache(maxsize=4096)
def units_of(request: ResourceRequest) -> dict[str, int]:
    return {name: round(amount * UNIT) for name, amount in request.amounts.items()}


class Capacity:
    def __init__(self, node: NodeInfo) -> None:
        self._free = Counter({name: round(amount * UNIT) for name, amount in node.resources.items()})
        self._devices = [UNIT] * node.gpus
        # Devices that others hold, and until when they are taken to.
        self._withheld: dict[int, float] = {}
        # Requests that this node has no room for. On a full cluster, every pass asks every node.
        self._refused: set[ResourceRequest] = set()

    def gpus_for(self, request: ResourceRequest) -> float:
        """How many of this node's GPUs each of the request's processes takes."""
        return request.num_gpus

    def room_for(self, request: ResourceRequest, most: int) -> dict[str, int]:
        """For each resource that the request names, how many of its processes would fit."""
        room = {name: min(max(self._free[name], 0) // units, most) for name, units in units_of(request).items()}
        if request.num_gpus:
            shares = sum(max(free, 0) // _share(request) for _, free in self._usable())
            room["GPU"] = min(shares // max(int(request.num_gpus), 1), most)
        return room

    def fits(self, request: ResourceRequest, most: int = 1) -> int:
        """How many of the request's processes fit, up to `most`."""
        if request in self._refused:
            return 0
        if not (count := min(self.room_for(request, most).values(), default=most)):
            self._refused.add(request)
        return count

    def lacks(self, request: ResourceRequest, count: int = 1) -> frozenset[str]:
        """The resources of which there is too little for `count` of the request's processes."""
        return frozenset(name for name, room in self.room_for(request, count).items() if room < count)

    def take(self, request: ResourceRequest, devices: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Count a request as taken, and return its GPUs: the given ones, or the fullest that fit, to leave others
        whole.
        """
        if request.num_gpus and not devices:
            fitting = sorted((free, device) for device, free in self._usable() if free >= _share(request))
            devices = tuple(device for _, device in fitting[: max(int(request.num_gpus), 1)])
        self._add(request, devices, -1)
        return devices

    def give_back(self, request: ResourceRequest, devices: tuple[int, ...]) -> None:
        self._add(request, devices, 1)
        self._refused.clear()

    def withhold(self, devices: tuple[int, ...], until: float) -> None:
        self._withheld |= dict.fromkeys(devices, until)

    def stop_withholding(self, now: float) -> None:
        for device in [device for device, until in self._withheld.items() if until < now]:
            del self._withheld[device]
            self._refused.clear()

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
                self._devices[device] += sign * _share(request)


def _share(request: ResourceRequest) -> int:
    return min(units_of(request)["GPU"], UNIT)
