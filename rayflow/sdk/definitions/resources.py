"""Reading a task's resource request and execution policy from the several ways of giving them."""

import json
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from rayflow.model.resources import ExecutionPolicy, Pairs, Replicas, ResourceRequest, read_size
from rayflow.sdk.unsupported import warn_of_no_effect

NO_RESOURCES, DEFAULT_POLICY = ResourceRequest(), ExecutionPolicy()
LARGEST_GANG = 4096
# Ray counts in ten-thousandths.
SMALLEST_AMOUNT = 0.0001
LARGEST_AMOUNT = 10**18
SMALLEST_GPU_MEMORY = 2**20
# Longer spans, such as `timedelta.max`, are cut to this, so that adding one to a date cannot overflow.
FOREVER = timedelta(days=36_500)
STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
ENVIRONMENT_KEYS = (
    "conda",
    "config",
    "container",
    "env_vars",
    "image_uri",
    "pip",
    "py_executable",
    "py_modules",
    "uv",
    "working_dir",
)
AIRFLOW_RESOURCES = {"cpus": "num_cpus", "gpus": "num_gpus", "ram": "memory", "disk": None}
KUBERNETES_KEYS = {
    "request_cpu": "num_cpus",
    "request_memory": "memory",
    "limit_gpu": "num_gpus",
    "node_selectors": "label_selector",
}
POD_RESOURCES = {"cpu": "num_cpus", "memory": "memory", "nvidia.com/gpu": "num_gpus"}


def is_name(value: Any) -> bool:
    """Return whether a value is printable text.

    Names end up in the scheduler's own writes, so one that the database refuses would stop every DAG.
    """
    return isinstance(value, str) and value.isprintable()


def _amount(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError("a number, zero or more")
    if value > LARGEST_AMOUNT:
        raise ValueError(f"at most {LARGEST_AMOUNT:.0e}")
    if 0 < value < SMALLEST_AMOUNT:
        raise ValueError(f"zero, or at least {SMALLEST_AMOUNT}")
    return value


def _gpus(value: Any) -> float:
    if _amount(value) > 1 and value % 1:
        raise ValueError("a whole number, or a fraction below 1")
    return float(value) if value % 1 else int(value)


def _bytes(value: Any) -> int:
    if not isinstance(value, str):
        return int(_amount(value))
    if (size := read_size(value)) is None:
        raise ValueError("a number of bytes or a size such as '512MiB' or '4GB'")
    return _bytes(size)


def _gpu_memory(value: Any) -> int:
    # `gpu_memory=20` is meant as gigabytes, and would put thousands of tasks on one card.
    if 0 < (size := _bytes(value)) < SMALLEST_GPU_MEMORY or (value and not size and not isinstance(value, str)):
        raise ValueError("a size of at least 1MiB, such as '20GiB'")
    return size


def _accelerators(value: Any) -> str | tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and names and all(name and is_name(name) for name in names)):
        raise ValueError("a name such as 'H100', or a list of names in order of preference")
    first, *others = dict.fromkeys(names)
    return (first, *others) if others else str(first)


def _whole(least: int, most: int | None = None) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if type(value) is not int or value < least or (most is not None and value > most):
            upper = "" if most is None else f" and at most {most}"
            raise ValueError(f"a whole number, {least} or more{upper}")
        return value

    return read


def seconds(value: Any) -> float:
    if not _amount(span := value.total_seconds() if isinstance(value, timedelta) else value):
        raise ValueError("a timedelta or a number of seconds, above zero")
    return min(float(span), FOREVER.total_seconds())


def _of_type(kind: type, wanted: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not isinstance(value, kind) or value == "" or (kind is str and not is_name(value)):
            raise ValueError(wanted)
        return value

    return read


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(map(repr, choices))}")
        return str(value)

    return read


def _custom_resources(value: Any) -> tuple[tuple[str, float], ...]:
    if not all(map(is_name, value)) or value.keys() & {"CPU", "GPU", "memory"}:
        raise ValueError("a dict of custom resources (for the usual ones, use num_cpus, num_gpus and memory)")
    return tuple(sorted((name, _amount(amount)) for name, amount in value.items() if amount))


def _labels(value: Any) -> Pairs:
    if not (isinstance(value, Mapping) and all(is_name(text) for pair in value.items() for text in pair)):
        raise ValueError("a dict of strings, such as {'zone': 'in(a,b)'}")
    return tuple(sorted(value.items()))


def _environment(value: Any) -> str | None:
    if not isinstance(value, Mapping) or value.keys() - set(ENVIRONMENT_KEYS):
        raise ValueError(f"a dict with keys from {', '.join(ENVIRONMENT_KEYS)}")
    variables = value.get("env_vars", {})
    if not (
        isinstance(variables, Mapping) and all(isinstance(text, str) for pair in variables.items() for text in pair)
    ):
        raise ValueError("a dict whose env_vars are strings")
    if variables.get("CUDA_VISIBLE_DEVICES"):
        raise ValueError("a dict whose env_vars leave CUDA_VISIBLE_DEVICES to Rayflow, which sets it from num_gpus")
    if any(isinstance(value.get(key), str) for key in ("pip", "uv")):
        raise ValueError("a dict that lists its packages, as in {'pip': ['pandas==2.3.0']}")
    if len(value.keys() & {"pip", "uv", "conda"}) > 1:
        raise ValueError("a dict with only one of pip, uv and conda")
    if not all("://" in str(place) for place in [*value.get("py_modules", ()), value.get("working_dir", "://")]):
        raise ValueError("a dict whose working_dir and py_modules are URLs (the DAG folder is shipped anyway)")
    container = value.get("container", {"image": "none"})
    images = (value.get("image_uri", "none"), container.get("image") if isinstance(container, Mapping) else None)
    if not all(image and is_name(image) for image in images):
        raise ValueError("a dict that names its image by a string, as in {'image_uri': 'trainer:1.2'}")
    try:
        return json.dumps(dict(value), sort_keys=True) if value else None
    except TypeError:
        raise ValueError("plain JSON data") from None


