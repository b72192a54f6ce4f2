"""Operators that choose which of their children run."""

import datetime as dt
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from rayflow.model.states import RunType
from rayflow.sdk import timezone
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.skip_mixin import Choice, SkipMixin
from rayflow.sdk.context.task_context import Context


class BranchMixIn(SkipMixin):
    def do_branch(self, context: Context, branches_to_execute: Choice) -> Choice:
        self.skip_all_except(context["ti"], branches_to_execute)
        return branches_to_execute


class BaseBranchOperator(BranchMixIn, BaseOperator):
    """Follows some of its children and skips the rest. Subclass it and write `choose_branch`."""

    def choose_branch(self, context: Context) -> Choice:
        raise NotImplementedError(f"{self.task_type} has no choose_branch method")

    def execute(self, context: Context) -> Choice:
        return self.do_branch(context, self.choose_branch(context))


class LatestOnlyOperator(BaseBranchOperator):
    """Skips its children in a scheduled run that a later one has superseded."""

    def choose_branch(self, context: Context) -> Choice:
        return sorted(self.downstream_task_ids) if self._is_latest(context) else []

    def _is_latest(self, context: Context) -> bool:
        # Slow to import, and every `@task` imports this module.
        from rayflow.timetables import DataInterval, TimeRestriction

        run = context["dag_run"]
        if run.run_type not in (RunType.SCHEDULED, RunType.BACKFILL_JOB):
            return True
        following = self.dag.timetable.next_dagrun_info(
            last_automated_data_interval=DataInterval(run.data_interval_start, run.data_interval_end),
            restriction=TimeRestriction(run.logical_date, None, catchup=True),
        )
        return following is None or run.data_interval_end < timezone.utcnow() <= following.data_interval.end


class _TimeBranch(BaseBranchOperator):
    def __init__(
        self,
        *,
        follow_task_ids_if_true: Choice,
        follow_task_ids_if_false: Choice,
        use_task_logical_date: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.follow_task_ids_if_true = follow_task_ids_if_true
        self.follow_task_ids_if_false = follow_task_ids_if_false
        self.use_task_logical_date = use_task_logical_date

    def choose_branch(self, context: Context) -> Choice:
        run = context["dag_run"]
        moment = (
            (run.logical_date or run.run_after) if self.use_task_logical_date else dt.datetime.now(self.dag.timezone)
        )
        return self.follow_task_ids_if_true if self._matches(moment) else self.follow_task_ids_if_false

    def _matches(self, moment: dt.datetime) -> bool:
        raise NotImplementedError


class BranchDateTimeOperator(_TimeBranch):
    """Branches on whether the time is between two bounds, each a datetime, a time of day or None."""

    def __init__(
        self, *, target_lower: dt.datetime | dt.time | None, target_upper: dt.datetime | dt.time | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if target_lower is None and target_upper is None:
            raise ValueError(f"Task {self.task_id!r} needs a target_lower, a target_upper or both")
        self.target_lower, self.target_upper = target_lower, target_upper

    def _matches(self, moment: dt.datetime) -> bool:
        zone = self.dag.timezone
        lower, upper = (
            timezone.coerce_datetime(
                dt.datetime.combine(moment.astimezone(zone), bound) if isinstance(bound, dt.time) else bound, zone
            )
            if bound is not None
            else moment
            for bound in (self.target_lower, self.target_upper)
        )
        if isinstance(self.target_lower, dt.time) and isinstance(self.target_upper, dt.time) and upper < lower:
            # The window runs over midnight.
            return moment >= lower or moment <= upper
        return lower <= moment <= upper


class WeekDay(IntEnum):
    MONDAY = 1
    TUESDAY = 2
    WEDNESDAY = 3
    THURSDAY = 4
    FRIDAY = 5
    SATURDAY = 6
    SUNDAY = 7


def week_days(task_id: str, given: str | WeekDay | Iterable[str | WeekDay]) -> set[WeekDay]:
    days = set()
    for day in [given] if isinstance(given, str | int) else given:
        if isinstance(day, str) and day.upper() not in WeekDay.__members__:
            raise ValueError(f"Task {task_id!r}: {day!r} is not a day of the week")
        days.add(WeekDay[day.upper()] if isinstance(day, str) else WeekDay(day))
    return days


class BranchDayOfWeekOperator(_TimeBranch):
    """Branches on whether the day is one of `week_day`, given as names or as `WeekDay`s."""

    def __init__(self, *, week_day: str | WeekDay | Iterable[str | WeekDay], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.week_day = week_day
        self._days = week_days(self.task_id, week_day)

    def _matches(self, moment: dt.datetime) -> bool:
        return moment.isoweekday() in self._days
