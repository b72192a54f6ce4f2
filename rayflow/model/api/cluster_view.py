"""The cluster as the leader sees it at one moment. Amounts are by Ray's names, and memory is in bytes."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class InstanceName:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int


@dataclass
class Worker:
    """A process that holds a request."""

    id: str
    state: Literal["starting", "idle", "busy"]
    reserved: dict[str, float]
    # Its GPUs, by their numbers on the node. With a fraction, it shares the device.
    devices: list[int]
    # The same GPUs as its attempts' CUDA_VISIBLE_DEVICES names them, which differs if the node was given only some.
    device_names: list[str]
    # For a replica, the name of its `@actor` class.
    actor: str | None
    ray_actor_id: str | None
    # The first attempt of its batch.
    running: InstanceName | None


@dataclass
class Node:
    id: str
    name: str
    executor: str
    state: Literal["ready", "draining", "silent"]
    resources: dict[str, float]
    reserved: dict[str, float]
    labels: dict[str, str]
    workers: list[Worker]
    # Of each of its GPUs, as requests for `gpu_memory` share it out.
    gpu_memory: int | None = None


@dataclass
class Waiting:
    """The scheduled instances of one task in one run."""

    first: InstanceName
    count: int
    priority: int
    request: str
    reason: str
    team: str | None = None
    user: str | None = None
    run_priority: int = 0


@dataclass
class TeamUse:
    """The GPUs that a team's workers hold, and those that its scheduled task instances ask for."""

    # None for the work of no team.
    name: str | None
    used_gpus: float
    used_by_type: dict[str, float]
    # Of those that it uses, the ones beyond its shares.
    borrowed_gpus: float
    queued_tasks: int
    queued_gpus: float


@dataclass
class ClusterView:
    nodes: list[Node]
    # The most urgent first, and not all of a long one. `queued` counts every instance.
    queue: list[Waiting]
    queued: int
    ray_dashboard_url: str | None
    # Empty where no teams are set up.
    teams: list[TeamUse] = field(default_factory=list)
