"""What a parsing child says to the processor. It is JSON, so nothing that DAG code sends is ever unpickled."""

from typing import Literal

from msgspec import Struct

from rayflow.model.dag_spec import DagSpec
from rayflow.model.protocol.planning import Forecast, PlannedRun, ProcessorRequest
from rayflow.model.protocol.work import ConnectionRecord


class Job(Struct):
    root: str
    file: str
    # What to ask one DAG's timetable. Without it, every custom timetable gives a forecast.
    request: ProcessorRequest | None = None
    env: dict[str, str] = {}


class PathRead(Struct, tag=True):
    """A file of the snapshot was opened, or a folder of it listed."""

    path: str
    is_folder: bool


class UsedOutside(Struct, tag=True):
    """The file used something that is not in the snapshot: another file, a socket or a program."""


class RuntimeCall(Struct, tag=True):
    """A call to the runtime. It gets a `RuntimeReply`."""

    method: Literal["get_variable", "set_variable", "delete_variable", "get_connection"]
    key: str
    value: str = ""
    description: str | None = None


class GetLastInterval(Struct, tag=True):
    """A request for the interval of the DAG's last scheduled run."""

    dag_id: str


class MaskSecret(Struct, tag=True):
    secret: str


class Loaded(Struct, tag=True):
    dags: list[DagSpec]
    error: str | None
    forecasts: dict[str, Forecast] = {}
    # The answer to the job's request.
    planned: list[PlannedRun] | None = None
    warnings: list[str] = []
    packages: dict[str, list[str]] = {}
    # The names of the files that its code mentions, whether they exist or not.
    sought: set[str] = set()


Message = PathRead | UsedOutside | RuntimeCall | GetLastInterval | MaskSecret | Loaded


class RuntimeReply(Struct):
    value: str | ConnectionRecord | None = None
    error: str | None = None
