"""A worker's view of the Ray cluster that it is part of."""

import os
import time

import msgspec
import ray
from ray._private import worker

from rayflow.executors.ray import gpu_leases
from rayflow.executors.ray.containers import without_image
from rayflow.executors.ray.in_task.driver_spec import DriverSpec
from rayflow.model.dag_spec import instance_name
from rayflow.model.protocol.cluster import WorkerSpec
from rayflow.model.protocol.work import Assignment
from rayflow.worker.executor_context import ExecutorContext
from rayflow.worker.folders import WorkerFolder
from rayflow.worker.messages import Hook

# Ray sets these for its own workers, which attempts are not.
WORKERS_VARIABLES = ("PYTHONBREAKPOINT", "RAY_JOB_ID")
LEASE_POLL_SECONDS = 0.01


class RayExecutorContext(ExecutorContext):
    def __init__(self, spec: WorkerSpec) -> None:
        context = ray.get_runtime_context()
        super().__init__(context.get_node_id())
        self.address, self.ray_actor_id = ray.util.get_node_ip_address(), context.get_actor_id()
        self._spec = spec
        self._namespace, self._gcs_address = context.namespace, context.gcs_address
        self._resources = context.get_assigned_resources()
        self.is_in_container = "container" in context.runtime_env
        if self.is_in_container:
            # Its templates are in the container too, which ends with this worker.
            self.anchor = os.getpid()

    def environment(self) -> dict[str, str]:
        environment = {name: value for name, value in super().environment().items() if name not in WORKERS_VARIABLES}
        # Ray may have hidden every GPU from this actor, which holds none itself.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        if names := worker.global_worker.original_visible_accelerator_ids.get("GPU"):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
        return environment

    def await_devices(self, folder: WorkerFolder) -> tuple[int, ...]:
        if not self._spec.devices:
            return ()
        gpu_leases.file_claim(folder, self._spec)
        while (taken := gpu_leases.read_answer(folder)) is None:
            time.sleep(LEASE_POLL_SECONDS)
        return taken

    def import_hook(self, folder: WorkerFolder, devices: str) -> Hook:
        request = self._spec.sched_class.request
        runtime_env = request.read_runtime_env()
        driver = DriverSpec(
            self._gcs_address,
            self._namespace,
            self.node_id,
            runtime_env if self.is_in_container else without_image(runtime_env),
            self._resources | ({"GPU": self._spec.gpus} if self._spec.gpus else {}),
            list(filter(None, devices.split(","))),
            str(folder.path) if request.lend == "all" and devices else None,
        )
        return Hook("ray", "rayflow.executors.ray.in_task.driver:prepare", msgspec.msgpack.encode(driver))

    def show_work(self, assignment: Assignment | None) -> None:
        """Set the process's title, by which Ray's dashboard lists a worker."""
        title = "ray::RayflowWorker"
        if assignment:
            run, order = assignment.run, assignment.orders[0]
            name = instance_name(assignment.task_id or "", order.map_index)
            title = f"{title}:{run.dag_id}.{name} {run.run_id} try {order.try_number}"
        ray._raylet.setproctitle(title)  # type: ignore[attr-defined]
