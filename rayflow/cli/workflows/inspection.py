"""Commands that show a DAG's structure, and a task's state and log."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from rayflow.cli.options import (
    DagId,
    Format,
    MapIndex,
    Output,
    RunName,
    TaskId,
    Url,
    Yes,
    client,
    find_run,
    read_map_index,
)
from rayflow.cli.output import confirm, show
from rayflow.model.api.rest import TaskInstance
from rayflow.model.errors import InvalidError, NotFoundError


def show_dag(
    dag_id: DagId,
    save: Annotated[Path | None, Option("--save", "-s", help="A .dot file to write.")] = None,
    url: Url = None,
) -> None:
    """Print a DAG's graph in Graphviz's DOT language."""
    if save and save.suffix not in (".dot", ".gv"):
        raise InvalidError(
            f"It writes only .dot files. For a picture: rayflow dags show {dag_id} | dot -Tpng -o {save}"
        )
    tasks = client(url).tasks(dag_id)
    edges = (f'"{task.task_id}" -> "{other}"' for task in tasks for other in task.downstream_task_ids)
    lines = ["rankdir=LR", *(f'"{task.task_id}"' for task in tasks), *edges]
    text = "\n    ".join([f'digraph "{dag_id}" {{', *lines]) + "\n}\n"
    try:
        if save:
            save.write_text(text, encoding="utf-8")
        else:
            print(text, end="")
    except OSError as error:
        raise InvalidError(f"Cannot write {save}: {error.strerror}") from None


def details(dag_id: DagId, url: Url = None, output: Output = Format.JSON) -> None:
    """Show all that is known of a DAG."""
    from rayflow.client.rest import path_of

    facts = client(url).request(dict[str, object], "GET", path_of("dags", dag_id, "details"))
    if output is Format.JSON:
        print(json.dumps([facts], indent=2))
    else:
        show(list(facts.items()), output, {"name": lambda fact: fact[0], "value": lambda fact: fact[1]})


def dag_state(dag_id: DagId, run: RunName, url: Url = None) -> None:
    """Print a run's state."""
    print(find_run(client(url), dag_id, run).state)


def delete_dag(dag_id: DagId, yes: Yes = False, url: Url = None) -> None:
    """Delete a DAG with all its runs. One that a file still defines comes back without them."""
    (api := client(url)).dag(dag_id)
    if not yes:
        confirm(f"Delete {dag_id} and all its history?")
    api.delete("dags", dag_id)


def list_tasks(dag_id: DagId, output: Output = Format.TABLE, url: Url = None) -> None:
    """List a DAG's tasks."""
    show(client(url).tasks(dag_id), output, ("task_id", "operator_name", "downstream_task_ids"), if_empty="No tasks.")


def task_state(dag_id: DagId, task_id: TaskId, run: RunName, map_index: MapIndex = None, url: Url = None) -> None:
    """Print a task instance's state, or None."""
    from rayflow.client.rest import run_path

    api = client(url)
    path = run_path(dag_id, find_run(api, dag_id, run).dag_run_id, "taskInstances", task_id)
    print(api.request(TaskInstance, "GET", path, query={"map_index": read_map_index(map_index)}).state)


def states_for_dag_run(dag_id: DagId, run: RunName, output: Output = Format.TABLE, url: Url = None) -> None:
    """List the task instances of a run."""
    api = client(url)
    instances = api.task_instances(dag_id, find_run(api, dag_id, run).dag_run_id)
    show(instances, output, ("task_id", "rendered_map_index", "state", "try_number", "start_date", "end_date"))


def logs(
    dag_id: DagId,
    task_id: TaskId,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="A run's id or logical date. Else the newest.")] = None,
    map_index: MapIndex = None,
    try_number: Annotated[int | None, Option("--try-number", "-t", min=1, help="Else the latest.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the task ends.")] = False,
    url: Url = None,
) -> None:
    """Print a task's log."""
    from rayflow.client.runs import Run

    api = client(url)
    if (found := find_run(api, dag_id, run) if run else next(api.runs(dag_id), None)) is None:
        raise NotFoundError(f"The DAG {dag_id!r} has no runs")
    index = read_map_index(map_index)
    line = None
    with suppress(BrokenPipeError):
        for line in Run(api, found).logs(task_id, map_index=index, try_number=try_number, follow=follow):
            print(line, flush=follow)
    if line is None:
        echo(f"It has logged nothing. See: rayflow tasks why {dag_id} {task_id} {found.dag_run_id}", err=True)
