"""Deadline alerts: a callback that runs when a run has not succeeded in time."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pkgutil import resolve_name
from typing import Any

from msgspec.structs import replace

from rayflow.model.dag_spec import DeadlineSpec
from rayflow.model.protocol.callbacks import DeadlineCallback
from rayflow.sdk import timezone
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.templating import Renderer
from rayflow.sdk.notifications.notifier import BaseNotifier
from rayflow.sdk.secrets.variables import Variable

RUN_FIELDS = """
    dag_id logical_date data_interval_start data_interval_end run_after start_date run_type conf
""".split()  # noqa: SIM905


class DeadlineReference:
    """What an alert's interval counts from."""

    DAGRUN_QUEUED_AT = DeadlineSpec("queued_at", 0)
    DAGRUN_LOGICAL_DATE = DeadlineSpec("logical_date", 0)

    @staticmethod
    def FIXED_DATETIME(datetime_: datetime) -> DeadlineSpec:
        return DeadlineSpec("fixed", 0, datetime.fromisoformat(timezone.convert_to_utc(datetime_).isoformat()))

    @staticmethod
    def AVERAGE_RUNTIME(max_runs: int = 0, min_runs: int | None = None) -> DeadlineSpec:
        most = max_runs or 10
        if not 1 <= (least := most if min_runs is None else min_runs) <= most:
            raise ValueError(f"min_runs must be from 1 to max_runs, which is {most}, not {least}")
        return DeadlineSpec("average_runtime", 0, max_runs=most, min_runs=least)


@dataclass
class VariableInterval:
    """An interval whose seconds are in a Variable, which is read whenever the DAG's file is."""

    key: str

    def resolve(self) -> timedelta:
        return timedelta(seconds=float(Variable.get(self.key)))


@dataclass
class Callback:
    """A function, plain or async, a notifier class, or the import path of either. Text in `kwargs` is a template."""

    callback_callable: Callable[..., Any] | str
    kwargs: dict[str, Any] | None = field(default_factory=dict)
    executor: str | None = None

    def __post_init__(self) -> None:
        if not (callable(self.callback_callable) or isinstance(self.callback_callable, str)):
            raise TypeError(f"A callback is a function or an import path, not {self.callback_callable!r:.80}")
        if "context" in (self.kwargs or ()):
            raise ValueError("A callback is given its context, so its kwargs cannot have that key")

    def __call__(self, context: Context) -> None:
        target, kwargs = self.callback_callable, self.kwargs or {}
        function = resolve_name(target) if isinstance(target, str) else target
        if isinstance(function, type) and issubclass(function, BaseNotifier):
            function, kwargs = function(**kwargs), {}
        kwargs = Renderer(context.ti.task, context, template_ext=()).render(kwargs)
        parameters = inspect.signature(function).parameters.values()
        if any(parameter.name == "context" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            is_notifier = isinstance(function, BaseNotifier)
            kwargs["context"] = context if is_notifier else {key: context[key] for key in ("dag_run", "deadline")}
        if inspect.isawaitable(result := function(**kwargs)):
            import asyncio

            asyncio.run(_awaited(result))


async def _awaited(awaitable: Any) -> None:
    await awaitable


@dataclass
class DeadlineAlert:
    reference: DeadlineSpec
    interval: timedelta | VariableInterval
    callback: Callable[..., Any]
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.reference, DeadlineSpec):
            raise TypeError(f"A deadline's reference is one of DeadlineReference's, not {self.reference!r:.80}")
        if not isinstance(self.interval, timedelta | VariableInterval):
            raise TypeError(f"A deadline's interval is a timedelta, not {self.interval!r:.80}")
        if not isinstance(self.callback, Callback):
            self.callback = Callback(self.callback)

    def to_spec(self) -> DeadlineSpec:
        interval = self.interval.resolve() if isinstance(self.interval, VariableInterval) else self.interval
        if abs(interval.days) > 36_500:
            raise ValueError(f"A deadline's interval can be 100 years at most, not {interval}")
        return replace(self.reference, interval=interval.total_seconds())


def missed_alert(context: Context, request: DeadlineCallback, attempt_id: int) -> DeadlineAlert:
    """Return the alert whose deadline was missed, and give the context the dicts that Airflow's callbacks read."""
    run = context.dag_run
    alert: DeadlineAlert = run.dag.deadline[request.number]
    now = run.runtime.get_run(run.dag_id, run.run_id)
    fields = {name: getattr(run, name) for name in RUN_FIELDS} | dict.fromkeys(("run_id", "dag_run_id"), run.run_id)
    fields |= {"state": now and now.state, "end_date": now and now.end_date}
    context["dag_run"] = {name: one.isoformat() if isinstance(one, datetime) else one for name, one in fields.items()}
    context["deadline"] = {
        "id": attempt_id,
        "name": alert.name,
        "deadline_time": timezone.parse(request.due_at.isoformat()),
    }
    return alert
