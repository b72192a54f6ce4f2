"""Keeping the values of a task's `env_vars` from Ray, whose dashboard shows every `runtime_env` that it is given."""

import json
import os
import pkgutil
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from rayflow.model.masking import is_sensitive

# These take effect only if a process starts with them.
READ_AT_START = re.compile(
    r"PATH|PYTHON(PATH|HASHSEED|UNBUFFERED|UTF8|WARNINGS)|LD_\w+|MALLOC_\w+|TZ|LANG|LC_\w+|\w+_NUM_THREADS|RAY_\w+"
)
# Ray installs the environment's packages with these.
READ_BY_INSTALLERS = re.compile(
    r"(PIP|UV|CONDA|CMAKE|SSL)_\w+|(HTTPS?|NO|ALL)_PROXY|\w+_CA_BUNDLE|CC|CXX|(C|CXX|CPP|LD)FLAGS|MAX_JOBS|CUDA_HOME"
    r"|TORCH_CUDA_ARCH_LIST",
    re.IGNORECASE,
)


def split_variables(runtime_env: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The `runtime_env` with only the variables that Ray itself needs, and the other variables."""
    rest = {key: value for key, value in runtime_env.items() if key != "env_vars"}
    referred_to = set(re.findall(r"\$\{?(\w+)", json.dumps(rest)))

    def is_needed(name: str) -> bool:
        if name in referred_to or (installs_packages(rest) and READ_BY_INSTALLERS.fullmatch(name)):
            return True
        return bool(READ_AT_START.fullmatch(name)) and not is_sensitive(name)

    variables: dict[str, str] = runtime_env.get("env_vars", {})
    needed = {name: value for name, value in variables.items() if is_needed(name)}
    withheld = {name: value for name, value in variables.items() if name not in needed}
    return rest | ({"env_vars": needed} if needed else {}), withheld


def installs_packages(runtime_env: dict[str, Any]) -> bool:
    return not runtime_env.keys().isdisjoint(("pip", "uv", "conda"))


def setting_variables(variables: dict[str, str], next_hook: Callable[[], None] | str | None) -> Callable[[], None]:
    """A `worker_process_setup_hook`. Ray keeps its pickle apart, and shows only its name."""

    def set_task_variables() -> None:
        # A variable that is not as its raylet has it was set by the piece of Ray work itself, which wins.
        of_node: dict[str, str] = {}
        with suppress(psutil.Error):  # In a container, the raylet is out of sight.
            of_node = psutil.Process(os.getppid()).environ()
        os.environ.update({name: value for name, value in variables.items() if os.getenv(name) == of_node.get(name)})
        if next_hook:
            (pkgutil.resolve_name(next_hook) if isinstance(next_hook, str) else next_hook)()

    return set_task_variables
