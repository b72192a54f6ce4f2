"""Sensors that wait for a moment or a day."""

import datetime as dt
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rayflow.operators.branch import WeekDay, week_days
from rayflow.operators.triggers import DateTimeTrigger
from rayflow.sdk import timezone
from rayflow.sdk.bases.sensor import BaseSensorOperator, deferrable_or_default
from rayflow.sdk.context.task_context import Context


class _MomentSensor(BaseSensorOperator):
    """Waits for a moment, and ends at it rather than at the first poke after it."""

    _deferrable_by_default: bool | None = None
    _due: dt.datetime | None = None

    def __init__(
        self,
        *,
        deferrable: bool | None = None,
        start_from_trigger: bool = False,
        end_from_trigger: bool = False,
        trigger_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.deferrable = self._defers(deferrable)
        self.start_from_trigger, self.end_from_trigger = start_from_trigger, end_from_trigger

    def _target(self, context: Context) -> dt.datetime:
        raise NotImplementedError

    def poke(self, context: Context) -> bool:
        if (due := self._target(context)) != self._due:
            self.log.info("Waiting until %s", due.isoformat())
        self._due = due
        return timezone.utcnow() >= due

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        if (due := self._target(context)) > timezone.utcnow():
            self.log.info("Waiting until %s", due.isoformat())
            trigger = DateTimeTrigger(due, end_from_trigger=self.end_from_trigger)
            self.defer(trigger=trigger, method_name="execute_complete")
        return None

    def execute_complete(self, context: Context, event: Any = None) -> None:
        pass

    def _deadline(self) -> dt.datetime | None:
        # The default timeout would cut short a deferral of more than a week, which Airflow lets pass.
        return super()._deadline() if self._has_own_timeout or not self.deferrable else None

    def _get_next_poke_interval(self, started_at: Any, run_duration: Callable[[], float], poke_count: int) -> float:
        pause = super()._get_next_poke_interval(started_at, run_duration, poke_count)
        left = self._due.timestamp() - timezone.utcnow().timestamp() if self._due else 0
        # A subclass may go on waiting after the moment.
        return pause if left <= 0 and type(self).poke is not _MomentSensor.poke else max(min(pause, left), 0)

    @classmethod
    def _defers(cls, deferrable: bool | None) -> bool:
        return deferrable_or_default(cls._deferrable_by_default if deferrable is None else deferrable)

    @classmethod
    def _sleeps_in_worker(cls, arguments: Mapping[str, Any]) -> bool:
        return super()._sleeps_in_worker({**arguments, "deferrable": cls._defers(arguments.get("deferrable"))})


class DateTimeSensor(_MomentSensor):
    """Waits until a date and time, which may be a template."""

    template_fields: Sequence[str] = ("target_time",)
    _deferrable_by_default = False

    def __init__(self, *, target_time: str | dt.datetime, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time.isoformat() if isinstance(target_time, dt.datetime) else target_time

    def _target(self, context: Context) -> dt.datetime:
        return timezone.as_moment(self.target_time)


class DateTimeSensorAsync(DateTimeSensor):
    _deferrable_by_default = True


class TimeSensor(_MomentSensor):
    """Waits until a time of day, in the DAG's time zone, on the day that it began to wait."""

    def __init__(self, *, target_time: dt.time, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(target_time, dt.time):
            raise TypeError(f"Task {self.task_id!r}: target_time must be a datetime.time, not {target_time!r}")
        self.target_time = target_time

    def _target(self, context: Context) -> dt.datetime:
        zone = self.target_time.tzinfo or self.dag.timezone
        return dt.datetime.combine(self._started_at().astimezone(zone), self.target_time, zone).astimezone(dt.UTC)


class TimeSensorAsync(TimeSensor):
    _deferrable_by_default = True


class TimeDeltaSensor(_MomentSensor):
    """Waits until so long after the end of the run's data interval or, with none, after the run was due."""

    template_fields: Sequence[str] = ("delta",)

    def __init__(self, *, delta: dt.timedelta | int | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.delta = delta

    def _target(self, context: Context) -> dt.datetime:
        end: dt.datetime = context.get("data_interval_end") or context["dag_run"].run_after
        return end + _span(self.delta)


class TimeDeltaSensorAsync(TimeDeltaSensor):
    _deferrable_by_default = True


class WaitSensor(_MomentSensor):
    """Waits so long from when it first started."""

    template_fields: Sequence[str] = ("time_to_wait",)

    def __init__(self, time_to_wait: dt.timedelta | int | str, deferrable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(deferrable=deferrable, **kwargs)
        self.time_to_wait = time_to_wait

    def _target(self, context: Context) -> dt.datetime:
        return self._due or self._started_at() + _span(self.time_to_wait)


def _span(given: Any) -> dt.timedelta:
    """Read a length of time. As in Airflow, a number is minutes."""
    return dt.timedelta(minutes=float(given)) if isinstance(given, int | float | str) else given


class DayOfWeekSensor(BaseSensorOperator):
    """Waits until today, or else the logical date, is one of `week_day`."""

    def __init__(
        self, *, week_day: str | WeekDay | Iterable[str | WeekDay], use_task_logical_date: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.week_day, self.use_task_logical_date = week_day, use_task_logical_date
        self._days = week_days(self.task_id, week_day)

    def poke(self, context: Context) -> bool:
        run = context["dag_run"]
        moment = (run.logical_date or run.run_after) if self.use_task_logical_date else timezone.utcnow()
        return moment.isoweekday() in self._days
