"""The arguments that every task takes: their defaults, and the checks that they pass at parse time."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from difflib import get_close_matches
from enum import StrEnum
from pkgutil import resolve_name
from typing import Any, NoReturn

from rayflow.model.dag_spec import DEFAULT_POOL
from rayflow.model.states import TriggerRule
from rayflow.sdk.definitions.resources import FOREVER, REQUEST_OPTIONS, is_name
from rayflow.sdk.unsupported import warn_of_no_effect
from rayflow.settings import EXECUTORS

Hook = Callable[..., Any]
Callbacks = Hook | Sequence[Hook] | None

_ID = re.compile(r"[\w.-]{1,250}")
_AIRFLOWS_EXECUTOR = re.compile(r"(\w+\.)*(Celery\w*|\w*Kubernetes|Edge|Dask|Aws\w+)Executor")
# Each clear adds the tries so far to them, and the sum must fit a 32-bit column.
MOST_RETRIES = 10**9
OLD_TRIGGER_RULES = {"none_failed_or_skipped": TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS, "dummy": TriggerRule.ALWAYS}


class WeightRule(StrEnum):
    DOWNSTREAM = "downstream"
    UPSTREAM = "upstream"
    ABSOLUTE = "absolute"


class PriorityWeightStrategy:
    """A weight rule of the author's own. It is asked once, when the file is read, and about the first try."""

    def get_weight(self, ti: Any) -> int:
        raise NotImplementedError(f"{type(self).__name__} has no get_weight method")


class TaskOptions:
    """The arguments that every task takes.

    Defaults live on the class, so an operator holds only what was set, and copying it is cheap.
    """

    owner: str = "airflow"
    email: str | Sequence[str] | None = None
    email_on_retry: bool = True
    email_on_failure: bool = True
    retries: int = 0
    retry_delay: timedelta = timedelta(minutes=5)
    retry_exponential_backoff: float = 0
    max_retry_delay: timedelta | None = None
    retry_policy: Any = None
    execution_timeout: timedelta | None = None
    start_date: datetime | None = None
    end_date: datetime | None = None
    depends_on_past: bool = False
    ignore_first_depends_on_past: bool = True
    wait_for_past_depends_before_skipping: bool = False
    wait_for_downstream: bool = False
    trigger_rule: TriggerRule = TriggerRule.ALL_SUCCESS
    priority_weight: int = 1
    weight_rule: WeightRule | PriorityWeightStrategy = WeightRule.DOWNSTREAM
    queue: str = "default"
    pool: str = DEFAULT_POOL
    pool_slots: int = 1
    max_active_tis_per_dag: int | None = None
    max_active_tis_per_dagrun: int | None = None
    executor: str | None = None
    executor_config: dict[str, Any]
    resources: Any = None
    run_as_user: str | None = None
    sla: timedelta | None = None
    on_execute_callback: Callbacks = None
    on_success_callback: Callbacks = None
    on_failure_callback: Callbacks = None
    on_retry_callback: Callbacks = None
    on_skipped_callback: Callbacks = None
    do_xcom_push: bool = True
    multiple_outputs: bool = False
    map_index_template: str | None = None
    render_template_as_native_obj: bool | None = None
    inlets: list[Any]
    outlets: list[Any]
    task_display_name: str | None = None
    doc: str | None = None
    doc_md: str | None = None
    doc_json: str | None = None
    doc_yaml: str | None = None
    doc_rst: str | None = None
    logger_name: str | None = None
    allow_nested_operators: bool = True


ATTRIBUTES = frozenset(TaskOptions.__annotations__)
OPTIONS = ATTRIBUTES | REQUEST_OPTIONS | {"params", "pre_execute", "post_execute"}
# Airflow 2's names. Each holds wherever the new name is an argument and the old one is not.
RENAMED = {
    "task_concurrency": "max_active_tis_per_dag",
    "xcom_push": "do_xcom_push",
    "skip_exit_code": "skip_on_exit_code",
    "execution_date": "logical_date",
    "use_task_execution_date": "use_task_logical_date",
    "use_task_execution_day": "use_task_logical_date",
}


