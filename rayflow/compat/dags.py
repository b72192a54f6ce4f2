"""`DAG` as each Airflow release spells it. Which one a file imports says which defaults it expects."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from rayflow.sdk import timezone
from rayflow.sdk.definitions.dag import DAG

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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for old, new in RENAMED.items():
            if old in kwargs:
                value = kwargs.pop(old)
                if value is not None and kwargs.get(new) is not None:
                    raise TypeError(f"A DAG takes {new} or {old}, not both")
                if value is not None or old == "schedule_interval":
                    kwargs[new] = kwargs.get(new) if value is None else value
        super().__init__(*args, **{name: value for name, value in kwargs.items() if name not in DROPPED})

    @property
    def schedule_interval(self) -> Any:
        return self.schedule

    @property
    def filepath(self) -> str:
        return self.relative_fileloc

    @property
    def full_filepath(self) -> str:
        return self.fileloc

    def following_schedule(self, dttm: datetime) -> datetime | None:
        return (ticks := self._ticks()) and timezone.convert_to_utc(ticks.after(timezone.convert_to_utc(dttm)))

    def previous_schedule(self, dttm: datetime) -> datetime | None:
        return (ticks := self._ticks()) and timezone.convert_to_utc(ticks.before(timezone.convert_to_utc(dttm)))

    def _ticks(self) -> Any:
        return getattr(self.timetable, "_ticks", None)


class Airflow3DAG(Airflow2DAG):
    imported_as = 3


airflow_2_dag = Airflow2DAG.decorator
airflow_3_dag = Airflow3DAG.decorator
