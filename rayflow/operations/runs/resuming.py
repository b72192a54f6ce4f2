"""Resuming a run with new code: the new run, and what its task instances find in the earlier ones."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from rayflow.model.access import team_phrase
from rayflow.model.dag_spec import UNMAPPED, DagSpec
from rayflow.model.errors import ConflictError, ForbiddenError, InvalidError
from rayflow.model.protocol.resume import EarlierInstance, EarlierResult, EarlierRun, stored_key
from rayflow.model.protocol.work import RunRequest
from rayflow.model.states import LIVE, TaskState
from rayflow.operations.lookups import missing
from rayflow.operations.secrets import confs, run_environments
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions
from rayflow.store.runs import attempts, dag_runs, resume

# A resumed run may have ended before it came to a task, so the runs that it resumed are searched too.
MOST_SEARCHED = 20


def resumable(spec: DagSpec) -> DagSpec:
    """Have a DAG's attempts record what a resume compares."""
    return replace(spec, header=replace(spec.header, is_resumable=True))


def prepare(
    conn: Connection,
    secrets: SecretsStore,
    spec: DagSpec,
    request: RunRequest,
    run_id: str,
    env: Collection[str],
    *,
    has_conf: bool,
    team: str | None = None,
) -> tuple[RunRequest, list[str]]:
    """Check that a run can be resumed. Return the request with that run's conf, unless it has its own, and warnings."""
    if (earlier := dag_runs.get_run(conn, request.dag_id, run_id)) is None:
        if other := resume.other_dag_with(conn, run_id):
            raise InvalidError(f"The run {run_id!r} is of the DAG {other!r}, so {request.dag_id!r} cannot resume it")
        missing("run", run_id, f"DAG {request.dag_id!r}")
    # This binds an admin too, since the new run's team would get the results and their secrets.
    if earlier.team != team:
        raise ForbiddenError(
            f"The run {run_id!r} belongs to {team_phrase(earlier.team)}, so a run of {team_phrase(team)} cannot "
            "resume it. Submit without resume."
        )
    if earlier.state in LIVE:
        raise ConflictError(
            f"The run {run_id!r} is still {earlier.state}. Wait for it or cancel it, and then resume it."
        )
    earlier_spec, warnings = versions.get_spec(conn, earlier.version_id), []
    if not earlier_spec.header.is_resumable:
        warnings.append(
            f"The run {run_id!r} kept no record of its tasks' code and inputs, so only cached results can be reused. "
            "Runs of submitted and deployed code keep one."
        )
    if lacking := sorted(run_environments.unseal(secrets, earlier.env).keys() - set(env)):
        warnings.append(f"The run {run_id!r} had {', '.join(lacking)} in its env, and this one has not.")
    if not has_conf:
        request = replace(request, conf=_inherited(confs.whole(conn, secrets, earlier.conf), earlier_spec, spec))
    return request, warnings


def _inherited(conf: dict[str, Any], earlier: DagSpec, spec: DagSpec) -> dict[str, Any]:
    """Return a conf without the params to which the new code gives another value."""
    then, now = confs.shown_params(earlier.header.params), confs.shown_params(spec.header.params)
    changed = {name for name in then.keys() & now.keys() if then[name].default != now[name].default}
    return {key: value for key, value in conf.items() if key not in changed}


def earlier_runs(database: Database, attempt_id: int, key: str) -> list[EarlierRun]:
    """Return the runs that an attempt's run resumes, up to the nearest that has a result under the key."""
    found: list[EarlierRun] = []
    has_result = False
    with database.read() as conn:
        if (asker := attempts.unfinished_attempt(conn, attempt_id)) is None:
            return found
        run = resume.run_by_id(conn, asker.run)
        while run and len(found) < MOST_SEARCHED and (run := resume.resumed_by(conn, run)):
            resume_key = stored_key(run.id, asker.task_id, key)
            same = resume.instance_with_record(conn, run.id, asker.task_id, asker.map_index)
            found.append(EarlierRun(run.id, run.run_id, run.run_after, _seen(same, resume_key) if same else None, None))
            has_result = resume.has_result_under(conn, resume_key)
            # Whoever cleared it had no use for what it had taken over.
            if has_result or (same and same.clears):
                break
    if has_result and (lead := _claim_result(database, asker, resume_key, same)):
        found[-1].result = _result_of(database, found[-1].id, asker.task_id, lead)
    return found


def _seen(instance: Record, resume_key: str) -> EarlierInstance:
    was_marked = instance.state is TaskState.SUCCESS and instance.reason is not None
    return EarlierInstance(instance.state, was_marked, instance.resume_key == resume_key, instance.resume_record)


def _claim_result(database: Database, asker: Record, resume_key: str, same: Record | None) -> Record | None:
    """Choose the attempt whose result the asker gets, which is that of the `same` index if it can be.

    Equal items, such as those that each draw a sample, must not all get the same one.
    """
    if same and same.resume_key == resume_key and same.was_computed and _claim(database, asker, str(same.id)):
        return same
    while True:
        with database.read() as conn:
            candidates = resume.results_under(conn, resume_key, asker)
        if not candidates:
            return None
        if lead := next((one for one in candidates if one.holder or _claim(database, asker, str(one.id))), None):
            return lead


def _result_of(database: Database, run_row: int, task_id: str, lead: Record) -> EarlierResult | None:
    with database.read() as conn:
        records = resume.records_of(conn, run_row, task_id, lead)
        values = resume.values_of(conn, run_row, task_id, lead.map_index)
    return (
        EarlierResult(lead.reused or lead.id, list(filter(None, records)), values) if records and all(records) else None
    )


def claim_checkpoint(database: Database, attempt_id: int, saved_by: int) -> bool:
    """Return whether an attempt's task instance may go on from a checkpoint that an earlier run's attempt saved."""
    with database.read() as conn:
        asker, saver = attempts.unfinished_attempt(conn, attempt_id), resume.cut_off_instance(conn, saved_by)
    if asker is None or saver is None:
        return False
    return _claim(database, asker, f"{saver.run} {saver.task_id} {saver.map_index}")


def first_computed(database: Database, attempt_id: int, task_ids: list[str]) -> str | None:
    with database.read() as conn:
        asker = attempts.unfinished_attempt(conn, attempt_id)
        return resume.first_computed(conn, asker.run, task_ids) if asker else None


def _claim(database: Database, asker: Record, subject: str) -> bool:
    if asker.map_index == UNMAPPED:
        return True
    with database.write() as conn:
        return resume.claim(conn, asker, subject)
