"""Keeping Ray's other users off the GPUs that Rayflow has chosen on a node.

Ray cannot be asked for a particular device, and packs fractions its own way. So workers reserve no GPU themselves.
The node's agent holds a lease for each device that has a worker: an actor with one whole GPU. Ray gives each the
lowest free device, so the node agent takes leases until it has the wanted ones, and gives back the rest.

Workers file their claims in their folders and leases are detached, so the node agent can be replaced at any moment.
"""

import math
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import ray
from ray._private import worker
from ray.exceptions import RayError

from rayflow.executors.ray.nodes import pinned
from rayflow.model.protocol.cluster import WorkerSpec
from rayflow.worker.folders import NodeFolder, WorkerFolder

PREFIX = "gpu-"
# How long Ray gets to grant a device while another is to be had.
PATIENCE_SECONDS = 10
# A device that was just given back may not be free yet.
RETURN_SECONDS = 2
CHECK_SECONDS = 2
RETRY_SECONDS = 15


class Claim(NamedTuple):
    devices: frozenset[int]
    # Its devices stay free in Ray, for the Ray work that its attempts start.
    lends: bool


def file_claim(folder: WorkerFolder, spec: WorkerSpec) -> None:
    folder.create(spec.term)
    _publish(folder, "gpu-claim", Claim(frozenset(spec.devices), spec.sched_class.request.lend == "all"))


def read_answer(folder: WorkerFolder) -> tuple[int, ...] | None:
    """The claimed devices that others hold, which is none if the claim is met. None until that is known."""
    with suppress(FileNotFoundError):
        return msgspec.msgpack.decode((folder.path / "gpu-answer").read_bytes(), type=tuple[int, ...])
    return None


def read_claims(folders: Iterable[WorkerFolder]) -> dict[WorkerFolder, tuple[Claim, tuple[int, ...] | None]]:
    """The workers' claims, each with its answer."""
    claims = {}
    for folder in folders:
        with suppress(FileNotFoundError):
            claim = msgspec.msgpack.decode((folder.path / "gpu-claim").read_bytes(), type=Claim)
            claims[folder] = claim, read_answer(folder)
    return claims


def _publish(folder: WorkerFolder, name: str, content: object) -> None:
    with suppress(FileNotFoundError):  # The worker was released meanwhile.
        draft = folder.path / uuid.uuid4().hex
        draft.write_bytes(msgspec.msgpack.encode(content))
        draft.replace(folder.path / name)


class RayflowGpuLease:
    def device(self) -> int:
        ((number, _),) = worker.global_worker.core_worker.resource_ids()["GPU"]  # type: ignore[attr-defined]
        return int(number)


class Lease(NamedTuple):
    actor: Any
    # Its answer to the last question about its device.
    news: Any
    asked_at: float


