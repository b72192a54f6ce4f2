"""Which skips a stop made, whom GPU time is charged to, and which attempts continue a curve."""

import json
from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
MOMENT = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("task_instance", sa.Column("was_stopped", sa.Boolean()))
    op.add_column("attempt", sa.Column("owner", sa.Text()))
    op.add_column("attempt", sa.Column("pool", sa.Text()))
    op.create_table(
        "gpu_usage",
        sa.Column("attempt", ID, autoincrement=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text()),
        sa.Column("pool", sa.Text()),
        sa.Column("gpus", sa.Double(), nullable=False),
        sa.Column("start_date", MOMENT, nullable=False),
        sa.Column("end_date", MOMENT, nullable=False),
        sa.Column("gpu_utilization", sa.Double()),
        sa.PrimaryKeyConstraint("attempt", name=op.f("gpu_usage_pkey")),
    )
    op.create_index(op.f("gpu_usage_end_date_idx"), "gpu_usage", ["end_date"])
    _find_stops_by_their_reasons()
    _charge_gpus_by_each_runs_version()
    _join_curves_that_went_on()


def _find_stops_by_their_reasons() -> None:
    op.execute(
        "UPDATE task_instance SET was_stopped = TRUE WHERE state = 'skipped' AND (reason LIKE '% marked the run %' "
        "OR reason LIKE 'The run exceeded its dagrun_timeout%' OR reason LIKE '% has fail_fast set.')"
    )


def _charge_gpus_by_each_runs_version() -> None:
    conn = op.get_bind()
    used = "SELECT DISTINCT version_id, task_id FROM attempt JOIN dag_run ON dag_run.id = run WHERE gpus IS NOT NULL"
    task_ids = defaultdict(list)
    for version_id, task_id in conn.execute(sa.text(used)):
        task_ids[version_id].append(task_id)
    charge = sa.text(
        "UPDATE attempt SET owner = :owner, pool = :pool WHERE gpus IS NOT NULL AND task_id = :task_id "
        "AND run IN (SELECT id FROM dag_run WHERE dag_id = :dag_id AND version_id = :version_id)"
    )
    for version_id, names in task_ids.items():
        version = sa.text("SELECT dag_id, spec FROM dag_version WHERE id = :id")
        dag_id, spec = conn.execute(version, {"id": version_id}).one()
        tasks = {task["task_id"]: task for task in json.loads(spec)["tasks"]}
        for name in names:
            task = tasks.get(name, {})
            payer = {"owner": task.get("owner", "airflow"), "pool": task.get("pool", "default_pool")}
            conn.execute(charge, payer | {"task_id": name, "dag_id": dag_id, "version_id": version_id})


def _join_curves_that_went_on() -> None:
    """Nothing recorded that an attempt had loaded a checkpoint, but one whose steps begin further on has."""
    op.execute(
        """
        INSERT INTO metric (attempt, name, step, at)
        SELECT id, '', earlier, queued_at FROM (
            SELECT id, queued_at, first_step,
                lag(id - coalesce(rank, 0)) OVER same AS earlier, min(first_step) OVER same AS lowest_step
            FROM attempt JOIN (SELECT attempt, max(step) AS first_step FROM (
                SELECT attempt, min(step) AS step FROM metric GROUP BY attempt, name
            ) AS each_name GROUP BY attempt) AS firsts ON firsts.attempt = id
            WINDOW same AS (PARTITION BY run, task_id, map_index, rank ORDER BY id)
        ) AS ordered WHERE first_step > lowest_step
        """
    )
