"""Putting a worker in its task's image, on a node that was started from another.

Ray's own container sees only Ray's folder. A worker also needs its node's scratch folder, where the agent reads its
journal, and the storage, the node's credentials and its GPUs.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import ray

from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.settings import shared_environment
from rayflow.settings.sources import INHERITED
from rayflow.worker.folders import make_private, scratch_folder

IMAGE_KEYS = ("image_uri", "container")
# The node's variables that a container gets. The others, such as PATH, describe the node's own programs.
PASSED_ON = (
    "RAYFLOW",
    "AIRFLOW",
    "AWS_",
    "GOOGLE_",
    "AZURE_",
    "FSSPEC_",
    "NCCL_",
    "SSL_CERT_FILE",
    "CUDA_VISIBLE_DEVICES",
)
# Under rootless Podman, root in the container is the node's user, whatever user the image names.
AS_THE_NODES_USER = ["--userns=host", "--user=0:0", "--security-opt=label=disable"]
# What Ray adds as it starts a worker.
RAYS_OPTIONS = ["--cgroup-manager=cgroupfs", "--network=host", "--pid=host", "--ipc=host", "--entrypoint=python"]
PRINT_VERSIONS = "import sys, ray, rayflow; print('%d.%d' % sys.version_info[:2], ray.__version__, rayflow.__version__)"
GPU_ADVICE = "A container gets GPUs from NVIDIA's Container Toolkit, after `nvidia-ctk cdi generate` on the node."
FETCH_ADVICE = "Podman cannot fetch or start it. Give its full name, and log the node in to a private registry."
PODMAN_FAILED = 125
LONGEST_OUTPUT = 1500


def without_image(runtime_env: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in runtime_env.items() if key not in IMAGE_KEYS}


def prepare(
    runtime_env: dict[str, Any], seconds: float | None, *, image: str, config: NodeConfig, has_gpus: bool
) -> dict[str, Any]:
    """On the node: fetch and try the image, and return the `runtime_env` in which Ray is to start its workers."""
    if not shutil.which("podman"):
        raise RayflowError(f"Ray runs the image {image} with Podman, which that node lacks.")
    options = _run_options(config) + (["--device=nvidia.com/gpu=all"] if has_gpus else [])
    own_options = runtime_env.get("container", {}).get("run_options", [])
    _check(image, [*options, *map(os.path.expandvars, own_options)], config, seconds)
    # Ray expands variables in each option.
    escaped = [option.replace("$", "$$") for option in options]
    return without_image(runtime_env) | {"container": {"image": image, "run_options": escaped + own_options}}


def _run_options(config: NodeConfig) -> list[str]:
    folders = [make_private(scratch_folder(config.name))]
    if "://" not in (storage := config.storage_url.removeprefix("file://")):
        folders.append(Path(storage))
    # The container does not see the node's file of settings.
    own_settings = shared_environment()
    # It may hold a backend's token, and these options are shown by `ps` and by Ray. The worker has the scheduler's.
    del own_settings[INHERITED]
    variables = config.environment | own_settings | dict(os.environ)
    # Such as keys and certificates.
    files = {value for name, value in variables.items() if name.startswith(PASSED_ON) and _names_a_file(value)}
    return [
        "--rm",
        *AS_THE_NODES_USER,
        *(f"--volume={folder}:{folder}" for folder in folders),
        *(f"--volume={file}:{file}:ro" for file in sorted(files)),
        *(f"--env={prefix}*" for prefix in PASSED_ON),
        *(f"--env={name}={value}" for name, value in sorted(own_settings.items())),
    ]


def _names_a_file(value: str) -> bool:
    return value.startswith("/") and Path(value).is_file()


def _check(image: str, options: list[str], config: NodeConfig, seconds: float | None) -> None:
    """Ray would start a worker that cannot run again and again, and tell nobody."""
    command = ["podman", "run", "--quiet", *RAYS_OPTIONS, *options, "--", image, "-c", PRINT_VERSIONS]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise RayflowError(f"The image {image} was not fetched and started within {seconds:g} s.") from None
    needed = ["{}.{}".format(*sys.version_info), ray.__version__, config.version]
    advice = "An image needs Python {}, Ray {} and Rayflow {}, as its node has.".format(*needed)
    if ended.returncode:
        printed = ended.stderr[-LONGEST_OUTPUT:].strip()
        if ended.returncode == PODMAN_FAILED:
            advice = GPU_ADVICE if "CDI" in printed else FETCH_ADVICE
        raise RayflowError(f"The image {image} does not run. {advice}\n{printed}")
    if (found := ended.stdout.split()[-3:]) != needed:
        raise RayflowError(f"The image {image} has " + "Python {}, Ray {} and Rayflow {}. ".format(*found) + advice)
