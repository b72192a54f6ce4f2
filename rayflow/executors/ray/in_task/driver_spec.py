"""What a worker tells its attempts about the cluster that they may join."""

from typing import Any

from msgspec import Struct


class DriverSpec(Struct):
    address: str
    namespace: str
    node_id: str
    runtime_env: dict[str, Any]
    # What is reserved for the attempt, and its GPUs as CUDA names them.
    resources: dict[str, float]
    devices: list[str]
    # The worker's folder, if the attempt lends its GPUs to its Ray work.
    lending_folder: str | None
