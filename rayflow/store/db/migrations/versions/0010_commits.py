"""A snapshot of a git bundle keeps the commit that it was taken of."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "snapshot_commit",
        sa.Column("snapshot_id", sa.Text),
        sa.Column("git_commit", sa.Text, nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("snapshot_id", name="snapshot_commit_pkey"),
    )
