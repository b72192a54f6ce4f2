"""`rayflow tasks`."""

import re
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer, echo

from rayflow.cli.options import (
    DagId,
    DryRun,
    Format,
    Latest,
    MapIndex,
    Note,
    Output,
    RunName,
    TaskId,
    Url,
    Yes,
    client,
    find_run,
    read_date,
    read_map_index,
)
from rayflow.cli.output import confirm, plain, say, show, table
from rayflow.cli.workflows import inspection, local_runs
from rayflow.model.api.rest import ChangedInstance, TaskInstance
from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.phrases import counted
from rayflow.model.states import FINISHED, TaskState

if TYPE_CHECKING:
    from rayflow.client.rest import Client

app = Typer(help="Inspect, test, debug, clear and mark tasks.", no_args_is_help=True)
app.command("list")(inspection.list_tasks)
app.command("state")(inspection.task_state)
app.command("states-for-dag-run")(inspection.states_for_dag_run)
app.command("logs")(inspection.logs)
app.command("test")(local_runs.test_task)
app.command("debug")(local_runs.debug_task)
app.command("render")(local_runs.render)

COLUMNS = ("dag_id", "dag_run_id", "task_id", "rendered_map_index", "state", "change")
MOST_SHOWN = 50
MOST_EXPLAINED = 20

Upstream = Annotated[bool, Option("--upstream", "-u", help="Also the tasks before them.")]
Downstream = Annotated[bool, Option("--downstream", "-d", help="Also the tasks after them.")]
Past = Annotated[bool, Option("--past", help="Also in earlier runs.")]
Future = Annotated[bool, Option("--future", help="Also in later runs.")]


class Mark(StrEnum):
    SUCCESS = "success"
    FAILED = "failed"
    SKIPPED = "skipped"


