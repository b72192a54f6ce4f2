"""Replies of the REST API about backfills and about the runs that a DAG has ahead of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from rayflow.model.states import RunState

Reprocess = Literal["none", "failed", "completed"]


@dataclass(kw_only=True)
class BackfillProgress:
    """Counts a backfill's runs by state. One that a person has cleared, and that has not ended again, is left out."""

    queued: int = 0
    running: int = 0
    success: int = 0
    failed: int = 0
    cleared: int = 0


@dataclass(kw_only=True)
class LeftAlone:
    """The dates that already had a run which the backfill does not rerun, by that run's state at the time."""

    success: int
    failed: int
    unfinished: int

    @classmethod
    def of(cls, counts: Iterable[tuple[RunState, int]]) -> Self:
        total: Counter[RunState] = Counter()
        for state, count in counts:
            total[state] += count
        success, failed = total[RunState.SUCCESS], total[RunState.FAILED]
        return cls(success=success, failed=failed, unfinished=total.total() - success - failed)


@dataclass(kw_only=True)
class Backfill:
    """A backfill. The fields from `run_backwards` on are Rayflow's additions."""

    id: int
    dag_id: str
    dag_display_name: str
    from_date: datetime
    to_date: datetime
    dag_run_conf: dict[str, Any]
    reprocess_behavior: Reprocess
    max_active_runs: int
    is_paused: bool
    created_at: datetime
    updated_at: datetime
    completed_at: datetime | None
    run_backwards: bool
    cancelled_at: datetime | None
    progress: BackfillProgress
    left_alone: LeftAlone
    # Set while it can get no further without a person.
    blocked_by: str | None


@dataclass(kw_only=True)
class BackfillDate:
    logical_date: datetime
    data_interval_end: datetime
    is_rerun: bool
    partition_key: str | None = None
    partition_date: datetime | None = None


@dataclass(kw_only=True)
class BackfillPreview:
    backfills: list[BackfillDate]
    total_entries: int
    left_alone: LeftAlone


@dataclass(kw_only=True)
class ComingRun:
    logical_date: datetime
    data_interval_start: datetime
    data_interval_end: datetime
    run_after: datetime


@dataclass(kw_only=True)
class ComingRuns:
    next_runs: list[ComingRun]
    total_entries: int


@dataclass(kw_only=True)
class UnpausePreview:
    is_paused: bool
    is_stale: bool
    catchup: bool
    max_active_runs: int
    # The runs that are overdue, and so would be created. With `is_count_cut` there are more, and no `last_due`.
    due_count: int
    is_count_cut: bool
    first_due: list[ComingRun]
    last_due: ComingRun | None
    # The first that is not due yet.
    next_run: ComingRun | None
    starts_asset_run: bool
    # What exists already and would go on.
    unfinished_runs: int
    backfill_id: int | None
    # Why it may run twice, if it was imported from an Airflow that was not done with it.
    warning: str | None = None
