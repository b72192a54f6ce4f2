"""Rayflow's own routes for params, artifacts and comparing trials."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from rayflow.model.api.experiments import Comparison, TaskRecords
from rayflow.model.api.spreadsheets import csv_lines
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import InvalidError
from rayflow.model.records import IMAGE_TYPES
from rayflow.operations.experiments import artifacts, records, run_params
from rayflow.operations.experiments.comparing import Scope, Trials
from rayflow.operations.lookups import InstanceName
from rayflow.server.inputs import LONGEST_PATTERN, MapIndex, Number, Text, Words
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import JSON, members, open_object, streamed

router = APIRouter(prefix="/dags/{dag_id}", tags=["Experiments"])

INSTANCE = "/dagRuns/{dag_run_id}/taskInstances/{task_id}"
TRIALS_AT_ONCE = 500
# Whatever a browser makes of a user's file, it gets an origin of its own, no scripts and no requests.
INERT = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
MEDIA_TYPES = {"plotly": JSON, "table": JSON, "markdown": "text/markdown", "html": "text/html"}

Condition = Annotated[Text, Field(max_length=LONGEST_PATTERN)]


class Compared(BaseModel):
    # So that a misspelt filter is refused. Ignoring it would give a wrong list.
    model_config = ConfigDict(extra="forbid")

    run_id: Annotated[Words, Field(description="Any of these runs")] = []
    task_id: Annotated[Words, Field(description="Any of these tasks")] = []
    tag: Annotated[Words, Field(description="Runs that have all these tags")] = []
    user: Text | None = None
    where: Annotated[list[Condition], Field(max_length=20, description="Such as: loss < 0.3 and lr = 0.1")] = []
    order_by: Annotated[list[Condition], Field(max_length=20, description="Such as: -metrics.accuracy")] = []
    limit: Annotated[Number | None, Field(description="Without it, all are sent")] = None
    offset: Number = 0
    format: Literal["json", "csv"] = "json"


@dataclass
class RunParams:
    params: dict[str, Any]


@router.get("/compare", response_model=Comparison)
def compare_trials(services: ServicesDep, http: Request, dag_id: str, query: Annotated[Compared, Query()]) -> Response:
    """The task instances that have metrics, each with its params and the last value of each metric."""
    with services.database.read() as conn:
        trials = Trials(conn, Scope(http.auth.reach, dag_id, query.run_id, query.task_id, query.tag, query.user))
    found = trials.select(query.where, query.order_by)
    found = replace(found, trials=found.trials[query.offset :][: query.limit])
    if query.format == "csv":
        columns = found.columns(details=True)
        lines = csv_lines(columns, (list(map(trial.get, columns)) for trial in found.trials))
        return _as_csv(lines, dag_id)
    head = open_object(
        {"total_entries": found.total_entries, "params": found.params, "metrics": found.metrics}, "trials"
    )
    pages = (found.trials[start : start + TRIALS_AT_ONCE] for start in range(0, len(found.trials), TRIALS_AT_ONCE))
    return streamed(chain([head, b"["], members(pages), [b"]}"]))


@router.get("/dagRuns/{dag_run_id}/params")
def get_run_params(services: ServicesDep, dag_id: str, dag_run_id: str) -> RunParams:
    """The defaults of the DAG's params, with the run's conf over them."""
    with services.database.read() as conn:
        return RunParams(run_params.find(conn, dag_id, dag_run_id))


@router.get(INSTANCE + "/records")
def get_records(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex | None = None,
    try_number: Number | None = None,
) -> TaskRecords:
    """Params, last metrics and the names of artifacts. Without a map index, of all the task's instances."""
    with services.database.read() as conn:
        return records.of_task(conn, dag_id, dag_run_id, task_id, map_index, try_number)


@router.get(INSTANCE + "/artifact", response_class=Response)
def get_artifact(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    name: Text,
    map_index: MapIndex = UNMAPPED,
    try_number: Number | None = None,
    format: Literal["stored", "csv"] = "stored",
) -> Response:
    """An artifact's file. That of a table or a Plotly figure is JSON, and a table can be had as CSV."""
    with services.database.read() as conn:
        found = artifacts.find(conn, InstanceName(dag_id, dag_run_id, task_id, map_index), name, try_number)
    kind, ending = found.stored.kind, found.stored.ending
    if format == "csv":
        if kind != "table":
            raise InvalidError(f"The artifact {name!r} is not a table")
        table = artifacts.table(services.storage, found)
        return _as_csv(csv_lines(table.columns, table.rows), name)
    media_type = IMAGE_TYPES.get(ending) if kind == "image" else MEDIA_TYPES.get(kind)
    headers = _headers(name, ending, "inline" if kind == "image" else "attachment")
    return streamed(artifacts.contents(services.storage, found), media_type or "application/octet-stream", headers)


def _as_csv(lines: Iterator[str], name: str) -> Response:
    return streamed((line.encode(errors="replace") for line in lines), "text/csv", _headers(name, "csv", "attachment"))


def _headers(name: str, ending: str, disposition: str) -> dict[str, str]:
    file = quote(f"{name.removesuffix(f'.{ending}')}.{ending}".replace("/", "_"), safe="")
    return INERT | {"Content-Disposition": f"{disposition}; filename*=UTF-8''{file}"}
