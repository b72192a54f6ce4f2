"""Who shipped code and from which commit, a run's own variables, and why the cache hit or missed."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("attempt", sa.Column("cache_reason", sa.Text()))
    op.add_column("dag_run", sa.Column("env", sa.Text()))
    op.add_column("dag_version", sa.Column("author", sa.Text()))
    op.add_column("dag_version", sa.Column("is_submission", sa.Boolean()))
    op.add_column("dag_version", sa.Column("git_commit", sa.Text()))
    op.add_column("dag_version", sa.Column("git_dirty", sa.Boolean()))
    op.create_index("dag_version_dag_id_author_number_idx", "dag_version", ["dag_id", "author", "number"])
    op.add_column("upload", sa.Column("owner", sa.Text()))
    _take_authors_from_the_audit_log()


def _take_authors_from_the_audit_log() -> None:
    conn = op.get_bind()
    events = conn.execute(
        sa.text(
            "SELECT event, owner, dag_id, extra FROM event_log "
            "WHERE event IN ('submit_dag', 'deploy_dag', 'put_bundle') ORDER BY id"
        )
    )
    # Each of those requests made one version, so equal code that was sent twice is told apart by its order.
    name_author = sa.text(
        "UPDATE dag_version SET author = :owner, is_submission = :is_submission WHERE id = ("
        "SELECT max(id) FROM dag_version WHERE dag_id = :dag_id AND snapshot_id = :snapshot_id AND author IS NULL)"
    )
    name_owner = sa.text("UPDATE upload SET owner = :owner WHERE name = :name AND owner IS NULL")
    for event, owner, dag_id, extra in reversed(events.all()):
        details = json.loads(extra)
        if event == "put_bundle":
            conn.execute(name_owner, {"owner": owner, "name": details.get("name")})
        else:
            found = {"dag_id": dag_id, "snapshot_id": details.get("snapshot_id")}
            conn.execute(name_author, found | {"owner": owner, "is_submission": event == "submit_dag"})
