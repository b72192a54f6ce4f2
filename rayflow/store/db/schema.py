"""The tables. A change here needs a migration."""

from enum import StrEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Enum,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

from rayflow.model.access import Role
from rayflow.model.protocol.work import RunSummary
from rayflow.model.states import CallbackKind, Cause, RunState, RunType, TaskState
from rayflow.store.db.dialects import NOT_REPLACED, Id, Moment

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "ix": "%(table_name)s_%(column_0_N_name)s_idx",
    }
)


def required(name: str, kind: Any, *extra: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *extra, nullable=False, **options)


def key(name: str, kind: Any, *extra: Any) -> Column[Any]:
    return Column(name, kind, *extra, primary_key=True, autoincrement=False)


def serial() -> Column[Any]:
    return Column("id", Id, primary_key=True)


def owned_by(column: str) -> ForeignKey:
    return ForeignKey(column, ondelete="CASCADE")


def word(vocabulary: type[StrEnum]) -> Enum:
    return Enum(vocabulary, native_enum=False, length=32, values_callable=lambda words: [w.value for w in words])


def partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, postgresql_where=text(where), sqlite_where=text(where))


# One row: who leads, and the key that signs tokens.
installation = Table(
    "installation",
    metadata,
    key("name", Text),
    required("signing_key", Text),
    required("generation", Id),
    Column("leader", Text),
    required("beat", Id),
)

# What the scheduler has yet to hear of. A notification only wakes it; these rows say what changed.
signal = Table("signal", metadata, serial(), required("subject", Text), required("key", Text))

# What one component asks another, about things that only that one knows. The asker deletes the row.
inquiry = Table(
    "inquiry",
    metadata,
    serial(),
    required("component", Text),
    required("question", Text),
    Column("answer", Text),
    required("asked_at", Moment),
    sqlite_autoincrement=True,
)

# When each kind of component last showed that it is alive.
heartbeat = Table("heartbeat", metadata, key("component", Text), required("at", Moment))

dag_file = Table(
    "dag_file",
    metadata,
    key("file", Text),
    # The code that new runs of this file's DAGs get.
    required("snapshot_id", Text),
    required("parsed_at", Moment),
    Column("error", Text),
)

# Which Airflow release a bundle's files are read as, what decided it, and the JSON of the DAGs that keep another.
airflow_release = Table(
    "airflow_release",
    metadata,
    key("bundle", Text),
    Column("version", Integer),
    required("source", Text),
    required("exceptions", Text),
)

# Of the snapshots of git bundles.
snapshot_commit = Table(
    "snapshot_commit", metadata, key("snapshot_id", Text), required("git_commit", Text), required("seen_at", Moment)
)

dag = Table(
    "dag",
    metadata,
    key("dag_id", Text),
    required("file", Text, index=True),
    # The latest version. Not a foreign key, since versions refer to their DAG.
    required("version_id", Id),
    required("is_paused", Boolean),
    # Its file is gone, is broken or no longer defines it, so it starts no new runs.
    required("is_stale", Boolean),
    # For a custom timetable, the JSON of the processor's latest `Forecast`.
    Column("forecast", Text),
    # The scheduler keeps the rest: the last interval that it made a run for, and the next.
    Column("last_interval_start", Moment),
    Column("last_interval_end", Moment),
    Column("next_interval_start", Moment),
    Column("next_interval_end", Moment),
    Column("next_run_after", Moment),
    Column("team", Text),
)

# The tags and owners of each DAG's latest version, to filter by.
dag_label = Table(
    "dag_label", metadata, key("dag_id", Text, owned_by("dag.dag_id")), key("kind", Text), key("name", Text)
)

dag_version = Table(
    "dag_version",
    metadata,
    serial(),
    required("dag_id", Text, owned_by("dag.dag_id")),
    required("number", Integer),
    required("digest", Text),
    # The JSON of the DagSpec, and of its DagHeader alone for those who need no tasks.
    required("spec", Text),
    required("header", Text),
    required("snapshot_id", Text),
    required("created_at", Moment),
    # Of what the Python client shipped: who sent it, whether for one run only, and the state of their checkout.
    Column("author", Text),
    Column("is_submission", Boolean),
    Column("git_commit", Text),
    Column("git_dirty", Boolean),
    Column("team", Text),
    Index(None, "dag_id", "author", "number"),
    UniqueConstraint("dag_id", "number"),
    sqlite_autoincrement=True,
)

