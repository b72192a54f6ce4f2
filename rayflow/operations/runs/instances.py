"""Reading task instances and their tries."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from rayflow.core.changes import InstanceKey
from rayflow.model.api import rest
from rayflow.model.api.selection import ANY, Condition, Selection
from rayflow.model.states import RunState, TaskState
from rayflow.operations import serializers
from rayflow.operations.lookups import InstanceName, check_path, find_instance, find_run, instance_in, missing
from rayflow.operations.specs import SpecReader
from rayflow.store.db.database import Connection
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions
from rayflow.store.runs import task_instances

LISTED_AT_ONCE = 500


class Failure(NamedTuple):
    """What went wrong in a run: its first failed task instance or, if it failed with none, the last reason given."""

    instance: Record | None = None
    reason: str | None = None


def show_instance(conn: Connection, name: InstanceName) -> rest.TaskInstance:
    return serializers.instance(find_instance(conn, *name), SpecReader(conn))


def list_instances(
    conn: Connection, dag_id: str, run_id: str, selection: Selection
) -> tuple[list[rest.TaskInstance], int]:
    rows, total = task_instances.list_instances(conn, selection.within(dag_id=dag_id, run_id=run_id))
    if not total:
        check_path(conn, dag_id, run_id)
    specs = SpecReader(conn)
    return [serializers.instance(row, specs) for row in rows], total


def list_mapped(
    conn: Connection, dag_id: str, run_id: str, task_id: str, selection: Selection
) -> tuple[list[rest.TaskInstance], int]:
    run = find_run(conn, dag_id, run_id)
    if not SpecReader(conn).task(run.version_id, task_id, run.id).has_indexes:
        missing("mapped task", task_id, f"DAG {dag_id!r}")
    return list_instances(
        conn, dag_id, run_id, selection.where(Condition("map_index", "gte", 0)).within(task_id=task_id)
    )


def instance_rows(conn: Connection, run: Record, selection: Selection) -> tuple[Sequence[Record], int]:
    """List a run's task instances as they are stored."""
    return task_instances.list_instances(conn, selection.where(Condition("id", "is", run.id)))


def of_tasks_with(
    conn: Connection, dag_id: str, options: Mapping[str, Collection[str]], group_id: str | None
) -> Condition:
    """Build the condition for instances whose task is in a group, and has one of the values for each option.

    Only the DAGs' versions know these, so each version that has a run is searched.
    """
    keys = []
    for version_id in versions.versions_with_runs(conn, None if dag_id == ANY else dag_id):
        spec = versions.get_spec(conn, version_id)
        tasks = [task for task in spec.tasks if all(getattr(task, name) in options[name] for name in options)]
        if group_id:
            members = set(spec.members_of(group_id))
            tasks = [task for task in tasks if task.task_id in members]
        keys += [f"{version_id}/{task.task_id}" for task in tasks]
    return Condition("version_and_task", "in", keys)


def list_tries(conn: Connection, name: InstanceName) -> list[rest.TaskInstance]:
    """List a task instance as the last attempt of each of its tries left it."""
    run = find_instance(conn, *name).run
    latest = {row.try_number: row for row in task_instances.attempts_of(conn, run, name.task_id, name.map_index)}
    specs = SpecReader(conn)
    return [serializers.instance(row, specs) for row in latest.values()]


def show_try(conn: Connection, name: InstanceName, try_number: int) -> rest.TaskInstance:
    found = (one for one in list_tries(conn, name) if one.try_number == try_number)
    return next(found, None) or missing("try", try_number, f"task {name.task_id!r}")


def changed_pages(
    conn: Connection, changed: Mapping[InstanceKey, rest.Change], limit: int | None
) -> Iterator[list[rest.ChangedInstance]]:
    """Yield the task instances that a clear or a mark has changed, as this transaction leaves them."""
    specs = SpecReader(conn)
    for keys in chunks(list(islice(changed, limit)), LISTED_AT_ONCE):
        found = (serializers.instance(row, specs) for row in task_instances.instances_at(conn, keys))
        yield [rest.ChangedInstance(**vars(one), change=changed[key]) for key, one in zip(keys, found, strict=True)]


def count_states(conn: Connection, run_row: int, task_ids: list[str] | None = None) -> dict[str, dict[str, int]]:
    """Count a run's instances by task id and state. Those with no state count under "none"."""
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for task_id, state, count, _ in task_instances.task_counts(conn, run_row, task_ids):
        counts[task_id][state or "none"] = count
    return dict(counts)


def failure_of(conn: Connection, run: Record, counts: Mapping[str, int]) -> Failure:
    """Find what went wrong in a run, given how many of its instances have each state."""
    if counts.get(TaskState.FAILED) and (first := task_instances.first_failure(conn, run.id)):
        return Failure(instance=instance_in(conn, run, first.task_id, first.map_index))
    if run.state == RunState.FAILED:
        return Failure(reason=task_instances.last_reason(conn, run.id))
    return Failure()
