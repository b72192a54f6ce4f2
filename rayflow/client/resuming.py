"""Choosing a run to resume or to read, and saying what a resume took over."""

from collections.abc import Iterable

from msgspec import Struct

from rayflow.client.rest import Client, path_of
from rayflow.model.access import User, team_phrase
from rayflow.model.api import rest
from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.protocol.resume import ResumeReport
from rayflow.model.states import RunState


class _Runs(Struct):
    dag_runs: list[rest.DagRun]


def id_to_resume(run: object, dag_id: str) -> str:
    """Return the id of the run that `resume=` names."""
    if isinstance(run, str) and run:
        return run
    run_id = getattr(run, "run_id", None) or getattr(run, "dag_run_id", None)
    if not (isinstance(run_id, str) and hasattr(run, "dag_id")):
        raise InvalidError(f"resume takes a run or a run's id, not {run!r:.80}")
    if run.dag_id != dag_id:
        raise InvalidError(f"The run {run_id!r} is of the DAG {run.dag_id!r}, so {dag_id!r} cannot resume it")
    return run_id


def newest_success(client: Client, dag_id: str) -> rest.DagRun:
    """Find a DAG's newest successful run whose results the user may read."""
    query = {"state": "success", "order_by": "-run_after", "limit": 1}
    page = client.request(_Runs, "GET", path_of("dags", dag_id, "dagRuns"), query=query)
    if not page.dag_runs:
        raise NotFoundError(f"The DAG {dag_id!r} has no successful run")
    newest = page.dag_runs[0]
    if newest.team is None or (reach := client.request(User, "GET", path_of("auth", "me")).reach).sees(newest.team):
        return newest
    # Another team has submitted under the same id.
    if readable := next((run for run in client.runs(dag_id, [RunState.SUCCESS]) if reach.sees(run.team)), None):
        return readable
    raise NotFoundError(f"The DAG {dag_id!r} has no successful run of {team_phrase(reach.team)}")


def report(run_id: str, resumed_from: str | None, instances: Iterable[rest.TaskInstance]) -> ResumeReport:
    if resumed_from is None:
        raise InvalidError(f"The run {run_id!r} resumes no other run")
    in_order = sorted(instances, key=lambda one: (one.task_id, one.map_index))
    return ResumeReport.of(resumed_from, ((instance_name(i.task_id, i.map_index), i.cache_reason) for i in in_order))
