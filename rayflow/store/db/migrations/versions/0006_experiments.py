"""A run's tags, an attempt's params, artifacts and the attempt that it reused, and a summary of each curve."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    an_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.add_column("dag_run", sa.Column("tags", sa.Text()))
    op.add_column("attempt", sa.Column("records", sa.Text()))
    op.add_column("attempt", sa.Column("reused", an_id))
    has_reused = sa.text("reused IS NOT NULL")
    op.create_index("attempt_reused_idx", "attempt", ["reused"], postgresql_where=has_reused, sqlite_where=has_reused)
    op.create_table(
        "curve",
        sa.Column("attempt", an_id, autoincrement=False),
        sa.Column("name", sa.Text()),
        sa.Column("points", sa.BigInteger(), nullable=False),
        sa.Column("first_step", sa.BigInteger(), nullable=False),
        sa.Column("last_step", sa.BigInteger(), nullable=False),
        sa.Column("last_value", sa.Double()),
        sa.PrimaryKeyConstraint("attempt", "name", name="curve_pkey"),
    )
    op.execute(
        "INSERT INTO curve (attempt, name, points, first_step, last_step, last_value) "
        "SELECT ends.attempt, ends.name, points, first_step, last_step, value FROM ("
        "SELECT attempt, name, count(*) AS points, min(step) AS first_step, max(step) AS last_step "
        "FROM metric GROUP BY attempt, name) AS ends "
        "JOIN metric ON metric.attempt = ends.attempt AND metric.name = ends.name AND metric.step = last_step"
    )
