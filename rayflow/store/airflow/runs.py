"""An Airflow's runs, with their task instances, tries and XComs. Dates come as stamps, ready for `bulk.insert`."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, Text, case, cast, false, func, select

from rayflow.store.airflow.source import Source
from rayflow.store.airflow.tables import same
from rayflow.store.db.bulk import Stamp
from rayflow.store.db.dialects import among, is_postgres
from rayflow.store.db.paging import Record

Batches = Iterator[Sequence[Record]]
# A longer value is read by itself, which bounds the memory of a batch.
LONGEST_IN_A_BATCH = 8192
# A conf can be of any size.
CONFS_AT_ONCE = 250


class Head(NamedTuple):
    """As much of a run as it takes to tell whether it is wanted."""

    id: int
    dag_id: str
    run_id: str
    version: str | None
    is_looped: bool
    # From here on, whatever changes in the run changes one of these.
    run_type: str
    state: str | None
    note: str | None
    logical_date: Stamp | None
    data_interval_start: Stamp | None
    data_interval_end: Stamp | None
    start_date: Stamp | None
    end_date: Stamp | None
    instances_updated_at: Stamp | None
    noted_at: Stamp | None
    pushed_at: Stamp | None
    instances: int
    xcoms: int
    tries: int | None
    successes: int | None
    notes: int | None

    @property
    def contents(self) -> tuple[object, ...]:
        return self[self._fields.index("run_type") :]


def count(source: Source) -> int:
    return source.conn.scalar(select(func.count()).select_from(source.tables.run)) or 0


def heads(source: Source, size: int) -> Iterator[list[Head]]:
    """Yield every run, by DAG and in the order of creation."""
    tables = source.tables
    run, instance, xcom, (note, has_note) = tables.run, tables.instance, tables.xcom, tables.instance_note
    of_instances = (
        select(
            *instance.c["dag_id", "run_id"],
            func.count().label("instances"),
            func.sum(instance.c.try_number).label("tries"),
            func.count(case((instance.c.state == "success", 1))).label("successes"),
            func.max(instance.c.updated_at).label("updated_at"),
            func.count(note.c.content).label("notes"),
            func.max(note.c.updated_at).label("noted_at"),
        )
        .outerjoin_from(instance, note, has_note)
        .group_by(*instance.c["dag_id", "run_id"])
        .subquery()
    )
    of_xcoms = select(xcom.c.dag_run_id, func.count().label("xcoms"), func.max(xcom.c.timestamp).label("pushed_at"))
    pushed = of_xcoms.group_by(xcom.c.dag_run_id).subquery()
    looped = tables.looped_run
    dates = (
        *run.c["logical_date", "data_interval_start", "data_interval_end", "start_date", "end_date"],
        *of_instances.c["updated_at", "noted_at"],
        pushed.c.pushed_at,
    )
    query = (
        select(
            *run.c["id", "dag_id", "run_id"],
            cast(run.c.created_dag_version_id, Text),
            false() if looped is None else looped.c.run_id.is_not(None),
            *run.c["run_type", "state"],
            tables.run_note.c.content,
            *map(source.stamp, dates),
            func.coalesce(of_instances.c.instances, 0),
            func.coalesce(pushed.c.xcoms, 0),
            *of_instances.c["tries", "successes", "notes"],
        )
        .outerjoin_from(run, of_instances, same(of_instances, run, "dag_id", "run_id"))
        .outerjoin(pushed, pushed.c.dag_run_id == run.c.id)
        .outerjoin(tables.run_note, tables.run_note.c.dag_run_id == run.c.id)
    )
    if looped is not None:
        query = query.outerjoin(looped, same(looped, run, "dag_id", "run_id"))
    return ([Head._make(row) for row in rows] for rows in source.batches(query.order_by(run.c.dag_id, run.c.id), size))


class Page:
    """The queries about some runs. Each row begins with its run's id in Airflow."""

    def __init__(self, source: Source, ids: Collection[int], dag_ids: Collection[str]) -> None:
        self._source, self._tables, self._ids = source, source.tables, ids
        run, instance = source.tables.run, source.tables.instance
        self._is_chosen = source.among(run.c.id, ids)
        self._instances = select(run.c.id).join_from(run, instance, same(instance, run, "dag_id", "run_id"))
        self._instances = self._instances.where(self._is_chosen)
        if is_postgres(source.conn):
            # With this it reads those DAGs' part of the table, where it might read all of it for each page.
            self._instances = self._instances.where(instance.c.dag_id.in_(dag_ids))

    def details(self) -> Batches:
        """Yield what a `Head` lacks of each run."""
        source, run = self._source, self._tables.run.c
        query = select(
            *run["id", "clear_number", "triggered_by", "triggering_user_name"],
            *map(source.stamp, run["run_after", "queued_at", "updated_at"]),
            source.payload(run.conf),
        )
        return source.batches(query.where(self._is_chosen), CONFS_AT_ONCE)

    def tasks(self) -> Sequence[Record]:
        """Return each DAG's task ids, with what the instances say of their task."""
        instance = self._tables.instance.c
        facts = (func.max(instance[name]).label(name) for name in ("operator", "pool", "queue", "map_index"))
        key = instance["dag_id", "task_id"]
        return self._source.all(self._instances.with_only_columns(*key, *facts).group_by(*key))

    def task_ids(self, wanted: Collection[str]) -> Iterator[Record]:
        """Yield which of some task ids each run has, in the order of the runs."""
        task_id = self._tables.instance.c.task_id
        # As an expression, so that no index is probed with every id for every run.
        query = self._instances.add_columns(task_id).where(among(self._source.conn, task_id.concat(""), wanted))
        return chain.from_iterable(self._source.batches(query.distinct().order_by(self._tables.run.c.id)))

    def instances(self) -> Batches:
        source, instance = self._source, self._tables.instance.c
        (note, has_note), (rendered, has_rendered) = self._tables.instance_note, self._tables.rendered
        query = self._instances.add_columns(
            *instance["task_id", "map_index"],
            *self._try_columns(self._tables.instance.c),
            *instance["max_tries", "rendered_map_index"],
            note.c.content,
            source.raw(rendered.c.rendered_fields),
        )
        return source.batches(query.outerjoin(note, has_note).outerjoin(rendered, has_rendered))

    def earlier_tries(self) -> Iterator[Record]:
        """Yield the instances that have had several tries, in order, each once for every earlier try that is on record.

        After the key come the number and the start of the latest try, and then the earlier try, which may be all NULL.
        """
        instance = self._tables.instance.c
        key = self._tables.run.c.id, instance.task_id, instance.map_index
        query: Select[Any] = self._instances.add_columns(*key[1:], instance.try_number)
        query = query.add_columns(self._source.stamp(instance.start_date)).where(instance.try_number > 1)
        if self._tables.earlier_try:
            tries, belongs = self._tables.earlier_try
            query = query.add_columns(*self._try_columns(tries.c))
            query = query.outerjoin(tries, belongs & (tries.c.try_number < instance.try_number))
        return chain.from_iterable(self._source.batches(query.order_by(*key)))

    def _try_columns(self, own: Any) -> list[ColumnElement[Any]]:
        dates = map(self._source.stamp, own["queued_dttm", "start_date", "end_date"])
        return [own.try_number, own.state, *dates, own.hostname, own.executor]

    def xcoms(self) -> Batches:
        """Yield XComs, with None for a value that is left to `long_value`."""
        source, xcom = self._source, self._tables.xcom.c
        value = source.payload(xcom.value)
        short = case((func.length(value) <= LONGEST_IN_A_BATCH, value))
        query = select(*xcom["dag_run_id", "task_id", "map_index", "key"], short, source.stamp(xcom.timestamp))
        return source.batches(query.where(source.among(xcom.dag_run_id, self._ids)))

    def long_value(self, run: int, task_id: str, map_index: int, key: str) -> Any:
        xcom = self._tables.xcom.c
        is_it = xcom.dag_run_id == run, xcom.task_id == task_id, xcom.map_index == map_index, xcom.key == key
        return self._source.conn.scalar(select(self._source.payload(xcom.value)).where(*is_it))

    def consumed_events(self) -> Batches:
        """Yield the id and the time of the asset events that started each run."""
        link, event = self._tables.run_event, self._tables.asset_event
        query = select(link.c.dag_run_id, event.c.id, self._source.stamp(event.c.timestamp))
        query = query.join_from(link, event, event.c.id == link.c.event_id)
        return self._source.batches(query.where(self._source.among(link.c.dag_run_id, self._ids)))


def log_templates(source: Source) -> Sequence[str]:
    """Return the patterns by which Airflow has named its logs, the latest first."""
    template = source.tables.log_template.c
    return source.conn.scalars(select(template.filename).order_by(template.id.desc())).all()
