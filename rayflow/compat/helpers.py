"""Small utilities and constants that DAG files import from Airflow."""

import os
import random
import re
import socket
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from rayflow.sdk.context.plugins import import_paths
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.timeouts import alarm
from rayflow.sdk.timezone import default_timezone


class ParsingContext(NamedTuple):
    dag_id: str | None = None
    task_id: str | None = None


def get_parsing_context() -> ParsingContext:
    """Return the DAG and the task that the file is loaded for. A load that serves many tasks has neither."""
    wanted = definition_context.loading and definition_context.loading.wanted
    return ParsingContext(*wanted) if wanted else ParsingContext()


def apply_defaults(init: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function as it is, since every operator's `__init__` gets its `default_args` without asking."""
    return init


def check_cycle(dag: DAG) -> None:
    dag.topological_sort()


def get_airflow_home() -> str:
    return os.environ["AIRFLOW_HOME"]


def timeout(seconds: float = 1, error_message: str = "Timed out") -> AbstractContextManager[None]:
    return alarm(seconds, error_message)


def chunks(items: Sequence[Any], chunk_size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def exactly_one(*values: Any) -> bool:
    return sum(map(bool, values)) == 1


def at_most_one(*values: Any) -> bool:
    return sum(bool(value) for value in values if value is not NOTSET) <= 1


def is_container(obj: Any) -> bool:
    return hasattr(obj, "__iter__") and not isinstance(obj, str)


def as_tuple(obj: Any) -> tuple[Any, ...]:
    return tuple(obj) if is_container(obj) else (obj,)


def as_flattened_list(iterable: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for part in iterable for item in part]


def reduce_in_chunks(fn: Callable[[Any, Any], Any], iterable: list[Any], initializer: Any, chunk_size: int = 0) -> Any:
    return reduce(fn, chunks(iterable, chunk_size or len(iterable) or 1), initializer)


def get_random_string(length: int = 8, choices: str = string.ascii_letters + string.digits) -> str:
    return "".join(random.choices(choices, k=length))


def get_email_address_list(addresses: str | Iterable[str]) -> list[str]:
    return [one.strip() for one in re.split("[,;]", addresses)] if isinstance(addresses, str) else list(addresses)


def mkdirs(path: str, mode: int) -> None:
    Path(path).mkdir(mode, parents=True, exist_ok=True)


def get_host_ip_address() -> str:
    return socket.gethostbyname(socket.getfqdn())


def utc_epoch() -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC)


def merge_dicts(dict1: dict[Any, Any], dict2: dict[Any, Any]) -> dict[Any, Any]:
    nested = {key for key, value in dict2.items() if isinstance(value, dict) and isinstance(dict1.get(key), dict)}
    return dict1 | dict2 | {key: merge_dicts(dict1[key], dict2[key]) for key in nested}


def prune_dict(val: Any, mode: str = "strict") -> Any:
    """Drop what is None or, in the mode "truthy", false. So go the containers that this leaves empty."""

    def is_kept(item: Any) -> bool:
        return bool(item) if mode == "truthy" or isinstance(item, dict | list) else item is not None

    if isinstance(val, dict):
        return {key: pruned for key, item in val.items() if is_kept(pruned := prune_dict(item, mode))}
    return [pruned for item in val if is_kept(pruned := prune_dict(item, mode))] if isinstance(val, list) else val


def __getattr__(name: str) -> Any:
    """Work out Airflow's settings when they are read.

    The DAG and plugins folders are those of the copy of the bundle that is running.
    """
    if name == "TIMEZONE":
        return default_timezone()
    if name == "AIRFLOW_HOME":
        return get_airflow_home()
    if (paths := import_paths()) and name in ("DAGS_FOLDER", "PLUGINS_FOLDER"):
        return paths[0] if name == "DAGS_FOLDER" else str(Path(paths[-1], "plugins"))
    raise AttributeError(name)
