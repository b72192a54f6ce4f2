"""Child tasks, which a run has besides those of its DAG's version."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, select

from rayflow.model.dag_spec import TaskSpec
from rayflow.model.rows import ChildRow
from rayflow.store.db.dialects import chunks
from rayflow.store.db.schema import child_instance, child_task

decode_spec = msgspec.json.Decoder(TaskSpec).decode


def tasks_of(conn: Connection, run_ids: Sequence[int]) -> dict[int, list[TaskSpec]]:
    """Return the child tasks of those runs that have any."""
    found = defaultdict(list)
    for some in chunks(run_ids):
        for run, spec in conn.execute(select(child_task.c.run, child_task.c.spec).where(child_task.c.run.in_(some))):
            found[run].append(decode_spec(spec))
    return dict(found)


def rows_of(conn: Connection, run: int) -> list[ChildRow]:
    return [ChildRow(*row) for row in conn.execute(select(child_instance).where(child_instance.c.run == run))]


def functions_of(conn: Connection, run: int, task_id: str, indexes: Sequence[int]) -> dict[int, str]:
    """Return what some instances of a child task run, by map index."""
    child = child_instance.c
    query = select(child.map_index, child.function).filter_by(run=run, task_id=task_id)
    return {row.map_index: row.function for row in conn.execute(query.where(child.map_index.in_(indexes)))}