@app.command()
def clear(
    dag_id: DagId,
    task_regex: Annotated[str | None, Option("--task-regex", "-t", help="Tasks whose id has a match.")] = None,
    task_ids: Annotated[list[str] | None, Option("--task-id", help="A task or a task group. Can be repeated.")] = None,
    map_index: MapIndex = None,
    run: Annotated[str | None, Option("--run-id", help="One run, by its id or its logical date.")] = None,
    start_date: Annotated[str | None, Option("--start-date", "-s", help="The first logical date.")] = None,
    end_date: Annotated[str | None, Option("--end-date", "-e", help="The last. A day means its midnight.")] = None,
    upstream: Upstream = False,
    downstream: Downstream = False,
    past: Past = False,
    future: Future = False,
    recursive: Annotated[
        bool | None,
        Option("--recursive/--no-recursive", help="Follow markers into other DAGs. On with --downstream."),
    ] = None,
    only_failed: Annotated[bool, Option("--only-failed", "-f", help="Only failed and upstream_failed.")] = False,
    only_running: Annotated[bool, Option("--only-running", "-r", help="Only those that are running.")] = False,
    dag_regex: Annotated[bool, Option("--dag-regex", "-R", help="Read DAG_ID as a regex.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from each task's last checkpoint.")] = False,
    latest: Latest = None,
    note: Note = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Run tasks again. With no filter, that is every task of every run. It shows them and asks first."""
    if map_index is not None and not task_ids:
        raise InvalidError("--map-index needs a --task-id")
    body = {
        "task_regex": task_regex,
        "task_ids": [name if map_index is None else (name, map_index) for name in task_ids or ()] or None,
        "start_date": read_date(start_date),
        "end_date": read_date(end_date),
        "include_upstream": upstream,
        "include_downstream": downstream,
        "include_past": past,
        "include_future": future,
        "recursive": recursive,
        "only_failed": only_failed,
        "only_running": only_running,
        "run_on_latest_version": latest,
        "resume": resume,
        "note": note,
    }
    api = client(url)
    dag_ids = _matching_dags(api, dag_id) if dag_regex else [dag_id]
    run_ids = {name: run and find_run(api, name, run).dag_run_id for name in dag_ids}

    def request(dry_run: bool) -> list[ChangedInstance]:
        return [one for name in dag_ids for one in api.clear(name, dag_run_id=run_ids[name], dry_run=dry_run, **body)]

    cleared = _after_preview(request, "cleared", dry_run, yes, output)
    for name in dict.fromkeys(instance.dag_id for instance in cleared):
        if api.dag(name).is_paused:
            echo(f"The DAG is paused, so its tasks wait for: rayflow dags unpause {name}", err=True)


@app.command()
def mark(
    dag_id: DagId,
    task_id: Annotated[str, Argument(metavar="TASK_ID", help="A task or a task group.")],
    run: RunName,
    state: Mark,
    map_index: MapIndex = None,
    upstream: Upstream = False,
    downstream: Downstream = False,
    past: Past = False,
    future: Future = False,
    note: Note = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Give a task a state, and stop it if it is running. It asks first if that takes in other tasks or runs."""
    api = client(url)
    relatives = {"upstream": upstream, "downstream": downstream, "past": past, "future": future}
    body = {f"include_{name}": is_on for name, is_on in relatives.items()}
    request = partial(api.mark, dag_id, find_run(api, dag_id, run).dag_run_id, task_id, map_index, new_state=state)
    is_agreed = yes or not any(relatives.values())
    _after_preview(lambda dry: request(dry_run=dry, note=note, **body), f"marked {state}", dry_run, is_agreed, output)


@app.command()
def why(
    dag_id: DagId,
    task_id: TaskId,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="A run's id or logical date. Else the newest.")] = None,
    map_index: MapIndex = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Say what a task is waiting for."""
    api = client(url)
    if (found := find_run(api, dag_id, run) if run else next(api.runs(dag_id), None)) is None:
        hint = f" It is paused: rayflow dags unpause {dag_id}" if api.dag(dag_id).is_paused else ""
        raise NotFoundError(f"The DAG {dag_id!r} has no runs.{hint}")
    run_id = found.dag_run_id
    instances = [one for one in api.task_instances(dag_id, run_id, task_id) if map_index in (None, one.map_index)]
    if not instances:
        api.why(dag_id, run_id, task_id, read_map_index(map_index))  # It names what is missing.
    wanted = [one for one in instances if one.state not in FINISHED and one.state is not TaskState.RUNNING] or instances
    answers = [(one, api.why(dag_id, run_id, task_id, one.map_index)) for one in islice(wanted, MOST_EXPLAINED)]
    if output is Format.JSON:
        fields = ("dag_run_id", "map_index", "state")
        show([{f: getattr(one, f) for f in fields} | {"dependencies": causes} for one, causes in answers], output, ())
        return
    for one, causes in answers:
        print(f"{instance_name(task_id, one.map_index)} in {run_id}: {one.state or 'waiting'}")
        for sentence in [cause.reason for cause in causes] or [one.error or one.reason or _state_in_words(one)]:
            print(f"  {plain(sentence)}")
    if len(wanted) > len(answers):
        print(f"There are {len(wanted) - len(answers):,} more. Name one with --map-index.")


def _state_in_words(instance: TaskInstance) -> str:
    if instance.state is not TaskState.RUNNING:
        return "It waits for nothing."
    return (
        f"It has been running since {instance.start_date:%F %T} UTC. "
        "If it hangs, clear it or mark it failed: its log then shows the line that it was at."
    )


app.command("failed-deps", hidden=True)(why)


def _after_preview(
    request: Callable[[bool], list[ChangedInstance]], done: str, dry_run: bool, is_agreed: bool, output: Format
) -> list[ChangedInstance]:
    """Show what a change would do, ask, make it, and return what was changed. `request` is told whether it is a dry
    run.
    """
    found = request(True) if dry_run or not is_agreed else None
    if found and not (dry_run and output is Format.JSON):
        say(f"{_listing(found, None if dry_run else MOST_SHOWN)}\n{_summary(found, done, 'would be ')}.", output)
    if found and not dry_run:
        confirm("Go ahead?")
    changed = [] if dry_run or found == [] else request(False)
    if output is Format.JSON:
        show(found or [] if dry_run else changed, output, ())
    elif changed:
        if is_agreed:
            print(_listing(changed, MOST_SHOWN))
        print(f"{_summary(changed, done)}.")
    elif not (dry_run and found):
        print(f"No task instance is to be {done}.")
    return changed


def _listing(instances: list[ChangedInstance], most: int | None) -> str:
    shown = instances[:most]
    text = table(shown, COLUMNS)
    return f"{text}\n... and {len(instances) - len(shown):,} more" if len(shown) < len(instances) else text


def _summary(instances: list[ChangedInstance], done: str, verb: str = "") -> str:
    """Count what was asked for, and then what follows from it."""
    runs = {(instance.dag_id, instance.dag_run_id) for instance in instances}
    changes = Counter(instance.change for instance in instances)
    asked = counted(changes.pop("marked" if "marked" in changes else "cleared", 0), "task instance")
    others = "".join(f", and {number:,} {change}" for change, number in changes.items())
    return f"{asked} in {counted(len(runs), 'run')} {verb}{done}{others}"


def _matching_dags(api: "Client", pattern: str) -> list[str]:
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise InvalidError(f"The DAG regex {pattern!r} is invalid: {error}") from None
    if not (dag_ids := [dag.dag_id for dag in api.dags() if matches(dag.dag_id)]):
        raise NotFoundError(f"There is no DAG that matches {pattern!r}")
    return dag_ids
