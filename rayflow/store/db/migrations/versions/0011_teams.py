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
    op.add_column("gpu_usage", sa.Column("user", sa.Text))
    op.add_column("attempt", sa.Column("fills_gap", sa.Boolean))
    op.add_column("account", sa.Column("identity", sa.Text))
    op.create_index("account_identity_idx", "account", ["identity"], unique=True)
    op.create_table(
        "login_code",
        sa.Column("code", sa.Text),
        sa.Column("username", sa.Text, nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("code", name="login_code_pkey"),
        sa.ForeignKeyConstraint(["username"], ["account.username"], "login_code_username_fkey", ondelete="CASCADE"),
    )
