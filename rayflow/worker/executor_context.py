"""What a worker learns from its executor. These answers are for a machine on its own."""

import os

from rayflow.model.protocol.work import Assignment
from rayflow.worker.folders import WorkerFolder
from rayflow.worker.messages import Hook


class ExecutorContext:
    address = "127.0.0.1"
    ray_actor_id: str | None = None
    is_in_container = False

    def __init__(self, node_id: str) -> None:
        self.node_id = node_id
        # The process that starts the node's workers. Templates that are not in use end with it.
        self.anchor = os.getppid()

    def environment(self) -> dict[str, str]:
        """What attempts start from. It is the same for all the workers of a node that have the same request."""
        return dict(os.environ)

    def await_devices(self, folder: WorkerFolder) -> tuple[int, ...]:
        """Wait until the worker's GPUs are kept from others, or return those that others hold."""
        return ()

    def import_hook(self, folder: WorkerFolder, devices: str) -> Hook | None:
        """What to call once an attempt imports the executor's library. `devices` is its CUDA_VISIBLE_DEVICES."""
        return None

    def show_work(self, assignment: Assignment | None) -> None:
        """Let people see, outside Rayflow, what the worker is running."""
