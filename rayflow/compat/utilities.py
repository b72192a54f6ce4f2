"""Small utilities that provider packages import from Airflow."""

import logging
import os
import pkgutil
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any, Self

from rayflow.operators.python import determine_kwargs
from rayflow.sdk.context.configuration import conf
from rayflow.sdk.definitions.abstract_operator import group_to_join
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.placeholders import ArgNotSet
from rayflow.sdk.providers import import_string
from rayflow.stable_names import load, stable_name

log = logging.getLogger("rayflow.task")


class _SetDuringExecution(ArgNotSet):
    def __repr__(self) -> str:
        return "(set when the task runs)"

    def __reduce__(self) -> tuple[Any, ...]:
        return load, stable_name(__name__, "SET_DURING_EXECUTION")


SET_DURING_EXECUTION = _SetDuringExecution()


def is_arg_set(value: Any) -> bool:
    return not isinstance(value, ArgNotSet)


def to_boolean(astring: str | None) -> bool:
    return (astring or "").strip().lower() in ("true", "t", "yes", "y", "1")


def convert_camel_to_snake(camel_str: str) -> str:
    return re.sub(r"(?<=.)[A-Z]+", r"_\g<0>", camel_str).lower()


def validate_key(k: str, max_length: int = 250) -> None:
    if not (isinstance(k, str) and len(k) <= max_length and re.fullmatch(r"[\w.-]+", k)):
        raise AirflowException(f"A name is 1 to {max_length} letters, digits, dashes, dots and underscores, not {k!r}")


def qualname(o: Any) -> str:
    named = o if hasattr(o, "__qualname__") else type(o)
    return f"{named.__module__}.{named.__name__}"


def iter_namespace(ns: ModuleType) -> Iterator[pkgutil.ModuleInfo]:
    return pkgutil.iter_modules(ns.__path__, f"{ns.__name__}.")


def is_valid_dotpath(path: Any) -> bool:
    return isinstance(path, str) and all(part.isidentifier() for part in path.split("."))


def add_deprecated_classes(module_imports: Mapping[str, Mapping[str, str]], package: str, **wording: Any) -> None:
    """Keep a package's old modules importable. Each is a table from a name, or "*" for any, to where that is now."""

    def find(moved: Mapping[str, str], name: str) -> Any:
        if name.startswith("__") or not {name, "*"} & moved.keys():
            raise AttributeError(name)
        return import_string(moved.get(name) or f"{moved['*']}.{name}")

    for old, moved in module_imports.items():
        name = package if old == package else f"{package}.{old}"
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = partial(find, moved)


def renew_from_kt(principal: str | None, keytab: str, exit_on_fail: bool = True) -> int:
    """Get a Kerberos ticket into the cache that `[kerberos] ccache` names, and return kinit's exit code."""
    command = [conf.get("kerberos", "kinit_path", "kinit"), "-k", "-t", keytab, "-c", conf.get("kerberos", "ccache")]
    return subprocess.run([*command, principal or conf.get("kerberos", "principal")], check=exit_on_fail).returncode


def execute_in_subprocess(cmd: list[str], cwd: str | None = None, env: Mapping[str, str] | None = None) -> None:
    subprocess.run(cmd, cwd=cwd, env=env, check=True)


class KeywordParameters:
    """Those of some keywords that a function takes."""

    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        self._kwargs = kwargs

    @classmethod
    def determine(cls, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        return cls(determine_kwargs(func, args, kwargs))

    def unpacking(self) -> Mapping[str, Any]:
        return self._kwargs

    serializing = unpacking


def make_kwargs_callable(func: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(func)
    def with_those_it_takes(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **determine_kwargs(func, args, kwargs))

    return with_those_it_takes


def get_unique_task_id(task_id: str, dag: Any = None, task_group: Any = None) -> str:
    group = group_to_join({"dag": dag, "task_group": task_group})
    return group.unused_child_id(task_id) if group else task_id


@contextmanager
def patch_environ(new_env_variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in new_env_variables if name in os.environ}
    os.environ.update(new_env_variables)
    try:
        yield
    finally:
        for name in new_env_variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _logged(what: str) -> Any:
    return staticmethod(lambda *args, **kwargs: log.debug("%s: %s %s", what, args, kwargs))


class Stats:
    """Logs, at the level DEBUG, the events that providers count for StatsD."""

    incr, decr, gauge, timing = map(_logged, ("Counted up", "Counted down", "Measured", "Timed"))
    initialize = _logged("Counting was set up")

    @staticmethod
    @contextmanager
    def timer(*args: Any, **kwargs: Any) -> Iterator[None]:
        started = time.monotonic()
        yield
        Stats.timing(*args, seconds=time.monotonic() - started, **kwargs)


def get_stats_factory() -> type[Stats]:
    return Stats


def configure_orm(*args: Any, **kwargs: Any) -> None:
    """Providers call it in a fork, to renew the connections to Airflow's database. DAG code has none to renew."""
