"""A run can have child tasks besides those of its DAG."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    run_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "child_task",
        sa.Column("run", run_id, autoincrement=False),
        sa.Column("task_id", sa.Text),
        sa.Column("spec", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("run", "task_id", name="child_task_pkey"),
    )
    op.create_table(
        "child_instance",
        sa.Column("run", run_id, autoincrement=False),
        sa.Column("task_id", sa.Text),
        sa.Column("map_index", sa.Integer, autoincrement=False),
        sa.Column("parent_task_id", sa.Text, nullable=False),
        sa.Column("parent_map_index", sa.Integer, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("function", sa.Text, nullable=False),
        sa.Column("arguments", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", name="child_instance_pkey"),
    )
