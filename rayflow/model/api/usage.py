"""Replies about attempts, their metrics and what they have used."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from rayflow.model.states import Cause, TaskState

Grouping = Literal["dag", "owner", "pool", "team", "user", "day"]


@dataclass
class Attempt:
    # As text, since it is beyond what JavaScript's numbers hold exactly.
    id: str
    try_number: int
    rank: int | None
    state: TaskState
    cause: Cause | None
    error: str | None
    was_cached: bool
    # Why a cached task's result was or was not reused.
    cache_reason: str | None
    snapshot_id: str
    # The route that lists the files that it ran.
    code_url: str
    executor: str | None
    node: str | None
    ray_actor_id: str | None
    queued_at: datetime
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    # What it reserved. Memory is in bytes.
    cpus: float | None
    gpus: float | None
    # Which of its node's GPUs, by number.
    devices: list[int]
    memory: int | None
    # What it used. Utilisation runs from 0 to 1.
    peak_memory: int | None
    cpu_seconds: float | None
    gpu_seconds: float | None
    gpu_utilization: float | None
    peak_gpu_memory: int | None


@dataclass
class Series:
    name: str
    map_index: int
    rank: int | None
    rendered_map_index: str | None
    try_number: int
    steps: list[int]
    # Null stands for NaN or an infinity.
    values: list[float | None]


@dataclass
class GpuTotal:
    name: str
    gpu_hours: float = 0
    attempts: int = 0
    # The mean, weighted by GPU-hours, over the attempts that were measured.
    gpu_utilization: float | None = None
    # Of the same attempts: the GPU-hours in which their devices were held and computed nothing.
    idle_gpu_hours: float | None = None