dag_run = Table(
    "dag_run",
    metadata,
    serial(),
    required("dag_id", Text, owned_by("dag.dag_id")),
    required("run_id", Text),
    required("run_type", word(RunType)),
    required("state", word(RunState)),
    required("revision", Integer),
    required("version_id", Id, ForeignKey("dag_version.id"), index=True),
    required("snapshot_id", Text),
    # It may be large, so it is not written again with each change of state.
    required("conf", Text, info={NOT_REPLACED: True}),
    Column("logical_date", Moment),
    Column("data_interval_start", Moment),
    Column("data_interval_end", Moment),
    required("run_after", Moment),
    required("queued_at", Moment),
    Column("start_date", Moment),
    Column("end_date", Moment),
    required("clear_number", Integer),
    Column("triggered_by", Text),
    Column("note", Text),
    Column("verdict", word(RunState)),
    Column("backfill_id", Id),
    Column("deadlines", Text),
    Column("deadline_at", Moment),
    Column("env", Text),
    Column("tags", Text),
    Column("resumed_from", Text),
    Column("team", Text),
    required("priority", Integer, server_default="0"),
    partial_index("dag_run_deadline_idx", "deadline_at", where="deadline_at IS NOT NULL"),
    UniqueConstraint("dag_id", "run_id"),
    UniqueConstraint("dag_id", "logical_date"),
    Index(None, "dag_id", "run_after"),
    partial_index("dag_run_ended_idx", "end_date", "id", where="end_date IS NOT NULL"),
    partial_index("dag_run_live_idx", "dag_id", "state", where="end_date IS NULL"),
    sqlite_autoincrement=True,
)

# The runs that are gone, while their rows in the tables with no foreign key to them are still being deleted.
deleted_run = Table("deleted_run", metadata, key("id", Id))

# The next three are written for every task. They have no foreign key to their run, whose check would
# cost more than the insert, so whoever deletes a run deletes its rows here.
task_instance = Table(
    "task_instance",
    metadata,
    key("run", Id),
    key("task_id", Text),
    key("map_index", Integer),
    Column("state", word(TaskState)),
    required("try_number", Integer),
    required("max_tries", Integer),
    Column("attempt_id", Id),
    Column("start_date", Moment),
    Column("end_date", Moment),
    Column("due_at", Moment),
    Column("map_label", Text),
    Column("reason", Text),
    Column("first_start", Moment),
    Column("resumption", Text),
    required("clears", Integer),
    required("reruns", Integer),
    Column("memory", BigInteger),
    Column("checkpoints_after", Id),
    Column("verdict", Text),
    Column("note", Text),
    Column("was_stopped", Boolean),
)

attempt = Table(
    "attempt",
    metadata,
    key("id", Id),
    required("run", Id),
    required("task_id", Text),
    required("map_index", Integer),
    required("try_number", Integer),
    required("state", word(TaskState)),
    required("snapshot_id", Text),
    required("queued_at", Moment),
    Column("callback", word(CallbackKind)),
    Column("executor", Text),
    Column("node", Text),
    Column("host", Text),
    Column("start_date", Moment),
    Column("end_date", Moment),
    Column("cause", word(Cause)),
    Column("error", Text),
    Column("rendered", Text),
    Column("log", Text),
    Column("rank", Integer),
    Column("cpus", Double),
    Column("gpus", Double),
    Column("memory", BigInteger),
    Column("devices", Text),
    Column("ray_actor_id", Text),
    Column("peak_memory", BigInteger),
    Column("cpu_seconds", Double),
    Column("gpu_utilization", Double),
    Column("peak_gpu_memory", BigInteger),
    Column("was_cached", Boolean),
    Column("cache_reason", Text),
    Column("version_id", Id),
    Column("records", Text),
    Column("reused", Id),
    partial_index("attempt_reused_idx", "reused", where="reused IS NOT NULL"),
    Column("resume_key", Text),
    Column("resume_record", Text),
    Column("inputs", Text),
    Column("fills_gap", Boolean),
    partial_index("attempt_resume_idx", "resume_key", where="resume_key IS NOT NULL"),
    partial_index("attempt_gpu_idx", "end_date", where="gpus IS NOT NULL"),
    Index(None, "run", "task_id", "map_index"),
    partial_index("attempt_unfinished_idx", "run", where="end_date IS NULL"),
)

# Child tasks, and their instances' parents and calls. Like the tables above, these have no foreign key to their run.
child_task = Table("child_task", metadata, key("run", Id), key("task_id", Text), required("spec", Text))

child_instance = Table(
    "child_instance",
    metadata,
    key("run", Id),
    key("task_id", Text),
    key("map_index", Integer),
    required("parent_task_id", Text),
    required("parent_map_index", Integer),
    required("key", Text),
    required("function", Text),
    required("arguments", Text),
)

# The GPU time of attempts whose run has been deleted.
gpu_usage = Table(
    "gpu_usage",
    metadata,
    key("attempt", Id),
    required("dag_id", Text),
    required("owner", Text),
    required("pool", Text),
    required("gpus", Double),
    required("start_date", Moment),
    required("end_date", Moment, index=True),
    Column("gpu_utilization", Double),
    Column("team", Text),
    Column("user", Text),
)

