"""A run can resume another, and an attempt keeps what tells whether its result can be taken over."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("dag_run", sa.Column("resumed_from", sa.Text()))
    op.add_column("attempt", sa.Column("resume_key", sa.Text()))
    op.add_column("attempt", sa.Column("resume_record", sa.Text()))
    has_key = sa.text("resume_key IS NOT NULL")
    op.create_index("attempt_resume_idx", "attempt", ["resume_key"], postgresql_where=has_key, sqlite_where=has_key)
