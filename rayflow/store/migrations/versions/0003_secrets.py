"""The keys that seal values, and marks on what came from whoever triggered a run."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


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


def _mark_values_of_unfinished_runs() -> None:
    """Nothing recorded which of their tasks read the conf, so any may have."""
    op.get_bind().execute(
        sa.text(
            "UPDATE xcom SET data = :head || data || '}' WHERE key != :skipped "
            "AND run IN (SELECT id FROM dag_run WHERE end_date IS NULL AND conf != '{}')"
        ),
        {"head": '{"__rayflow__":"envelope","origin":"the conf","value":', "skipped": "skipmixin_key"},
    )
