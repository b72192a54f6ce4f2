"""Airflow's tables, which each release lays out in its own way, under one set of names.

Columns have no types, so rows come as the driver gives them, and whoever reads a date or JSON says so.
"""

from functools import cached_property
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    and_,
    column,
    exists,
    func,
    inspect,
    null,
    select,
    table,
    union_all,
)

from rayflow.model.bundles import AirflowVersion
from rayflow.model.errors import InvalidError
from rayflow.store.db.dialects import is_postgres

# The last migration of each release that had any, and the releases that therefore have that schema.
SCHEMAS = {
    "405de8318b3a": "2.7",
    "10b52ebd31f7": "2.8",
    "88344c1d9134": "2.8",
    "1949afb29106": "2.9",
    "686269002441": "2.9",
    "22ed7efa9da2": "2.10",
    "5f2621c13b39": "2.10 or 2.11",
    "29ce7909c52b": "3.0",
    "fe199e1abd77": "3.0",
    "cc92b33c6709": "3.1",
    "509b94a1042d": "3.1",
    "1d6611b6ab7c": "3.2",
    "d2f4e1b3c5a7": "3.3",
    "b4f1a7d2c903": "3.4",
}
INSTANCE_KEY = ("dag_id", "task_id", "run_id", "map_index")
TRY_COLUMNS = ("try_number", "state", "queued_dttm", "start_date", "end_date", "hostname")
INSTANCE_COLUMNS = ("dag_id", "task_id", "run_id", *TRY_COLUMNS, "max_tries", "operator", "pool", "queue", "updated_at")


def same(one: FromClause, other: FromClause, *names: str) -> ColumnElement[bool]:
    return and_(*(one.c[name] == other.c[name] for name in names))