metric = Table(
    "metric",
    metadata,
    key("attempt", Id),
    key("name", Text),
    key("step", BigInteger),
    Column("value", Double),
    required("at", Moment),
)

# A summary of each attempt's points under each name, so that comparing reads none of them.
curve = Table(
    "curve",
    metadata,
    key("attempt", Id),
    key("name", Text),
    # A step that was logged again may count again.
    required("points", BigInteger),
    required("first_step", BigInteger),
    required("last_step", BigInteger),
    Column("last_value", Double),
)

xcom = Table(
    "xcom",
    metadata,
    key("run", Id),
    key("task_id", Text),
    key("key", Text),
    key("map_index", Integer),
    required("data", Text),
    Column("length", Integer),
    required("pushed_at", Moment),
    PrimaryKeyConstraint("run", "task_id", "map_index", "key"),
)

# Postgres has a type named trigger, which would hide this table's.
trigger = Table(
    "task_trigger",
    metadata,
    key("id", Id),
    required("run", Id, index=True),
    required("task_id", Text),
    required("map_index", Integer),
    required("snapshot_id", Text),
    Column("classpath", Text),
    Column("kwargs", Text),
    required("created_at", Moment),
    # The triggerer that runs it, and the JSON of `Fired` once it has.
    Column("owner", Text, index=True),
    Column("fired", Text),
)

# What triggers have logged, which is read after the log of the attempt that began the wait.
wait_log = Table(
    "wait_log",
    metadata,
    serial(),
    required("wait", Id, index=True),
    required("run", Id, owned_by("dag_run.id"), index=True),
    required("text", Text),
)

# The triggerers that are alive. `beat` is a counter, so that no two machines' clocks are compared.
triggerer = Table(
    "triggerer", metadata, serial(), required("process", Text), required("beat", Id), sqlite_autoincrement=True
)

# The state stores. A task instance's entries go with its run, and an asset's have none.
kept_state = Table(
    "kept_state",
    metadata,
    key("owner", Text),
    key("key", Text),
    required("value", Text),
    Column("expires_at", Moment),
    Column("run", Id, owned_by("dag_run.id"), index=True),
)

question = Table(
    "question",
    metadata,
    key("id", Id),
    required("run", Id, index=True),
    required("task_id", Text),
    required("map_index", Integer),
    required("details", Text),
    required("asked_at", Moment),
    Column("answer", Text),
    Column("answered_by", Text),
    Column("answered_at", Moment),
)

backfill = Table(
    "backfill",
    metadata,
    serial(),
    required("dag_id", Text, owned_by("dag.dag_id")),
    required("from_date", Moment),
    required("to_date", Moment),
    required("conf", Text),
    required("reprocess_behavior", Text),
    required("max_active_runs", Integer),
    required("run_backwards", Boolean),
    required("is_paused", Boolean),
    required("created_at", Moment),
    Column("cancelled_at", Moment),
    sqlite_autoincrement=True,
)

# Each date of a backfill, with the run that it made or cleared, or else the state of the run that it left alone.
backfill_run = Table(
    "backfill_run",
    metadata,
    key("backfill_id", Id, owned_by("backfill.id")),
    key("logical_date", Moment),
    Column("run", Id, index=True),
    Column("left_because", Text),
    # How the run had ended, once a later backfill has taken it over.
    Column("ended_as", word(RunState)),
    Column("ended_at", Moment),
)

asset = Table(
    "asset",
    metadata,
    serial(),
    required("name", Text, unique=True),
    required("uri", Text, index=True),
    required("group", Text),
    required("extra", Text),
    required("created_at", Moment),
    sqlite_autoincrement=True,
)

# How each DAG's latest version uses assets. The role is schedule, inlet or outlet; a schedule has an empty task id.
asset_link = Table(
    "asset_link",
    metadata,
    key("dag_id", Text, owned_by("dag.dag_id")),
    key("role", Text),
    key("task_id", Text),
    key("key", Text),
    Index(None, "key"),
)

asset_event = Table(
    "asset_event",
    metadata,
    serial(),
    required("asset_id", Id, owned_by("asset.id"), index=True),
    required("extra", Text),
    Column("source_dag_id", Text),
    Column("source_run_id", Text),
    Column("source_task_id", Text),
    required("source_map_index", Integer),
    required("at", Moment),
    Column("team", Text),
    sqlite_autoincrement=True,
)

asset_event_alias = Table(
    "asset_event_alias",
    metadata,
    key("alias", Text),
    key("event_id", Id, owned_by("asset_event.id")),
    Index(None, "event_id"),
)

