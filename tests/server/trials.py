"""Sweeps as the scheduler would write them."""

import itertools
from datetime import UTC, datetime

import msgspec

from rayflow.model.records import Records
from rayflow.model.rows import AttemptRow, InstanceRow, MetricRow
from rayflow.model.states import TaskState
from rayflow.store.db import dialects, schema
from rayflow.store.runs import dag_runs, metrics

# Apart from those of `history`, and below a real scheduler's.
_attempt_ids = itertools.count(10**9)


def add_trials(database, run, task_id, trials, **columns):
    """Add a succeeded index for each pair of params and curves, and return the ids of their attempts."""
    now, attempts, instances, points = datetime.now(UTC), [], [], []
    dates = {"start_date": now, "end_date": now}
    with database.write() as conn:
        row = dag_runs.get_run(conn, run.dag_id, run.run_id)
        for index, (params, curves) in enumerate(trials):
            own = {"records": msgspec.json.encode(Records(params)).decode(), "version_id": row.version_id} | columns
            key, id = (row.id, task_id, index), next(_attempt_ids)
            attempts.append(AttemptRow(id, *key, 1, TaskState.SUCCESS, row.snapshot_id, now, **dates, **own))
            instances.append(InstanceRow(*key, TaskState.SUCCESS, 1, 0, id, **dates))
            for name, values in curves.items():
                points += (MetricRow(id, name, step, value, now) for step, value in enumerate(values))
        dialects.upsert(conn, (schema.attempt, attempts), (schema.task_instance, instances))
        metrics.save_rows(conn, points)
    return [attempt.id for attempt in attempts]
