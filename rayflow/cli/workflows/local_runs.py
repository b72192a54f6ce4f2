"""Commands that run DAG code in this process, and record nothing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from rayflow.cli.options import (
    Conf,
    DagId,
    MapIndex,
    TaskId,
    Url,
    client,
    find_run,
    read_conf,
    read_date,
    read_map_index,
)
from rayflow.model.errors import NotFoundError
from rayflow.model.states import RunState, TaskState
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.sdk.definitions.dag import DAG

When = Annotated[str | None, Argument(metavar="[RUN]", help="A logical date, or a run whose values it may read.")]
Place = Annotated[
    Path | None,
    Option("--dagfile-path", "-f", "--subdir", "-S", help="A file or folder. Else the DAG folder.", exists=True),
]
Resume = Annotated[
    str | None,
    Option(metavar="[RUN_ID]", help="Take over what succeeded and has not changed in a run. Else the file's newest."),
]


class RunCommand(TyperCommand):
    """Lets `--resume` stand with or without a value, which Typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for position, argument in enumerate(args):
            following = args[position + 1] if args[position + 1 :] else "-"
            if argument == "--resume" and (following.startswith("-") or following.endswith(".py")):
                args[position] = "--resume="
        return super().parse_args(ctx, args)


def test_dag(
    dag_id: DagId,
    date: Annotated[str | None, Argument(metavar="[DATE]", help="The logical date. Else now.")] = None,
    conf: Conf = None,
    place: Place = None,
) -> None:
    """Run a DAG once in this process. Exits with 1 if the run fails."""
    values, moment = read_conf(conf), read_date(date)
    run = _load(dag_id, place).test(execution_date=moment, run_conf=values)
    raise Exit(int(run.state is not RunState.SUCCESS))


def test_task(
    dag_id: DagId,
    task_id: TaskId,
    when: When = None,
    params: Annotated[str | None, Option("--task-params", "-t", metavar="JSON", help="Params to override.")] = None,
    map_index: MapIndex = None,
    dry_run: Annotated[bool, Option("--dry-run", "-n", help="Only render its templates.")] = False,
    place: Place = None,
) -> None:
    """Run one task in this process, whatever its upstream tasks have done. Exits with 1 if it fails."""
    from rayflow.inprocess.single import run_task

    conf, index = read_conf(params, "--task-params"), read_map_index(map_index)
    outcome, fields = run_task(_load(dag_id, place), task_id, when, read_date, conf, index, only_render=dry_run)
    if dry_run:
        for name, value in fields.items():
            print(f"# {name}\n{value}\n")
    raise Exit(int(outcome.state is TaskState.FAILED))


def debug_task(
    dag_id: DagId,
    task_id: TaskId,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="A run's id or logical date. Else the newest.")] = None,
    map_index: MapIndex = None,
    place: Annotated[
        Path | None,
        Option("--file", "--dagfile-path", "-f", help="The local file, or a folder to look in.", exists=True),
    ] = None,
    url: Url = None,
) -> None:
    """Run a run's task here, with its inputs and the local code, and open pdb if it fails. It stores nothing."""
    from rayflow.inprocess import debug

    api = client(url)
    if (found := find_run(api, dag_id, run) if run else next(api.runs(dag_id), None)) is None:
        raise NotFoundError(f"The DAG {dag_id!r} has no runs")
    outcome = debug.debug_task(api, found, task_id, map_index, place, is_local=not url)
    raise Exit(int(outcome.state is TaskState.FAILED))


def render(dag_id: DagId, task_id: TaskId, when: When = None, map_index: MapIndex = None, place: Place = None) -> None:
    """Print a task's templated fields as it would get them."""
    test_task(dag_id, task_id, when, None, map_index, True, place)


def _load(dag_id: str, place: Path | None) -> "DAG":
    from rayflow.bundles.configured import configured_bundles, folders_of
    from rayflow.bundles.loading.dagbag import DagBag
    from rayflow.bundles.loading.local_folders import FolderScope, dag_folder_of
    from rayflow.operations.dags.airflow_releases import local_reading

    origins = (origin for origin in configured_bundles(settings()).values() if not origin.is_git)
    folders = [place] if place else [folders_of(origin, settings())["dags"] for origin in origins]
    errors: dict[str, str] = {}
    for folder in filter(Path.exists, folders):
        bag = DagBag(folder, collect_dags=False)
        base = dag_folder_of(folder)
        bag.readings[base] = local_reading(settings(), base)
        # Files that name the DAG come first, which spares loading the others.
        likely = (
            file for file in sorted(folder.rglob("*.py")) if file.is_file() and dag_id.encode() in file.read_bytes()
        )
        dag_files = {base / file for file in FolderScope(base, bag.readings[base]).discover(folder).files}
        for source in (*(file for file in likely if file.absolute() in dag_files), folder):
            bag.collect_dags(source)
            if dag_id in bag.dags:
                return bag.dags[dag_id]
        errors |= bag.import_errors
    why = "".join(f"\n== {file}\n{error}" for file, error in errors.items())
    raise NotFoundError(f"There is no DAG {dag_id!r} in {', '.join(map(str, folders))}{why}")
