"""Runs can be found by their end and their version, and what a deleted run leaves can go a little at a time."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    has_ended = sa.text("end_date IS NOT NULL")
    op.create_index(
        "dag_run_ended_idx", "dag_run", ["end_date", "id"], postgresql_where=has_ended, sqlite_where=has_ended
    )
    op.create_index("dag_run_version_id_idx", "dag_run", ["version_id"])
    op.create_table(
        "deleted_run",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), autoincrement=False),
        sa.PrimaryKeyConstraint("id", name="deleted_run_pkey"),
    )
