"""What has been imported from an Airflow, so that an import can be repeated."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _of_dag(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=f"{table}_dag_id_fkey", ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "imported_dag",
        sa.Column("dag_id", sa.Text),
        sa.Column("has_moved", sa.Boolean, nullable=False),
        sa.Column("warning", sa.Text),
        sa.PrimaryKeyConstraint("dag_id", name="imported_dag_pkey"),
        _of_dag("imported_dag"),
    )
    op.create_table(
        "imported_run",
        sa.Column("dag_id", sa.Text),
        sa.Column("run_id", sa.Text),
        sa.Column("run_row", ID, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("dag_id", "run_id", name="imported_run_pkey"),
        _of_dag("imported_run"),
    )
    op.create_table(
        "imported_event",
        sa.Column("airflow_id", ID, autoincrement=False),
        sa.Column("at", sa.DateTime(timezone=True)),
        sa.Column("event_row", ID, nullable=False),
        sa.PrimaryKeyConstraint("airflow_id", "at", name="imported_event_pkey"),
    )
    op.create_table(
        "imported_entry",
        sa.Column("name", sa.Text),
        sa.Column("digest", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="imported_entry_pkey"),
    )
