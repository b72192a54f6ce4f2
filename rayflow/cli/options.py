"""Options that several commands share, and reading their values."""

from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Argument, Option

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.client.rest import Client
    from rayflow.model.api.rest import DagRun


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Output = Annotated[Format, Option("--output", "-o", help="A table for people, or JSON for scripts.")]
Url = Annotated[
    str | None,
    Option(
        "--url",
        envvar="RAYFLOW_URL",
        help="An API server, after `rayflow login` or with RAYFLOW_TOKEN. Without it, the database is opened.",
    ),
]
Conf = Annotated[str | None, Option("--conf", "-c", metavar="JSON", help="The run's conf, as a JSON object.")]
LogicalDate = Annotated[
    str | None,
    Option(
        "--logical-date", "--exec-date", "-l", "-e", metavar="DATE", help="Such as 2027-01-31 or 2027-01-31T06:00Z."
    ),
]


DagId = Annotated[str, Argument(metavar="DAG_ID")]
TaskId = Annotated[str, Argument(metavar="TASK_ID")]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's id or its logical date.")]
MapIndex = Annotated[int | None, Option("--map-index", min=-1, help="One instance of a mapped task.")]
Note = Annotated[str | None, Option("--note", help="A note to keep with it.")]
Tags = Annotated[list[str] | None, Option("--tag", metavar="TAG", help="A tag for the run. May be repeated.")]
Priority = Annotated[int, Option("--priority", help="Runs with a higher one go first among their team's.")]
Team = Annotated[str | None, Option("--team", metavar="NAME", help="The team that it belongs to.")]
NoTeam = Annotated[bool, Option("--no-team", help="Take it out of its team.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", "-n", help="Show what would happen, and change nothing.")]
Latest = Annotated[
    bool | None,
    Option(
        "--run-on-latest-version/--no-run-on-latest-version",
        help="Rerun with the latest code, or with each run's own. By default the DAG decides.",
        show_default=False,
    ),
]


def read_conf(text: str | None, option: str = "--conf") -> dict[str, Any]:
    try:
        return msgspec.json.decode("{}" if text is None else text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidError(f"{option} must be a JSON object: {error}") from None


def read_date(text: str | None) -> datetime | None:
    """Parse a date. One with no offset is in the default time zone."""
    from rayflow.timetables import parse_zone

    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidError(f"{text!r} is not a date such as 2027-01-31 or 2027-01-31T06:00:00+01:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=parse_zone(settings().core.default_timezone))


def read_map_index(given: int | None) -> int:
    return UNMAPPED if given is None else given


def read_team(field: str, team: str | None, no_team: bool) -> dict[str, str | None]:
    """Return the part of a request's body that sets a team. With neither option it is empty, and changes nothing."""
    if no_team and team is not None:
        raise InvalidError("Give --team or --no-team, not both")
    return {field: team} if no_team or team is not None else {}


def client(url: str | None) -> "Client":
    from rayflow.cli.api_client import connect  # Slow to import, and help needs none of it.

    return connect(url)


def find_run(api: "Client", dag_id: str, name: str) -> "DagRun":
    try:
        return api.run(dag_id, name)
    except NotFoundError:
        with suppress(InvalidError):
            if (date := read_date(name)) and (run := api.run_at(dag_id, date)):
                return run
        raise