def older_name_of(name: str) -> property:
    """Return an attribute that reads and sets another, for subclasses that were written for Airflow 2."""
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def check_id(kind: str, value: Any) -> str:
    if not (isinstance(value, str) and _ID.fullmatch(value)):
        raise ValueError(f"A {kind} is 1 to 250 letters, digits, dashes, dots and underscores, not {value!r}")
    return str.__str__(value)


def duration(value: Any) -> timedelta:
    span = timedelta(seconds=min(value, FOREVER.total_seconds())) if isinstance(value, int | float) else value
    if not isinstance(span, timedelta) or span.total_seconds() < 0:
        raise ValueError(f"must be a timedelta or a number of seconds, zero or more, not {value!r}")
    return span if span.total_seconds() < FOREVER.total_seconds() else FOREVER


def whole_number(least: int | None) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        try:
            number = int(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"must be a whole number, not {value!r}") from None
        if least is not None and number < least:
            raise ValueError(f"must be at least {least}, not {value!r}")
        return max(-(2**31), min(number, 2**31 - 1))

    return convert


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _one_of(choices: Mapping[str, Any]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not (isinstance(value, str) and value in choices):
            raise ValueError(f"must be one of {', '.join(choices)}, not {value!r}")
        return choices[value]

    return convert


def _executor(value: Any) -> str | None:
    if isinstance(value, str) and _AIRFLOWS_EXECUTOR.fullmatch(value):
        warn_of_no_effect(f"executor={value!r}", "Rayflow does not have that executor, and uses its default one")
        return None
    return str(_one_of({name: name for name in EXECUTORS})(value))


def _weight_rule(value: Any) -> WeightRule | PriorityWeightStrategy:
    if isinstance(value, str) and "." not in value:
        return _one_of({rule.value: rule for rule in WeightRule})(value)  # type: ignore[no-any-return]
    strategy = resolve_name(value) if isinstance(value, str) else value
    strategy = strategy() if isinstance(strategy, type) else strategy
    if not isinstance(strategy, PriorityWeightStrategy):
        raise ValueError(f"must be downstream, upstream, absolute or a PriorityWeightStrategy, not {value!r}")
    return strategy


def _retry_policy(value: Any) -> Any:
    if isinstance(value, type) or not hasattr(value, "evaluate"):
        raise ValueError(f"must be an instance of a RetryPolicy, not {value!r}")
    return value


def _backoff(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"must be True, False or the factor that the delay grows by, not {value!r}")
    return 2.0 if value is True else float(value)


def _text(value: Any) -> str:
    if not is_name(value):
        raise ValueError(f"must be a printable string, not {value!r}")
    return str.__str__(value)


CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "owner": lambda value: ", ".join(map(str, as_list(value))),
    "retries": lambda value: min(max(0, whole_number(None)(value)), MOST_RETRIES),
    "retry_delay": duration,
    "retry_exponential_backoff": _backoff,
    "max_retry_delay": duration,
    "retry_policy": _retry_policy,
    "execution_timeout": duration,
    "trigger_rule": _one_of({rule.value: rule for rule in TriggerRule} | OLD_TRIGGER_RULES),
    "priority_weight": whole_number(None),
    "weight_rule": _weight_rule,
    "queue": _text,
    "pool": lambda value: _text(value) or DEFAULT_POOL,
    "pool_slots": whole_number(1),
    "max_active_tis_per_dag": whole_number(0),
    "max_active_tis_per_dagrun": whole_number(0),
    "executor": _executor,
    "executor_config": dict,
    "inlets": as_list,
    "outlets": as_list,
    "task_display_name": str,
}


def converted(owner: str, name: str, convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert an argument that may be None, and say whose it is if it is wrong."""
    try:
        return None if value is None else convert(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{owner}: {name} {error}") from None


def refuse_unknown(owner: str, names: Iterable[str], known: Iterable[str]) -> NoReturn:
    close = get_close_matches(name := min(names), known, n=1)
    raise TypeError(f"{owner} has no argument {name!r}" + (f". Did you mean {close[0]!r}?" if close else ""))
