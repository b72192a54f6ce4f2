"""`DAG` as each Airflow release spells it. Whichever a file imports, its bundle decides which defaults it gets."""

import inspect
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rayflow.sdk import timezone
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.definitions.dag import DAG, DagDecorator
from rayflow.sdk.definitions.options import older_name_of

if TYPE_CHECKING:
    from rayflow.timetables import DagRunInfo, DataInterval

RENAMED = {
    "schedule_interval": "schedule",
    "timetable": "schedule",
    "concurrency": "max_active_tasks",
    "fail_stop": "fail_fast",
}
# They chose how Airflow 2's own web pages looked, or are worked out by Rayflow itself.
DROPPED = ("default_view", "orientation", "full_filepath")


class Airflow2DAG(DAG):
    imported_as: ClassVar[Literal[2, 3]] = 2
    # There are no SubDAGs.
    is_subdag, parent_dag, subdags = False, None, ()
    default_view, orientation = "grid", "LR"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for old, new in RENAMED.items():
            if old in kwargs:
                value = kwargs.pop(old)
                if value is not None and kwargs.get(new) is not None:
                    raise TypeError(f"A DAG takes {new} or {old}, not both")
                if value is not None or old == "schedule_interval":
                    kwargs[new] = kwargs.get(new) if value is None else value
        super().__init__(*args, **{name: value for name, value in kwargs.items() if name not in DROPPED})

    schedule_interval = normalized_schedule_interval = property(lambda self: self.schedule)
    filepath = property(lambda self: self.relative_fileloc)
    full_filepath = property(lambda self: self.fileloc)
    concurrency = older_name_of("max_active_tasks")
    fail_stop = property(lambda self: self.fail_fast)
    task_count = property(lambda self: len(self.task_dict))
    has_on_success_callback = property(lambda self: bool(self.on_success_callback))
    has_on_failure_callback = property(lambda self: bool(self.on_failure_callback))

    def validate(self) -> None:
        from rayflow.sdk.serialization import serialize_dag

        serialize_dag(self, self.relative_fileloc)

    def resolve_template_files(self) -> None:
        for task in self.tasks:
            if isinstance(task, BaseOperator):
                task.resolve_template_files()

    def following_schedule(self, dttm: datetime) -> datetime | None:
        return (ticks := self._ticks()) and timezone.convert_to_utc(ticks.after(timezone.convert_to_utc(dttm)))

    def previous_schedule(self, dttm: datetime) -> datetime | None:
        return (ticks := self._ticks()) and timezone.convert_to_utc(ticks.before(timezone.convert_to_utc(dttm)))

    def _ticks(self) -> Any:
        return getattr(self.timetable, "_ticks", None)

    def next_dagrun_info(
        self, last_automated_dagrun: "DataInterval | None", *, restricted: bool = True
    ) -> "DagRunInfo | None":
        if not restricted:
            return self._run_after(last_automated_dagrun, None, None, catchup=True)
        return self._run_after(last_automated_dagrun, self._first_date(), self.end_date, catchup=self.catchup)

    def iter_dagrun_infos_between(self, earliest: datetime | None, latest: datetime) -> Iterator["DagRunInfo"]:
        """Yield the runs of its timetable whose logical dates lie in a span."""
        last, earliest = None, earliest or self._first_date()
        while info := self._run_after(last, earliest, latest, catchup=True):
            yield info
            last = info.data_interval

    def get_run_dates(self, start_date: datetime, end_date: datetime | None = None) -> list[datetime]:
        return [one.logical_date for one in self.iter_dagrun_infos_between(start_date, end_date or datetime.now(UTC))]

    def get_run_data_interval(self, run: Any) -> "DataInterval":
        from rayflow.timetables import DataInterval

        return DataInterval(run.data_interval_start, run.data_interval_end)

    def _first_date(self) -> datetime | None:
        return self.start_date or min(filter(None, (task.start_date for task in self.tasks)), default=None)

    def _run_after(
        self, last: "DataInterval | None", earliest: datetime | None, latest: datetime | None, *, catchup: bool
    ) -> "DagRunInfo | None":
        from rayflow.timetables import TimeRestriction

        first, final = (date and timezone.convert_to_utc(date) for date in (earliest, latest))
        restriction = TimeRestriction(first, final, catchup)
        return self.timetable.next_dagrun_info(last_automated_data_interval=last, restriction=restriction)


class Airflow3DAG(Airflow2DAG):
    imported_as = 3

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Factories pass None, which there keeps the date of default_args from being the DAG's too.
        if "start_date" in kwargs and kwargs["start_date"] is None:
            self.start_date = None


def _show_parameters(cls: type[DAG], *older: str) -> None:
    """Factories pass a DAG only the arguments that they find in its signature."""
    *named, _ = inspect.signature(DAG.__init__).parameters.values()
    further = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in older)
    vars(cls.__init__)["__signature__"] = inspect.Signature([*named, *further])


_show_parameters(Airflow2DAG, *RENAMED, *DROPPED)
_show_parameters(Airflow3DAG)
airflow_2_dag = DagDecorator(Airflow2DAG)
airflow_3_dag = DagDecorator(Airflow3DAG)