_FLAG = _of_type(bool, "True or False")
READERS: dict[str, Callable[[Any], Any]] = {
    "num_cpus": _amount,
    "num_gpus": _gpus,
    "gpu_memory": _gpu_memory,
    "memory": _bytes,
    "resources": _custom_resources,
    "accelerator_type": _accelerators,
    "label_selector": _labels,
    "runtime_env": _environment,
    "isolated": _FLAG,
    "lend": _one_of("nothing", "cpus", "all"),
    "num_workers": _whole(1, LARGEST_GANG),
    "placement_strategy": _one_of(*STRATEGIES),
    "replicas": _of_type(Replicas, "given to @actor"),
    "max_memory": _bytes,
    "max_reruns": _whole(0),
    "queue_timeout": seconds,
    "progress_timeout": seconds,
    "cache": _FLAG,
    "cache_version": str,
    "keep_checkpoints": _whole(1),
    "preemptible": _FLAG,
}
REQUEST_OPTIONS = frozenset(READERS) - {"resources"}


class RequestOptions(NamedTuple):
    request: ResourceRequest = NO_RESOURCES
    policy: ExecutionPolicy = DEFAULT_POLICY
    # Whether the author said what the task lends.
    has_lend: bool = False


def read_request(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> RequestOptions:
    """Read a task's request and policy from its own arguments, which beat its `default_args`."""
    # Providers' operators have arguments of these names, so in `default_args` they are meant for those.
    asked = _asked(
        {name: value for name, value in defaults.items() if name not in ("num_workers", "replicas")}
    ) | _asked(own)
    if not asked:
        return RequestOptions()
    values = {}
    for name, value in asked.items():
        try:
            values[name] = READERS[name](value)
        except ValueError as wanted:
            raise ValueError(f"{name} must be {wanted}, not {value!r}") from None
    policy = ExecutionPolicy(**{name: values.pop(name) for name in ExecutionPolicy.__struct_fields__ if name in values})
    request = ResourceRequest(**values)
    if 0 < policy.max_memory < request.memory:
        raise ValueError("max_memory cannot be less than memory")
    if request.replicas and (request.num_workers or request.isolated):
        raise ValueError("An actor's replicas are single processes that are reused: drop num_workers and isolated")
    return RequestOptions(request, policy, has_lend="lend" in values)


def _asked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    config = arguments.get("executor_config")
    config = config if isinstance(config, Mapping) else {}
    ray = config.get("RayExecutor") or {}
    if not isinstance(ray, Mapping) or ray.keys() - READERS.keys():
        raise ValueError(f"executor_config['RayExecutor'] must be a dict of {', '.join(READERS)}, not {ray!r}")
    asked, image = _from_kubernetes(config)
    for source in (ray, arguments):
        asked |= _from_resources(source.get("resources"))
        asked |= {name: source[name] for name in REQUEST_OPTIONS if source.get(name) is not None}
    if image and isinstance(environment := asked.get("runtime_env", {}), Mapping):
        asked["runtime_env"] = {"image_uri": image, **environment}
    return asked


def _from_resources(resources: Any) -> dict[str, Any]:
    """Translate Airflow's names for the usual resources, and any others as Ray's custom ones."""
    if not resources:
        return {}
    if not isinstance(resources, Mapping):
        raise ValueError(f"resources must be a dict, such as {{'cpus': 2, 'ram': 512}}, not {resources!r}")
    asked = {option: resources[name] for name, option in AIRFLOW_RESOURCES.items() if option and resources.get(name)}
    if "memory" in asked:
        asked["memory"] = f"{asked['memory']}MiB"
    if resources.get("disk"):
        warn_of_no_effect("resources['disk']", "Rayflow does not place tasks by disk space")
    custom = {name: amount for name, amount in resources.items() if name not in AIRFLOW_RESOURCES}
    return asked | ({"resources": custom} if custom else {})


def _from_kubernetes(config: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return what carries over from the settings of a pod: its image and its requests."""
    older = config.get("KubernetesExecutor") or {}
    containers = getattr(getattr(config.get("pod_override"), "spec", None), "containers", None) or [None]
    resources = getattr(containers[0], "resources", None)
    # As in Kubernetes, a limit with no request is the request too.
    amounts = {**(getattr(resources, "limits", None) or {}), **(getattr(resources, "requests", None) or {})}
    asked = {option: amounts[name] for name, option in POD_RESOURCES.items() if amounts.get(name)}
    asked |= {option: older[name] for name, option in KUBERNETES_KEYS.items() if older.get(name)}
    for option in asked.keys() & {"num_cpus", "num_gpus"}:
        text = str(asked[option])
        asked[option] = float(text[:-1]) / 1000 if text.endswith("m") else float(text)
    return asked, older.get("image") or getattr(containers[0], "image", None)
