"""Rows as the scheduler would write them."""

import itertools
import json
from datetime import UTC, datetime

from sqlalchemy import update

from rayflow.model.rows import AttemptRow, InstanceRow, QuestionRow, TriggerRow, XComRow
from rayflow.model.states import RunState, TaskState
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects, schema
from rayflow.store.runs import dag_runs

_attempt_ids = itertools.count(1)


def _row_id(conn, run):
    return dag_runs.get_run(conn, run.dag_id, run.run_id).id


def add_try(site, run, task_id, state, *, number=1, map_index=-1, log=None, values=(), **columns):
    """Return the attempt's id."""
    state, now = TaskState(state), datetime.now(UTC)
    dates = {"start_date": now, "end_date": None if state is TaskState.RUNNING else now}
    with site.database.write() as conn:
        row = _row_id(conn, run)
        version_id = dag_runs.get_run(conn, run.dag_id, run.run_id).version_id
        columns = {"snapshot_id": "code", "version_id": version_id, "queued_at": now, "log": log} | dates | columns
        attempt = AttemptRow(next(_attempt_ids), row, task_id, map_index, number, state, **columns)
        dialects.upsert(
            conn,
            (schema.attempt, [attempt]),
            (schema.task_instance, [InstanceRow(row, task_id, map_index, state, number, 0, attempt.id, **dates)]),
            (
                schema.xcom,
                [XComRow(row, task_id, key, map_index, data, None, now) for key, data in dict(values).items()],
            ),
        )
    return attempt.id


def end_attempt(site, attempt_id):
    with site.database.write() as conn:
        conn.execute(update(schema.attempt).where(schema.attempt.c.id == attempt_id).values(end_date=datetime.now(UTC)))


def end_run(site, run):
    with site.database.write() as conn:
        this_run = update(schema.dag_run).where(schema.dag_run.c.id == _row_id(conn, run))
        conn.execute(this_run.values(state=RunState.SUCCESS, end_date=datetime.now(UTC)))
        dialects.notify(conn, outbox.RUNS_CHANNEL)


def add_wait(site, run, task_id, *, question=None, classpath=None, number=1):
    """Suspend a task, and return the id of its wait."""
    wait, now = (
        add_try(site, run, task_id, "awaiting_input" if question else "deferred", number=number),
        datetime.now(UTC),
    )
    with site.database.write() as conn:
        key = (wait, _row_id(conn, run), task_id, -1)
        questions = [QuestionRow(*key, json.dumps(question), now)] if question else []
        waits = [TriggerRow(*key, "code", classpath, "secret", now)]
        dialects.upsert(conn, (schema.trigger, waits), (schema.question, questions))
    return wait
