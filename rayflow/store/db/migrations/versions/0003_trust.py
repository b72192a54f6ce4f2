"""Which skips a stop made, the version that each attempt ran, and GPU time that outlasts its run.

Also the keys that seal values, and marks on what came from whoever triggered a run.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
MOMENT = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "data_key",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("data_key_pkey")),
    )
    op.add_column("variable", sa.Column("origin", sa.Text()))
    _mark_values_of_unfinished_runs()
    op.add_column("task_instance", sa.Column("was_stopped", sa.Boolean()))
    op.add_column("attempt", sa.Column("version_id", ID))
    op.create_table(
        "gpu_usage",
        sa.Column("attempt", ID, autoincrement=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("gpus", sa.Double(), nullable=False),
        sa.Column("start_date", MOMENT, nullable=False),
        sa.Column("end_date", MOMENT, nullable=False),
        sa.Column("gpu_utilization", sa.Double()),
        sa.PrimaryKeyConstraint("attempt", name=op.f("gpu_usage_pkey")),
    )
    op.create_index(op.f("gpu_usage_end_date_idx"), "gpu_usage", ["end_date"])
    _find_stops_by_their_reasons()
    _infer_the_versions_that_attempts_ran()


def _find_stops_by_their_reasons() -> None:
    op.execute(
        "UPDATE task_instance SET was_stopped = TRUE WHERE state = 'skipped' AND (reason LIKE '% marked the run %' "
        "OR reason LIKE 'The run exceeded its dagrun_timeout%' OR reason LIKE '% has fail_fast set.')"
    )


def _infer_the_versions_that_attempts_ran() -> None:
    """Where a clear has moved a run on, it is the version made from the attempt's snapshot, or the last before it."""
    earlier = "SELECT max(id) FROM dag_version WHERE dag_id = dag_run.dag_id AND created_at <= attempt.queued_at"
    op.execute(
        f"""
        UPDATE attempt SET version_id = (
            SELECT CASE WHEN dag_run.snapshot_id = attempt.snapshot_id THEN dag_run.version_id ELSE coalesce(
                ({earlier} AND dag_version.snapshot_id = attempt.snapshot_id),
                ({earlier} AND dag_version.id <= dag_run.version_id),
                dag_run.version_id
            ) END FROM dag_run WHERE dag_run.id = attempt.run
        )
        """
    )


def _mark_values_of_unfinished_runs() -> None:
    """Nothing recorded which of their tasks read the conf, so any may have."""
    op.get_bind().execute(
        sa.text(
            "UPDATE xcom SET data = :head || data || '}' WHERE key != :skipped "
            "AND run IN (SELECT id FROM dag_run WHERE end_date IS NULL AND conf != '{}')"
        ),
        {"head": '{"__rayflow__":"envelope","origin":"the conf","value":', "skipped": "skipmixin_key"},
    )