# Events that a DAG's schedule refers to by `key`, and that have not started a run of it yet.
asset_queue = Table(
    "asset_queue",
    metadata,
    key("dag_id", Text, owned_by("dag.dag_id")),
    key("key", Text),
    key("event_id", Id, owned_by("asset_event.id")),
)

# The events that started each run.
run_event = Table(
    "run_event",
    metadata,
    key("run", Id, owned_by("dag_run.id")),
    key("event_id", Id, owned_by("asset_event.id")),
    Index(None, "event_id"),
)

pool = Table(
    "pool",
    metadata,
    key("name", Text),
    # -1 is unlimited.
    required("slots", Integer),
    Column("description", Text),
    # Whether each GPU that a task asks for takes a slot, in place of its pool_slots.
    required("counts_gpus", Boolean, server_default=false()),
    # Whether deferred tasks keep their slots.
    required("include_deferred", Boolean, server_default=false()),
)

team = Table(
    "team",
    metadata,
    key("name", Text),
    # Its `Quota` for GPUs of any type, and a JSON object with those for single types.
    required("gpus", Double),
    Column("max_gpus", Double),
    Column("weight", Double),
    required("by_type", Text),
)

# `value` here, and `password` and `extra` below, are encrypted with a key that is not in the database.
variable = Table(
    "variable",
    metadata,
    key("key", Text),
    required("value", Text),
    Column("description", Text),
    # The trigger input that the task which set it had read.
    Column("origin", Text),
    Column("team", Text),
)

# What values, confs and watchers' arguments are sealed with. `key` is encrypted as a variable's value is.
data_key = Table(
    "data_key", metadata, key("name", Text), required("key", Text), required("created_at", Moment), Column("team", Text)
)

connection = Table(
    "connection",
    metadata,
    key("conn_id", Text),
    Column("conn_type", Text),
    Column("description", Text),
    Column("host", Text),
    Column("schema", Text),
    Column("login", Text),
    Column("password", Text),
    Column("port", Integer),
    Column("extra", Text),
    Column("team", Text),
)

account = Table(
    "account",
    metadata,
    key("username", Text),
    required("password_hash", Text),
    required("role", word(Role)),
    required("may_submit", Boolean),
    Column("team", Text),
    # Of one that signs in at an identity provider, and so has an empty hash: the issuer and the subject.
    Column("identity", Text, index=True, unique=True),
)

# The codes of `rayflow login` that someone has confirmed, until the command has fetched its token.
login_code = Table(
    "login_code",
    metadata,
    key("code", Text),
    required("username", Text, owned_by("account.username")),
    required("expires_at", Moment),
)

# Only the digest of a token is kept.
api_token = Table(
    "api_token",
    metadata,
    serial(),
    required("digest", Text, unique=True),
    required("username", Text, owned_by("account.username"), index=True),
    required("name", Text),
    required("created_at", Moment),
    required("expires_at", Moment, index=True),
    sqlite_autoincrement=True,
)

event_log = Table(
    "event_log",
    metadata,
    serial(),
    required("at", Moment),
    required("event", Text),
    required("owner", Text),
    Column("address", Text),
    Column("dag_id", Text, index=True),
    Column("run_id", Text),
    Column("task_id", Text),
    Column("map_index", Integer),
    Column("extra", Text),
    Index(None, "event", "at"),
    sqlite_autoincrement=True,
)

# The bundles that people have uploaded.
upload = Table(
    "upload", metadata, key("name", Text), required("snapshot_id", Text), Column("owner", Text), Column("team", Text)
)

# The DAGs that have been imported from an Airflow. Once one has been unpaused here, imports leave that as it is.
imported_dag = Table(
    "imported_dag",
    metadata,
    key("dag_id", Text, owned_by("dag.dag_id")),
    required("has_moved", Boolean),
    # What whoever unpauses it has to know first.
    Column("warning", Text),
)

# These two outlast the runs and the events, so that no import brings back what has been deleted here.
imported_run = Table(
    "imported_run",
    metadata,
    key("dag_id", Text, owned_by("dag.dag_id")),
    key("run_id", Text),
    required("run_row", Id),
    # Of the run as Airflow had it, and how many task instances and XComs that was.
    required("digest", Text),
    required("size", Integer),
)

imported_event = Table("imported_event", metadata, key("airflow_id", Id), key("at", Moment), required("event_row", Id))

# Each Variable, Connection and pool as Airflow last had it. The digest is encrypted, since it would confirm a guess.
imported_entry = Table("imported_entry", metadata, key("name", Text), required("digest", Text))


# What tasks may know of a run.
RUN_SUMMARY_COLUMNS = [dag_run.c[name] for name in RunSummary.__struct_fields__]
