"""Giving the Ray tasks and actors that an attempt starts its project, so that they do not import an installed copy."""

import os
import uuid
import zipfile
from contextlib import suppress
from typing import Any

from rayflow.bundles.layout import read_options
from rayflow.executors.ray.containers import IMAGE_KEYS
from rayflow.model.bundles import MODULES, PROJECT
from rayflow.sdk.runtime import TaskRuntime

# Where the author's modules from outside the project go, since Ray takes one folder.
MODULES_FOLDER = ".rayflow-modules"


def with_project(runtime_env: dict[str, Any], runtime: TaskRuntime) -> dict[str, Any]:
    """Add the shipped project to a `runtime_env`, without the data that the attempt may have written since."""
    folder = runtime.working_folder()
    # Ray takes no folder beside an image.
    if runtime_env.keys() & {"working_dir", *IMAGE_KEYS} or not (folder.is_project and folder.root):
        return runtime_env
    archive = runtime.scratch_folder() / f"project-{os.getpid()}.zip"
    with zipfile.ZipFile(archive, "w") as zipped:
        # Ray's workers on a node share the folder of an equal archive, and would see what another attempt's wrote.
        zipped.writestr(".rayflow-attempt", uuid.uuid4().hex)
        for name in runtime.snapshot_files():
            with suppress(FileNotFoundError):
                if name.startswith((f"{PROJECT}/", f"{MODULES}/")):
                    zipped.write(folder.root / name, _path_there(name))
    variables = runtime_env.get("env_vars", {})
    paths = [*map(_path_there, read_options(folder.root).import_paths), variables.get("PYTHONPATH", "${PYTHONPATH}")]
    return runtime_env | {"working_dir": str(archive), "env_vars": variables | {"PYTHONPATH": os.pathsep.join(paths)}}


def _path_there(name: str) -> str:
    top, _, rest = name.partition("/")
    return f"{MODULES_FOLDER}/{rest}" if top == MODULES else rest or "."
