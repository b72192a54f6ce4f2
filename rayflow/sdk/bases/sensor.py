"""`BaseSensorOperator`: a task that checks for something, again and again, until it is there."""

import random
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn, TypeVar

from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.skip_mixin import SkipMixin
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.options import converted, duration
from rayflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    TaskDeferralTimeout,
)
from rayflow.sdk.runtime import running
from rayflow.sdk.tracebacks import describe, summarize
from rayflow.settings import settings

SensorClass = TypeVar("SensorClass", bound=type["BaseSensorOperator"])


class PokeReturnValue:
    """What `poke` returns to give the task a value."""

    def __init__(self, is_done: bool, xcom_value: Any = None) -> None:
        self.is_done = is_done
        self.xcom_value = xcom_value

    def __bool__(self) -> bool:
        return bool(self.is_done)


def deferrable_or_default(deferrable: bool | None) -> bool:
    return settings().operators.default_deferrable if deferrable is None else deferrable


class BaseSensorOperator(BaseOperator):
    """Waits for a condition. Subclass it and write `poke`, which returns whether the wait is over."""

    ui_color = "#e6f1f2"
    valid_modes = ("poke", "reschedule")
    _is_sensor = True
    # Airflow 2's sensors have these. SkipMixin is not a base, since Airflow 3's may list it before this class.
    skip: Callable[..., None] = SkipMixin.skip
    skip_all_except: Callable[..., None] = SkipMixin.skip_all_except

    def __init__(
        self,
        *,
        poke_interval: timedelta | float = 60,
        timeout: timedelta | float | None = None,
        soft_fail: bool = False,
        mode: str = "poke",
        exponential_backoff: bool = False,
        max_wait: timedelta | float | None = None,
        silent_fail: bool = False,
        never_fail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = f"Task {self.task_id!r}"
        if mode not in self.valid_modes:
            raise ValueError(f"{owner}: mode must be {' or '.join(self.valid_modes)}, not {mode!r}")
        if soft_fail and never_fail:
            raise ValueError(f"{owner} can have soft_fail or never_fail, not both")
        self._has_own_timeout = timeout is not None
        timeout = settings().sensors.default_timeout if timeout is None else timeout
        self.poke_interval: float = converted(owner, "poke_interval", duration, poke_interval or 0).total_seconds()
        self.timeout: float = converted(owner, "timeout", duration, timeout).total_seconds()
        self.max_wait: timedelta | None = converted(owner, "max_wait", duration, max_wait)
        self.mode, self.exponential_backoff = mode, exponential_backoff
        self.soft_fail, self.silent_fail, self.never_fail = soft_fail, silent_fail, never_fail

    @property
    def reschedule(self) -> bool:
        return self.mode == "reschedule"

    def poke(self, context: Context) -> bool | PokeReturnValue:
        raise NotImplementedError(f"{self.task_type} has no poke method")

    def execute(self, context: Context) -> Any:
        started, pokes = self._started_at(), 0

        def waited() -> float:
            return (datetime.now(UTC) - started).total_seconds()

        while not (result := self._poke_once(context)):
            if (left := self.timeout - waited()) <= 0:
                self._give_up(self._timeout_error())
            pokes += 1
            pause = min(self._get_next_poke_interval(started, waited, pokes), left)
            if self.reschedule:
                raise AirflowRescheduleException(datetime.now(UTC) + timedelta(seconds=pause))
            time.sleep(pause)
        return result.xcom_value if isinstance(result, PokeReturnValue) else None

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except (AirflowSkipException, AirflowRescheduleException):
            raise
        except TaskDeferralTimeout:
            self._give_up(self._timeout_error())
        except (AirflowException, AirflowTaskTimeout) as error:
            self._give_up(error)

    def _started_at(self) -> datetime:
        """Return when `timeout` counts from: the first attempt, unless this sensor is only a step of another task."""
        ti = running[-1].context.ti if running else None
        return (ti.order.first_started_at or ti.attempt_started_at) if ti and ti.task is self else datetime.now(UTC)

    def _deadline(self) -> datetime | None:
        """Return when any wait must end, however it was begun. A subclass may have set `timeout` to anything."""
        return None if self.timeout is None else self._started_at() + duration(self.timeout)

    def _limit_of_wait(self) -> datetime | None:
        """Return the deadline of a sensor that is about to defer or be rescheduled, or give up if it has passed."""
        if (deadline := self._deadline()) and deadline <= datetime.now(UTC):
            self._give_up(self._timeout_error())
        return deadline

    def _poke_once(self, context: Context) -> bool | PokeReturnValue:
        try:
            return self.poke(context)
        except (AirflowSkipException, AirflowRescheduleException):
            raise
        except (AirflowSensorTimeout, AirflowTaskTimeout, AirflowFailException) as error:
            self._give_up(error)
        except Exception as error:
            if self.silent_fail:
                self.log.error("The poke failed, and the sensor goes on:\n%s", describe(error))
                return False
            if self.never_fail:
                self._give_up(error)
            raise

    def _get_next_poke_interval(self, started_at: Any, run_duration: Callable[[], float], poke_count: int) -> float:
        """Return the seconds until the next poke.

        A pause as long as the wait so far doubles each time, and needs no count to be kept between attempts.
        """
        if not self.exponential_backoff:
            return self.poke_interval
        pause = (self.poke_interval + run_duration()) * random.uniform(0.75, 1)
        return min(pause, self.max_wait.total_seconds()) if self.max_wait else pause

    def _timeout_error(self) -> AirflowSensorTimeout:
        return AirflowSensorTimeout(
            f"Sensor {self.task_id!r} has waited past its timeout of {duration(self.timeout).total_seconds():g} s"
        )

    def _give_up(self, error: BaseException) -> NoReturn:
        if self.soft_fail or self.never_fail:
            option = "soft_fail" if self.soft_fail else "never_fail"
            raise AirflowSkipException(f"{summarize(error)}, and it has {option}") from error
        raise error

    @classmethod
    def _sleeps_in_worker(cls, arguments: Mapping[str, Any]) -> bool:
        if "deferrable" in cls._own_arguments:
            defers = deferrable_or_default(arguments.get("deferrable"))
        else:
            defers = hasattr(cls, "execute_complete")
        return not defers and arguments.get("mode", "poke") == "poke"


def poke_mode_only(cls: SensorClass) -> SensorClass:
    """Forbid the reschedule mode, which would lose what the sensor keeps between pokes."""
    cls.valid_modes = ("poke",)  # type: ignore[assignment]
    return cls
