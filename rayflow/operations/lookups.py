"""Finding what a request names, or saying which part of the name is wrong."""

from difflib import get_close_matches
from typing import NamedTuple, NoReturn

from rayflow.model.api.selection import ANY
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import NotFoundError
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import dags
from rayflow.store.runs import dag_runs, task_instances

# Programs poll for DAGs that are yet to appear, so a suggestion has to stay cheap.
MOST_COMPARED, LONGEST_COMPARED = 200, 100


class InstanceName(NamedTuple):
    """A task instance, as requests name it."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int


def missing(kind: str, name: object, where: str = "") -> NoReturn:
    """Raise the error for something that a request names and that does not exist."""
    raise NotFoundError(f"There is no {kind} {name!r}{where and f' in {where}'}")


def missing_dag(conn: Connection, dag_id: str) -> NoReturn:
    """Raise the error for an unknown DAG, with a similar id if there is one."""
    alike = get_close_matches(dag_id[:LONGEST_COMPARED], dags.ids_near(conn, dag_id, MOST_COMPARED), 1, 0.75)
    raise NotFoundError(f"There is no DAG {dag_id!r}" + "".join(f". Did you mean {name!r}?" for name in alike))


def find_dag(conn: Connection, dag_id: str) -> Record:
    return dags.get_dag(conn, dag_id) or missing_dag(conn, dag_id)


def find_run(conn: Connection, dag_id: str, run_id: str) -> Record:
    if run := dag_runs.get_run(conn, dag_id, run_id):
        return run
    find_dag(conn, dag_id)
    missing("run", run_id, f"DAG {dag_id!r}")


def find_instance(conn: Connection, dag_id: str, run_id: str, task_id: str, map_index: int) -> Record:
    run = find_run(conn, dag_id, run_id)
    if instance := instance_in(conn, run, task_id, map_index):
        return instance
    if map_index != UNMAPPED:
        missing("map index", map_index, f"task {task_id!r} of run {run_id!r}")
    if is_expanded(conn, run, task_id):
        raise NotFoundError(f"The task {task_id!r} is mapped, so name one of its instances by its map index")
    missing("task", task_id, f"run {run_id!r} of DAG {dag_id!r}")


def check_path(conn: Connection, dag_id: str, run_id: str = ANY) -> None:
    """Tell a list that is empty from one whose path names nothing."""
    if ANY not in (dag_id, run_id):
        find_run(conn, dag_id, run_id)
    elif dag_id != ANY:
        find_dag(conn, dag_id)


def instance_in(conn: Connection, run: Record, task_id: str, map_index: int) -> Record | None:
    return task_instances.get_instance(conn, run.id, task_id, map_index)


def is_expanded(conn: Connection, run: Record, task_id: str) -> bool:
    """Whether a task has mapped instances in a run."""
    return instance_in(conn, run, task_id, 0) is not None