class GpuLeases:
    def __init__(self, node: NodeFolder, node_id: str) -> None:
        self._node, self._node_id = node, node_id
        self._prefix = f"{PREFIX}{node_id}-"
        self._held: dict[int, Lease] = {}
        self._pending: list[Lease] = []
        # While a worker lends: every device that Rayflow has had meanwhile. Lent work may hold any of these in Ray
        # while it runs on another, so only the number of their leases counts.
        self._interchangeable: set[int] = set()
        self._returned_at: dict[int, float] = {}
        # When the lease of each device was asked for, and the last of all.
        self._asked_at: dict[int, float] = {}
        self._last_asked = 0.0
        self._missing_since: dict[int, float] = {}
        self._given_up_at: dict[int, float] = {}
        self._next_check = 0.0
        self._has_inherited = False

    def tick(self) -> bool:
        """Take one step towards what is claimed. Return whether there is more to wait for."""
        claims = read_claims(self._node.all_workers())
        self._inherit()
        self._take_news()
        waiting = {folder: claim for folder, (claim, answer) in claims.items() if answer is None}
        met = [claim for claim, answer in claims.values() if answer == ()]
        lent = {device for claim in met if claim.lends for device in claim.devices}
        in_use = {device for claim in met for device in claim.devices}
        self._interchangeable = self._interchangeable | in_use if lent else set()
        # A device is leased before it is lent, which shows that nobody else has it.
        wanted = in_use.union(*(claim.devices for claim in waiting.values())) - lent
        missing, spare = self._compare(wanted)
        taken = self._taken_by_others(missing, spare)
        for folder, claim in waiting.items():
            if claim.devices & taken or not claim.devices & missing:
                _publish(folder, "gpu-answer", sorted(claim.devices & taken))
        self._given_up_at |= dict.fromkeys(taken, now := time.monotonic())
        # A running worker's lease may have died, and its device gone to someone else. That is tried only now and then.
        resting = {device for device in in_use if now - self._given_up_at.get(device, -math.inf) < RETRY_SECONDS}
        # A spare lease is kept while others are sought, or Ray would grant the same device again.
        if not (sought := missing - taken - resting):
            self._give_back(spare)
        self._request(len(sought))
        return bool(waiting or self._pending)

    def _inherit(self) -> None:
        if not self._has_inherited:
            for name in ray.util.list_named_actors():
                if name.startswith(self._prefix):
                    with suppress(ValueError):
                        self._ask(ray.get_actor(name))
            self._has_inherited = True

    def _take_news(self) -> None:
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + CHECK_SECONDS
            for device, lease in list(self._held.items()):
                if _is_ready(lease):
                    del self._held[device]
                    self._hold(lease)
        for lease in list(filter(_is_ready, self._pending)):
            self._pending.remove(lease)
            if (granted := self._hold(lease)) is not None:
                self._asked_at[granted] = lease.asked_at

    def _hold(self, lease: Lease) -> int | None:
        """Keep a lease that Ray has granted and return its device, unless it has died."""
        with suppress(RayError):
            device: int = ray.get(lease.news)
            self._held[device] = lease._replace(news=lease.actor.device.remote())
            return device
        return None

    def _compare(self, wanted: set[int]) -> tuple[set[int], set[int]]:
        """The devices that lack a lease, and those whose lease nobody needs."""
        missing, spare = wanted - self._held.keys(), self._held.keys() - wanted
        pairs = zip(sorted(missing & self._interchangeable), sorted(spare & self._interchangeable), strict=False)
        for device, substitute in pairs:
            missing.remove(device)
            spare.remove(substitute)
        return missing, spare

    def _taken_by_others(self, missing: set[int], spare: set[int]) -> set[int]:
        """The missing devices that Ray, asked since they were wanted, has passed over for another."""
        now, taken = time.monotonic(), set()
        self._missing_since = {device: self._missing_since.get(device, now) for device in missing}
        for device, since in self._missing_since.items():
            since = max(since, self._returned_at.get(device, 0) + RETURN_SECONDS)
            passed_over = not self._pending and any(
                other > device and self._asked_at.get(other, 0) >= since for other in spare
            )
            # With no other device free either, there is nowhere else to go, and the worker just waits.
            if passed_over or (spare and now - max(since, self._last_asked) > PATIENCE_SECONDS):
                taken.add(device)
        return taken

    def _give_back(self, devices: set[int]) -> None:
        for device in devices:
            ray.kill(self._held.pop(device).actor)
            self._returned_at[device] = time.monotonic()

    def _request(self, count: int) -> None:
        while len(self._pending) > count == 0:
            ray.kill(self._pending.pop().actor)
        while len(self._pending) < count:
            options = pinned(self._prefix + uuid.uuid4().hex[:8], self._node_id)
            self._ask(ray.remote(RayflowGpuLease).options(**options, num_cpus=0, num_gpus=1).remote())

    def _ask(self, actor: Any) -> None:
        self._last_asked = time.monotonic()
        self._pending.append(Lease(actor, actor.device.remote(), self._last_asked))


def _is_ready(lease: Lease) -> bool:
    return bool(ray.wait([lease.news], timeout=0)[0])
