"""Keeping the Ray work of a task that lends its GPUs on those GPUs.

Ray counts them as free, and gives such work whichever free device comes first, which may be another lender's.
So each of the job's workers on the task's node exchanges the devices that Ray gave it for the task's own.
"""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.worker import Worker

from rayflow.executors.ray.gpu_leases import read_claims
from rayflow.worker.folders import WorkerFolder

VARIABLE = "RAYFLOW_LENT_GPUS"
HOOK = "rayflow.executors.ray.in_task.lending.keep_to_lent_devices"


def describe(node_id: str, folder: str, devices: list[str]) -> str:
    return json.dumps([node_id, folder, devices])


def keep_to_lent_devices() -> None:
    """Point one of the job's Ray workers at the lent GPUs. It runs as each of them starts."""
    node_id, folder, lent = json.loads(os.environ[VARIABLE])
    find_ids = Worker.get_accelerator_ids_for_accelerator_resource

    def find_own_ids(worker: Worker, resource_name: str, resource_regex: str) -> Any:
        ids = find_ids(worker, resource_name, resource_regex)
        if resource_name != "GPU" or not ids or ray.get_runtime_context().get_node_id() != node_id:
            return ids
        names = worker.original_visible_accelerator_ids.get("GPU")
        claims = read_claims(map(WorkerFolder, Path(folder).parent.iterdir())).values()
        claimed = {str(names[device] if names else device) for claim, _ in claims for device in claim.devices}
        return list(map(type(ids[0]), exchange(Path(folder, "lent"), list(map(str, ids)), lent, claimed)))

    Worker.get_accelerator_ids_for_accelerator_resource = find_own_ids  # type: ignore[method-assign,assignment]


def exchange(table: Path, granted: list[str], lent: list[str], claimed: set[str]) -> list[str]:
    """The devices to use in place of those that Ray granted. The table says what the job's live workers have taken.

    Work beyond what was lent keeps Ray's choice, unless one of the node's workers has claimed that.
    """
    with table.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        rows = [row for row in json.loads(file.read() or "[]") if psutil.pid_exists(row[0])]
        # Work that shares one of Ray's devices shares one here too.
        taken = {theirs: ours for pid, theirs, ours in rows if pid != os.getpid() or theirs in granted}
        for theirs in sorted(granted):
            if theirs not in taken:
                users = list(taken.values())
                choices = [*lent, theirs] if theirs not in claimed else lent
                taken[theirs] = min((users.count(ours), ours not in lent, ours != theirs, ours) for ours in choices)[-1]
        rows = [row for row in rows if row[0] != os.getpid()] + [[os.getpid(), one, taken[one]] for one in granted]
        file.truncate(0)
        file.write(json.dumps(rows))
    return list(dict.fromkeys(taken[one] for one in granted))
