"""What timetables are asked and what they answer, as data, since a custom one can answer only from another process."""

from datetime import UTC, datetime

from msgspec import Struct, field

from rayflow.model.states import RunType

Span = tuple[datetime, datetime]


class PlannedRun(Struct, frozen=True, array_like=True):
    # Its start is the logical date.
    interval: Span
    run_after: datetime
    # Set only by a timetable that names its own runs.
    run_id: str | None = None


class NextRuns(Struct, frozen=True, tag="Coming"):  # stored name
    """The scheduled runs after the last one. With `until`, the first that is due later than that ends the list."""

    last: Span | None
    most: int
    until: datetime | None = None


class BackfillRuns(Struct, frozen=True, tag="Between"):  # stored name
    """The runs of a backfill: from one date to another, whatever the DAG's own dates, and none that is not yet due."""

    earliest: datetime
    latest: datetime
    most: int
    # By the asker's clock, since another process may answer.
    due_by: datetime = field(default_factory=lambda: datetime.now(UTC))


class ManualRun(Struct, frozen=True, tag="ByHand"):  # stored name
    """One run that a person or a task asks for."""

    run_type: RunType
    run_after: datetime
    logical_date: datetime | None
    interval: Span | None


TimetableQuery = NextRuns | BackfillRuns | ManualRun


class ProcessorRequest(Struct, frozen=True):
    """A request to the processor. With no query, it asks for a new forecast and waits for no answer."""

    dag_id: str
    query: TimetableQuery | None = None
    # A snapshot and a file in it, to load on trial. The answer is then a `Trial`.
    trial: tuple[str, str] | None = None
    # The variables to load it with, encrypted.
    env: str | None = None
    # The team whose Variables and Connections it may read on trial.
    team: str | None = None


class Plan(Struct, frozen=True):
    runs: list[PlannedRun] = []
    error: str | None = None


class Forecast(Struct, frozen=True):
    """The runs that follow `last` in a custom timetable, worked out ahead for the scheduler."""

    last: Span | None
    runs: list[PlannedRun]
    # Whether the timetable said that there are no more.
    is_complete: bool
    made_at: datetime

    def after(self, last: Span | None) -> list[PlannedRun] | None:
        """The runs that follow the given one. None if the forecast does not reach that far."""
        spans = [self.last, *(run.interval for run in self.runs)]
        if last not in spans:
            return None
        remaining = self.runs[spans.index(last) :]
        return remaining if remaining or self.is_complete else None
