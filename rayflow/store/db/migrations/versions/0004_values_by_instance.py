"""Values are ordered by task instance before their key, so that dropping one instance's reads no other's."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    with op.batch_alter_table("xcom") as table:
        table.drop_constraint("xcom_pkey", type_="primary")
        table.create_primary_key("xcom_pkey", ["run", "task_id", "map_index", "key"])
