"""Keeping each user to their own team's DAGs and runs, whichever route they call.

What a route is about is read from its path. One that changes something, names nothing there and has no mark from this
module is for admins alone, so a new route cannot forget teams.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from rayflow.model.access import Reach
from rayflow.model.errors import ForbiddenError
from rayflow.operations.auth import ownership
from rayflow.operations.lookups import missing
from rayflow.operations.transactions import Database

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

# The REST API and the pages name it differently.
RUN_PARAMETERS = ("dag_run_id", "run_id")
LONGEST_ID = 18


class Subject(Enum):
    """What must be the caller's team's."""

    NOTHING = auto()
    RUN = auto()
    CONTENTS_OF_RUN = auto()
    DAG = auto()
    BACKFILL = auto()
    COMMON_PROPERTY = auto()
    UNKNOWN = auto()


_declared: dict[object, Subject] = {}


def checks_team(endpoint: Endpoint) -> Endpoint:
    """Declare that a route itself keeps to the caller's team, in what it changes and in what it shows."""
    _declared[endpoint] = Subject.NOTHING
    return endpoint


def has_no_team(endpoint: Endpoint) -> Endpoint:
    """Declare that a route changes what all teams depend on, which is for admins and users with no team."""
    _declared[endpoint] = Subject.COMMON_PROPERTY
    return endpoint


def subject_of(endpoint: object, path: Mapping[str, str], *, reads: bool) -> Subject:
    if endpoint in _declared:
        return _declared[endpoint]
    if not path.keys().isdisjoint(RUN_PARAMETERS):
        return Subject.CONTENTS_OF_RUN if reads else Subject.RUN
    if reads:
        return Subject.NOTHING
    if "dag_id" in path:
        return Subject.DAG
    return Subject.BACKFILL if "backfill_id" in path else Subject.UNKNOWN


async def guard(http: Request, *, reads: bool) -> None:
    reach: Reach = http.auth.reach
    subject = subject_of(http.scope["route"].endpoint, http.path_params, reads=reads)
    if reach.is_unlimited or subject is Subject.NOTHING:
        return
    if subject is Subject.UNKNOWN:
        raise ForbiddenError("This route does not say which team it is for, so only an admin may use it")
    if subject is Subject.COMMON_PROPERTY:
        reach.require(None, "This is shared by all teams. It")
    else:
        await run_in_threadpool(_check, http.app.state.services.database, reach, subject, http.path_params)


def _check(database: Database, reach: Reach, subject: Subject, path: Mapping[str, str]) -> None:
    """Look the subject up. A wildcard names nothing, so it gets through only to routes that check for themselves."""
    with database.read() as conn:
        if subject is Subject.BACKFILL:
            number = path["backfill_id"]
            is_id = number.isascii() and number.isdecimal() and len(number) <= LONGEST_ID
            ownership.require_backfill(conn, reach, int(number) if is_id else missing("backfill", number))
        elif subject is Subject.DAG:
            ownership.require_dag(conn, reach, path["dag_id"])
        else:
            find = ownership.own_run if subject is Subject.RUN else ownership.readable_run
            find(conn, reach, path["dag_id"], next(path[name] for name in RUN_PARAMETERS if name in path))