class Tables:
    def __init__(self, conn: Connection, name: str) -> None:
        """`name` is that of the database, for errors. A schema that no known release has is refused."""
        self._inspector, self._name = inspect(conn), name
        self._present = set(self._inspector.get_table_names())
        if not {"alembic_version", "dag_run"} <= self._present:
            problem = f"{name} is not an Airflow's database: it lacks the table alembic_version or dag_run."
            advice = " For Airflow's sql_alchemy_schema, end the URL with ?options=-csearch_path%3DSCHEMA."
            raise InvalidError(problem + advice if is_postgres(conn) else problem)
        revisions = conn.scalars(select(table("alembic_version", column("version_num")))).all()
        if len(revisions) != 1 or revisions[0] not in SCHEMAS:
            first, *_, last = SCHEMAS.values()
            raise InvalidError(
                f"{name} has the unknown schema {', '.join(revisions) or 'with no revision'}. Rayflow reads those of "
                f"Airflow {first} to {last}. For an older one, run `airflow db migrate` of Airflow {first} or later on "
                "a copy. For a newer one, upgrade Rayflow, or run `airflow db downgrade` on a copy."
            )
        self.label = f"Airflow {SCHEMAS[revisions[0]]}"
        self.release: AirflowVersion = 2 if SCHEMAS[revisions[0]].startswith("2") else 3
        self._asset = "dataset" if self.release == 2 else "asset"
        # From 3.4 on, every try is a row of task_instance, and other tables refer to it by id.
        self._has_regions = "dynamic_region" in self._present

    def check(self) -> None:
        """Raise now if any table lacks what is read of it, and not in the middle of an import."""
        for name, member in vars(Tables).items():
            if isinstance(member, cached_property):
                getattr(self, name)

    def _columns_of(self, name: str) -> set[str]:
        return {one["name"] for one in self._inspector.get_columns(name)} if name in self._present else set()

    def _view(self, source: str, /, *needed: str, optional: tuple[str, ...] = (), **renamed: str) -> FromClause:
        """Select some columns of a table. An optional one that this release lacks is NULL."""
        found = self._columns_of(source)
        names = {name: name for name in (*needed, *optional)} | renamed
        if lacking := sorted(set(names.values()) - found - set(optional)):
            what = f"the column {source}.{lacking[0]}" if found else f"the table {source}"
            raise InvalidError(f"{self._name} has an unknown schema: it says {self.label}, but lacks {what}")
        chosen: list[Any] = [(column(own) if own in found else null()).label(name) for name, own in names.items()]
        return select(*chosen).select_from(table(source)).subquery()

    def _by_release(self, second: str, third: str) -> str:
        return second if self.release == 2 else third

    @cached_property
    def dag(self) -> FromClause:
        next_run = (f"next_dagrun_{name}" for name in ("data_interval_start", "data_interval_end", "create_after"))
        optional = ("is_active", "is_stale", "is_draining", "relative_fileloc")
        return self._view("dag", "dag_id", "is_paused", "fileloc", "next_dagrun", *next_run, optional=optional)

    @cached_property
    def serialized_dag(self) -> FromClause:
        columns, stored_at = ("dag_id", "data", "data_compressed"), self._by_release("last_updated", "created_at")
        return self._view("serialized_dag", *columns, optional=("dag_version_id",), stored_at=stored_at)

    @cached_property
    def dag_code(self) -> FromClause:
        return self._view("dag_code", "fileloc", "source_code", optional=("dag_version_id",))

    @cached_property
    def job(self) -> FromClause:
        return self._view("job", "job_type", "state", "latest_heartbeat")

    @cached_property
    def run(self) -> FromClause:
        dates = ("queued_at", "start_date", "end_date", "data_interval_start", "data_interval_end", "updated_at")
        return self._view(
            "dag_run",
            *("id", "dag_id", "run_id", "run_type", "state", "conf", *dates),
            optional=("clear_number", "triggered_by", "triggering_user_name", "created_dag_version_id"),
            logical_date=self._by_release("execution_date", "logical_date"),
            run_after=self._by_release("data_interval_end", "run_after"),
        )

    @cached_property
    def run_note(self) -> FromClause:
        return self._view("dag_run_note", "dag_run_id", "content")

    @cached_property
    def instance(self) -> FromClause:
        optional = ("id", "executor", "rendered_map_index")
        if not self._has_regions:
            return self._view("task_instance", *INSTANCE_COLUMNS, "map_index", optional=optional)
        columns = (*INSTANCE_COLUMNS, "working_set", "region_id")
        tries = self._view("task_instance", *columns, optional=optional, map_index="region_index")
        return select(tries).where(tries.c.working_set.is_not(None)).subquery()

    @cached_property
    def earlier_try(self) -> tuple[FromClause, ColumnElement[bool]] | None:
        """Return the tries that have been replaced, and their join with `instance`. Airflow keeps them since 2.10."""
        columns = ("dag_id", "task_id", "run_id", *TRY_COLUMNS, "executor")
        if self._has_regions:
            tries = self._view("task_instance", *columns, "region_id", map_index="region_index")
            return tries, same(tries, self.instance, *INSTANCE_KEY, "region_id")
        if "task_instance_history" not in self._present:
            return None
        tries = self._view("task_instance_history", *columns, "map_index")
        return tries, same(tries, self.instance, *INSTANCE_KEY)

    @cached_property
    def instance_note(self) -> tuple[FromClause, ColumnElement[bool]]:
        """Return the notes, and their join with `instance`."""
        key = INSTANCE_KEY if self.release == 2 else ()
        notes = self._view("task_instance_note", "content", "updated_at", *key, optional=("ti_id",))
        return notes, same(notes, self.instance, *key) if key else notes.c.ti_id == self.instance.c.id

    @cached_property
    def rendered(self) -> tuple[FromClause, ColumnElement[bool]]:
        """Return the rendered fields, and their join with `instance`."""
        if self._has_regions:
            fields = self._view("rtif_v2", "task_instance_id", "rendered_fields")
            return fields, fields.c.task_instance_id == self.instance.c.id
        fields = self._view("rendered_task_instance_fields", *INSTANCE_KEY, "rendered_fields")
        return fields, same(fields, self.instance, *INSTANCE_KEY)

    @cached_property
    def xcom(self) -> FromClause:
        own = ("key", "value", "timestamp")
        if not self._has_regions:
            return self._view("xcom", "dag_run_id", "task_id", "map_index", *own)
        run, instance = self.run.alias(), self.instance.alias()
        old, new = self._view("xcom_v1", *INSTANCE_KEY, *own), self._view("xcom_v2", "task_instance_id", *own)
        owner, newer = self._view("legacy_task_data_owner", *INSTANCE_KEY, "task_instance_id"), new.alias()
        of_instance = select(run.c.id.label("dag_run_id"), *instance.c["task_id", "map_index"]).join_from(
            instance, run, same(run, instance, "dag_id", "run_id")
        )
        return union_all(
            of_instance.add_columns(*new.c[own]).join(new, new.c.task_instance_id == instance.c.id),
            of_instance.add_columns(*old.c[own])
            .join(owner, owner.c.task_instance_id == instance.c.id)
            .join(old, same(old, owner, *INSTANCE_KEY))
            .where(~exists().where(newer.c.task_instance_id == instance.c.id, newer.c.key == old.c.key)),
        ).subquery()

    @cached_property
    def looped_run(self) -> FromClause | None:
        """Return the runs in which a task id and an index name several instances, as they can in a loop of 3.4."""
        if not self._has_regions:
            return None
        instance = self.instance.alias()
        repeated = select(*instance.c["dag_id", "run_id"]).group_by(*instance.c[INSTANCE_KEY]).having(func.count() > 1)
        return repeated.distinct().subquery()

    @cached_property
    def log_template(self) -> FromClause:
        return self._view("log_template", "id", "filename")

    @cached_property
    def variable(self) -> FromClause:
        return self._view("variable", "key", "val", "description", "is_encrypted", optional=("team_name",))

    @cached_property
    def connection(self) -> FromClause:
        plain = ("conn_id", "conn_type", "description", "host", "schema", "login", "port")
        secret = ("password", "is_encrypted", "extra", "is_extra_encrypted")
        return self._view("connection", *plain, *secret, optional=("team_name",))

    @cached_property
    def pool(self) -> FromClause:
        return self._view("slot_pool", "pool", "slots", "description", "include_deferred")

    @cached_property
    def asset(self) -> FromClause:
        name = self._by_release("uri", "name")
        return self._view(self._asset, "id", "uri", "extra", "created_at", optional=("group",), name=name)

    @cached_property
    def asset_event(self) -> FromClause:
        source = (f"source_{name}" for name in INSTANCE_KEY)
        return self._view(f"{self._asset}_event", "id", "extra", "timestamp", *source, asset_id=f"{self._asset}_id")

    @cached_property
    def event_alias(self) -> FromClause | None:
        """Return the aliases that events came through. Airflow has them since 2.10."""
        if f"{self._asset}_alias" not in self._present:
            return None
        alias = self._view(f"{self._asset}_alias", "id", "name")
        link = self._view(f"{self._asset}_alias_{self._asset}_event", "alias_id", "event_id")
        return select(link.c.event_id, alias.c.name).join_from(link, alias, alias.c.id == link.c.alias_id).subquery()

    @cached_property
    def run_event(self) -> FromClause:
        return self._view(f"dagrun_{self._asset}_event", "dag_run_id", "event_id")

    @cached_property
    def asset_queue(self) -> FromClause:
        name = f"{self._asset}_dag_run_queue"
        return self._view(name, "created_at", dag_id="target_dag_id", asset_id=f"{self._asset}_id")

    @cached_property
    def asset_state(self) -> FromClause | None:
        """Return what tasks have stored for assets. Airflow has that since 3.3."""
        name = "asset_state_store"
        return self._view(name, "asset_id", "key", "value") if name in self._present else None
