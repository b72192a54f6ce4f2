"""Writing what steps have changed, and finding whose rows the database does not take."""

import logging
from collections.abc import Iterable, Sequence

from rayflow.core.changes import rows_of_all
from rayflow.core.runs.run import Run
from rayflow.model.states import RunState
from rayflow.operations.dags.catalog import set_paused
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.runs.steps import Step
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection, LockedError
from rayflow.store.runs import dag_runs, live

log = logging.getLogger(__name__)

TRIAL_LOCK_SECONDS = 0.005


def seal_triggers(secrets_store: SecretsStore, step: Step) -> None:
    for trigger in step.changes.triggers.values():
        trigger.kwargs = trigger.kwargs and secrets_store.encrypt(trigger.kwargs)


def save(conn: Connection, steps: Sequence[Step]) -> None:
    if steps:
        live.save(conn, rows_of_all([step.changes for step in steps]))
    for step in steps:
        if step.changes.runs:
            _pause_if_failing(conn, step.run)


def find_blocked(conn: Connection, steps: Iterable[Step]) -> list[int]:
    """Try each run's rows alone. Return the runs that meet a lock, and raise for one that meets any other refusal."""
    blocked = []
    for step in steps:
        try:
            with RunErrorBoundary(step.run.row.id), conn.begin() as trial:
                dialects.limit_lock_waits(conn, TRIAL_LOCK_SECONDS, only_this_one=True)
                save(conn, [step])
                trial.rollback()
        except LockedError:
            blocked.append(step.run.row.id)
    return blocked


def _pause_if_failing(conn: Connection, run: Run) -> None:
    dag_id, most = run.row.dag_id, run.graph.header.max_consecutive_failed_dag_runs
    if most and run.row.state is RunState.FAILED and dag_runs.have_all_failed(conn, dag_id, most):
        set_paused(conn, dag_id, True)
        log.warning("Pausing %s, since its last %d runs have failed", dag_id, most)
