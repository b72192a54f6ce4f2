"""Teams own GPUs, users, DAGs, runs and secrets. A run has a priority, and an attempt can fill a gap."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "team",
        sa.Column("name", sa.Text),
        sa.Column("gpus", sa.Double, nullable=False),
        sa.Column("max_gpus", sa.Double),
        sa.Column("weight", sa.Double),
        sa.Column("by_type", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="team_pkey"),
    )
    for table in (
        "account",
        "upload",
        "dag",
        "dag_version",
        "dag_run",
        "variable",
        "connection",
        "gpu_usage",
        "asset_event",
        "data_key",
    ):
        op.add_column(table, sa.Column("team", sa.Text))
    op.add_column("dag_run", sa.Column("priority", sa.Integer, nullable=False, server_default="0"))
    op.add_column("attempt", sa.Column("fills_gap", sa.Boolean))
