"""The first tables."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
MOMENT = sa.DateTime(timezone=True)
WORD = sa.String(32)


def upgrade() -> None:
    op.create_table(
        "account",
        sa.Column("username", sa.Text(), autoincrement=False),
        sa.Column("password_hash", sa.Text(), nullable=False),
        sa.Column("role", WORD, nullable=False),
        sa.Column("may_submit", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("username", name=op.f("account_pkey")),
    )
    op.create_table(
        "asset",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("uri", sa.Text(), nullable=False),
        sa.Column("group", sa.Text(), nullable=False),
        sa.Column("extra", sa.Text(), nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("asset_pkey")),
        sa.UniqueConstraint("name", name=op.f("asset_name_key")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("asset_uri_idx"), "asset", ["uri"])
    op.create_table(
        "attempt",
        sa.Column("id", ID, autoincrement=False),
        sa.Column("run", ID, nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.Column("map_index", sa.Integer(), nullable=False),
        sa.Column("try_number", sa.Integer(), nullable=False),
        sa.Column("state", WORD, nullable=False),
        sa.Column("snapshot_id", sa.Text(), nullable=False),
        sa.Column("queued_at", MOMENT, nullable=False),
        sa.Column("callback", WORD),
        sa.Column("executor", sa.Text()),
        sa.Column("node", sa.Text()),
        sa.Column("host", sa.Text()),
        sa.Column("start_date", MOMENT),
        sa.Column("end_date", MOMENT),
        sa.Column("cause", WORD),
        sa.Column("error", sa.Text()),
        sa.Column("rendered", sa.Text()),
        sa.Column("log", sa.Text()),
        sa.Column("rank", sa.Integer()),
        sa.Column("cpus", sa.Double()),
        sa.Column("gpus", sa.Double()),
        sa.Column("memory", sa.BigInteger()),
        sa.Column("devices", sa.Text()),
        sa.Column("ray_actor_id", sa.Text()),
        sa.Column("peak_memory", sa.BigInteger()),
        sa.Column("cpu_seconds", sa.Double()),
        sa.Column("gpu_utilization", sa.Double()),
        sa.Column("peak_gpu_memory", sa.BigInteger()),
        sa.Column("was_cached", sa.Boolean()),
        sa.PrimaryKeyConstraint("id", name=op.f("attempt_pkey")),
    )
    op.create_index(
        "attempt_gpu_idx",
        "attempt",
        ["end_date"],
        postgresql_where=sa.text("gpus IS NOT NULL"),
        sqlite_where=sa.text("gpus IS NOT NULL"),
    )
    op.create_index(op.f("attempt_run_task_id_map_index_idx"), "attempt", ["run", "task_id", "map_index"])
    op.create_index(
        "attempt_unfinished_idx",
        "attempt",
        ["run"],
        postgresql_where=sa.text("end_date IS NULL"),
        sqlite_where=sa.text("end_date IS NULL"),
    )
    op.create_table(
        "connection",
        sa.Column("conn_id", sa.Text(), autoincrement=False),
        sa.Column("conn_type", sa.Text()),
        sa.Column("description", sa.Text()),
        sa.Column("host", sa.Text()),
        sa.Column("schema", sa.Text()),
        sa.Column("login", sa.Text()),
        sa.Column("password", sa.Text()),
        sa.Column("port", sa.Integer()),
        sa.Column("extra", sa.Text()),
        sa.PrimaryKeyConstraint("conn_id", name=op.f("connection_pkey")),
    )
    op.create_table(
        "dag",
        sa.Column("dag_id", sa.Text(), autoincrement=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("version_id", ID, nullable=False),
        sa.Column("is_paused", sa.Boolean(), nullable=False),
        sa.Column("is_stale", sa.Boolean(), nullable=False),
        sa.Column("forecast", sa.Text()),
        sa.Column("last_interval_start", MOMENT),
        sa.Column("last_interval_end", MOMENT),
        sa.Column("next_interval_start", MOMENT),
        sa.Column("next_interval_end", MOMENT),
        sa.Column("next_run_after", MOMENT),
        sa.PrimaryKeyConstraint("dag_id", name=op.f("dag_pkey")),
    )
    op.create_index(op.f("dag_file_idx"), "dag", ["file"])
    op.create_table(
        "dag_file",
        sa.Column("file", sa.Text(), autoincrement=False),
        sa.Column("snapshot_id", sa.Text(), nullable=False),
        sa.Column("parsed_at", MOMENT, nullable=False),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("file", name=op.f("dag_file_pkey")),
    )
    op.create_table(
        "event_log",
        sa.Column("id", ID, nullable=False),
        sa.Column("at", MOMENT, nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("address", sa.Text()),
        sa.Column("dag_id", sa.Text()),
        sa.Column("run_id", sa.Text()),
        sa.Column("task_id", sa.Text()),
        sa.Column("map_index", sa.Integer()),
        sa.Column("extra", sa.Text()),
        sa.PrimaryKeyConstraint("id", name=op.f("event_log_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("event_log_dag_id_idx"), "event_log", ["dag_id"])
    op.create_index(op.f("event_log_event_at_idx"), "event_log", ["event", "at"])
    op.create_table(
        "heartbeat",
        sa.Column("component", sa.Text(), autoincrement=False),
        sa.Column("at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("component", name=op.f("heartbeat_pkey")),
    )
    op.create_table(
        "inquiry",
        sa.Column("id", ID, nullable=False),
        sa.Column("component", sa.Text(), nullable=False),
        sa.Column("question", sa.Text(), nullable=False),
        sa.Column("answer", sa.Text()),
        sa.Column("asked_at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("inquiry_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "installation",
        sa.Column("name", sa.Text(), autoincrement=False),
        sa.Column("signing_key", sa.Text(), nullable=False),
        sa.Column("generation", ID, nullable=False),
        sa.Column("leader", sa.Text()),
        sa.Column("beat", ID, nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("installation_pkey")),
    )
    op.create_table(
        "metric",
        sa.Column("attempt", ID, autoincrement=False),
        sa.Column("name", sa.Text(), autoincrement=False),
        sa.Column("step", sa.BigInteger(), autoincrement=False),
        sa.Column("value", sa.Double()),
        sa.Column("at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("attempt", "name", "step", name=op.f("metric_pkey")),
    )
    op.create_table(
        "pool",
        sa.Column("name", sa.Text(), autoincrement=False),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("description", sa.Text()),
        sa.Column("counts_gpus", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("include_deferred", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pool_pkey")),
    )
    op.create_table(
        "question",
        sa.Column("id", ID, autoincrement=False),
        sa.Column("run", ID, nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.Column("map_index", sa.Integer(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
        sa.Column("asked_at", MOMENT, nullable=False),
        sa.Column("answer", sa.Text()),
        sa.Column("answered_by", sa.Text()),
        sa.Column("answered_at", MOMENT),
        sa.PrimaryKeyConstraint("id", name=op.f("question_pkey")),
    )
    op.create_index(op.f("question_run_idx"), "question", ["run"])
    op.create_table(
        "signal",
        sa.Column("id", ID, nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("signal_pkey")),
    )
    op.create_table(
        "task_instance",
        sa.Column("run", ID, autoincrement=False),
        sa.Column("task_id", sa.Text(), autoincrement=False),
        sa.Column("map_index", sa.Integer(), autoincrement=False),
        sa.Column("state", WORD),
        sa.Column("try_number", sa.Integer(), nullable=False),
        sa.Column("max_tries", sa.Integer(), nullable=False),
        sa.Column("attempt_id", ID),
        sa.Column("start_date", MOMENT),
        sa.Column("end_date", MOMENT),
        sa.Column("due_at", MOMENT),
        sa.Column("map_label", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("first_start", MOMENT),
        sa.Column("resumption", sa.Text()),
        sa.Column("clears", sa.Integer(), nullable=False),
        sa.Column("reruns", sa.Integer(), nullable=False),
        sa.Column("memory", sa.BigInteger()),
        sa.Column("checkpoints_after", ID),
        sa.Column("verdict", sa.Text()),
        sa.Column("note", sa.Text()),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", name=op.f("task_instance_pkey")),
    )
    op.create_table(
        "task_trigger",
        sa.Column("id", ID, autoincrement=False),
        sa.Column("run", ID, nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.Column("map_index", sa.Integer(), nullable=False),
        sa.Column("snapshot_id", sa.Text(), nullable=False),
        sa.Column("classpath", sa.Text()),
        sa.Column("kwargs", sa.Text()),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("owner", sa.Text()),
        sa.Column("fired", sa.Text()),
        sa.PrimaryKeyConstraint("id", name=op.f("task_trigger_pkey")),
    )
    op.create_index(op.f("task_trigger_owner_idx"), "task_trigger", ["owner"])
    op.create_index(op.f("task_trigger_run_idx"), "task_trigger", ["run"])
    op.create_table(
        "triggerer",
        sa.Column("id", ID, nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("beat", ID, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("triggerer_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "upload",
        sa.Column("name", sa.Text(), autoincrement=False),
        sa.Column("snapshot_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("upload_pkey")),
    )
    op.create_table(
        "variable",
        sa.Column("key", sa.Text(), autoincrement=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("description", sa.Text()),
        sa.PrimaryKeyConstraint("key", name=op.f("variable_pkey")),
    )
    op.create_table(
        "xcom",
        sa.Column("run", ID, autoincrement=False),
        sa.Column("task_id", sa.Text(), autoincrement=False),
        sa.Column("key", sa.Text(), autoincrement=False),
        sa.Column("map_index", sa.Integer(), autoincrement=False),
        sa.Column("data", sa.Text(), nullable=False),
        sa.Column("length", sa.Integer()),
        sa.Column("pushed_at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("run", "task_id", "key", "map_index", name=op.f("xcom_pkey")),
    )
    op.create_table(
        "api_token",
        sa.Column("id", ID, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("username", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("expires_at", MOMENT, nullable=False),
        sa.ForeignKeyConstraint(
            ["username"], ["account.username"], name=op.f("api_token_username_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("api_token_pkey")),
        sa.UniqueConstraint("digest", name=op.f("api_token_digest_key")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("api_token_expires_at_idx"), "api_token", ["expires_at"])
    op.create_index(op.f("api_token_username_idx"), "api_token", ["username"])
    op.create_table(
        "asset_event",
        sa.Column("id", ID, nullable=False),
        sa.Column("asset_id", ID, nullable=False),
        sa.Column("extra", sa.Text(), nullable=False),
        sa.Column("source_dag_id", sa.Text()),
        sa.Column("source_run_id", sa.Text()),
        sa.Column("source_task_id", sa.Text()),
        sa.Column("source_map_index", sa.Integer(), nullable=False),
        sa.Column("at", MOMENT, nullable=False),
        sa.ForeignKeyConstraint(["asset_id"], ["asset.id"], name=op.f("asset_event_asset_id_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("asset_event_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("asset_event_asset_id_idx"), "asset_event", ["asset_id"])
    op.create_table(
        "asset_link",
        sa.Column("dag_id", sa.Text(), autoincrement=False),
        sa.Column("role", sa.Text(), autoincrement=False),
        sa.Column("task_id", sa.Text(), autoincrement=False),
        sa.Column("key", sa.Text(), autoincrement=False),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=op.f("asset_link_dag_id_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("dag_id", "role", "task_id", "key", name=op.f("asset_link_pkey")),
    )
    op.create_index(op.f("asset_link_key_idx"), "asset_link", ["key"])
    op.create_table(
        "backfill",
        sa.Column("id", ID, nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("from_date", MOMENT, nullable=False),
        sa.Column("to_date", MOMENT, nullable=False),
        sa.Column("conf", sa.Text(), nullable=False),
        sa.Column("reprocess_behavior", sa.Text(), nullable=False),
        sa.Column("max_active_runs", sa.Integer(), nullable=False),
        sa.Column("run_backwards", sa.Boolean(), nullable=False),
        sa.Column("is_paused", sa.Boolean(), nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("cancelled_at", MOMENT),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=op.f("backfill_dag_id_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("backfill_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "dag_label",
        sa.Column("dag_id", sa.Text(), autoincrement=False),
        sa.Column("kind", sa.Text(), autoincrement=False),
        sa.Column("name", sa.Text(), autoincrement=False),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=op.f("dag_label_dag_id_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("dag_id", "kind", "name", name=op.f("dag_label_pkey")),
    )
    op.create_table(
        "dag_version",
        sa.Column("id", ID, nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.Column("header", sa.Text(), nullable=False),
        sa.Column("snapshot_id", sa.Text(), nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=op.f("dag_version_dag_id_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("dag_version_pkey")),
        sa.UniqueConstraint("dag_id", "number", name=op.f("dag_version_dag_id_number_key")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "asset_event_alias",
        sa.Column("alias", sa.Text(), autoincrement=False),
        sa.Column("event_id", ID, autoincrement=False),
        sa.ForeignKeyConstraint(
            ["event_id"], ["asset_event.id"], name=op.f("asset_event_alias_event_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("alias", "event_id", name=op.f("asset_event_alias_pkey")),
    )
    op.create_index(op.f("asset_event_alias_event_id_idx"), "asset_event_alias", ["event_id"])
    op.create_table(
        "asset_queue",
        sa.Column("dag_id", sa.Text(), autoincrement=False),
        sa.Column("key", sa.Text(), autoincrement=False),
        sa.Column("event_id", ID, autoincrement=False),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=op.f("asset_queue_dag_id_fkey"), ondelete="CASCADE"),
        sa.ForeignKeyConstraint(
            ["event_id"], ["asset_event.id"], name=op.f("asset_queue_event_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("dag_id", "key", "event_id", name=op.f("asset_queue_pkey")),
    )
    op.create_table(
        "backfill_run",
        sa.Column("backfill_id", ID, autoincrement=False),
        sa.Column("logical_date", MOMENT, autoincrement=False),
        sa.Column("run", ID),
        sa.Column("left_because", sa.Text()),
        sa.Column("ended_as", WORD),
        sa.Column("ended_at", MOMENT),
        sa.ForeignKeyConstraint(
            ["backfill_id"], ["backfill.id"], name=op.f("backfill_run_backfill_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("backfill_id", "logical_date", name=op.f("backfill_run_pkey")),
    )
    op.create_index(op.f("backfill_run_run_idx"), "backfill_run", ["run"])
    op.create_table(
        "dag_run",
        sa.Column("id", ID, nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("run_type", WORD, nullable=False),
        sa.Column("state", WORD, nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("version_id", ID, nullable=False),
        sa.Column("snapshot_id", sa.Text(), nullable=False),
        sa.Column("conf", sa.Text(), nullable=False),
        sa.Column("logical_date", MOMENT),
        sa.Column("data_interval_start", MOMENT),
        sa.Column("data_interval_end", MOMENT),
        sa.Column("run_after", MOMENT, nullable=False),
        sa.Column("queued_at", MOMENT, nullable=False),
        sa.Column("start_date", MOMENT),
        sa.Column("end_date", MOMENT),
        sa.Column("clear_number", sa.Integer(), nullable=False),
        sa.Column("triggered_by", sa.Text()),
        sa.Column("note", sa.Text()),
        sa.Column("verdict", WORD),
        sa.Column("backfill_id", ID),
        sa.Column("deadlines", sa.Text()),
        sa.Column("deadline_at", MOMENT),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name=op.f("dag_run_dag_id_fkey"), ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["version_id"], ["dag_version.id"], name=op.f("dag_run_version_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("dag_run_pkey")),
        sa.UniqueConstraint("dag_id", "logical_date", name=op.f("dag_run_dag_id_logical_date_key")),
        sa.UniqueConstraint("dag_id", "run_id", name=op.f("dag_run_dag_id_run_id_key")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("dag_run_dag_id_run_after_idx"), "dag_run", ["dag_id", "run_after"])
    op.create_index(
        "dag_run_deadline_idx",
        "dag_run",
        ["deadline_at"],
        postgresql_where=sa.text("deadline_at IS NOT NULL"),
        sqlite_where=sa.text("deadline_at IS NOT NULL"),
    )
    op.create_index(
        "dag_run_live_idx",
        "dag_run",
        ["dag_id", "state"],
        postgresql_where=sa.text("end_date IS NULL"),
        sqlite_where=sa.text("end_date IS NULL"),
    )
    op.create_table(
        "kept_state",
        sa.Column("owner", sa.Text(), autoincrement=False),
        sa.Column("key", sa.Text(), autoincrement=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("expires_at", MOMENT),
        sa.Column("run", ID),
        sa.ForeignKeyConstraint(["run"], ["dag_run.id"], name=op.f("kept_state_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("owner", "key", name=op.f("kept_state_pkey")),
    )
    op.create_index(op.f("kept_state_run_idx"), "kept_state", ["run"])
    op.create_table(
        "run_event",
        sa.Column("run", ID, autoincrement=False),
        sa.Column("event_id", ID, autoincrement=False),
        sa.ForeignKeyConstraint(
            ["event_id"], ["asset_event.id"], name=op.f("run_event_event_id_fkey"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["run"], ["dag_run.id"], name=op.f("run_event_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run", "event_id", name=op.f("run_event_pkey")),
    )
    op.create_index(op.f("run_event_event_id_idx"), "run_event", ["event_id"])
    op.create_table(
        "wait_log",
        sa.Column("id", ID, nullable=False),
        sa.Column("wait", ID, nullable=False),
        sa.Column("run", ID, nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["run"], ["dag_run.id"], name=op.f("wait_log_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("wait_log_pkey")),
    )
    op.create_index(op.f("wait_log_run_idx"), "wait_log", ["run"])
    op.create_index(op.f("wait_log_wait_idx"), "wait_log", ["wait"])
    op.execute(
        sa.text("INSERT INTO installation (name, signing_key, generation, beat) VALUES (:name, :key, 0, 0)").bindparams(
            name=secrets.token_hex(6), key=secrets.token_hex(32)
        )
    )
    op.execute("INSERT INTO pool (name, slots, description) VALUES ('default_pool', -1, 'Default pool')")
