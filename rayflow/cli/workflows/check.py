"""`rayflow dags check`: whether DAG files load, and when their DAGs would run."""

import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import typer

from rayflow.bundles.loading.code_scope import ParsedFile, parse_file
from rayflow.bundles.loading.local_folders import FolderScope, dag_folder_of
from rayflow.cli.airflow_setup import linked_project, review
from rayflow.model.bundles import Review
from rayflow.model.dag_spec import DagSpec
from rayflow.model.phrases import counted
from rayflow.model.protocol.planning import NextRuns, PlannedRun
from rayflow.operations.dags.airflow_releases import local_reading
from rayflow.sdk.definitions.dag import DAG
from rayflow.settings import settings
from rayflow.timetables.planner import Planner

DIALECTS = {None: "Rayflow", 2: "Airflow 2", 3: "Airflow 3"}
RUNS_SHOWN = 3


@dataclass
class Checked(ParsedFile):
    next_runs: dict[str, list[PlannedRun]] = field(default_factory=dict)


def check_files(path: Path, timeout: float | None) -> bool:
    """Print the report, and return whether every file loads and the settings can be used."""
    folder = dag_folder_of(path)
    reading = local_reading(settings(), folder)
    found = FolderScope(folder, reading).discover(path)
    failures = len(found.problems)
    _report_setup(setup := review(folder))
    for file, problem in found.problems.items():
        _report(file, Checked(error=problem))
    files_by_dag: dict[str, str] = {}
    with linked_project(folder, reading) as root:
        for file in found.files:
            parsed = _parse_apart(root, f"dags/{file}", timeout or settings().core.dagbag_import_timeout)
            for dag_id in (dag.header.dag_id for dag in parsed.dags):
                if files_by_dag.setdefault(dag_id, file) != file:
                    parsed = Checked(error=f"The DAG id {dag_id!r} is also used in {files_by_dag[dag_id]}")
            if parsed.error is not None:
                failures += 1
            _report(file, parsed)
    total = len(found.files) + len(found.problems)
    typer.echo(f"\n{total - failures} of {total} files load, with {counted(len(files_by_dag), 'DAG')}.")
    return not (failures or setup.errors)


def _parse_apart(root: Path, file: str, timeout: float) -> Checked:
    """Parse a file in a process of its own, since it may hang or exit."""
    results, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_parse, args=(root, file, sender))
    child.start()
    sender.close()
    try:
        if results.poll(timeout):
            parsed: Checked = results.recv()
            return parsed
        return Checked(error=f"It was still loading after {timeout:g} s. Move slow work into a task.")
    except EOFError:
        child.join(1)
        return Checked(error=f"It ended the process that was loading it, with status {child.exitcode}.")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid or 0, signal.SIGKILL)
        child.kill()
        child.join()
        results.close()


def _parse(root: Path, file: str, results: Connection) -> None:
    # A group of its own, so that whatever the file starts can be ended with it.
    os.setsid()
    # What the file prints is not part of the report.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    next_runs = {}

    def plan(dag: DAG, spec: DagSpec) -> None:
        next_runs[dag.dag_id] = Planner(spec.header, dag.timetable).answer(NextRuns(None, RUNS_SHOWN))

    parsed = parse_file(root, file, visit=plan)
    results.send(Checked(**vars(parsed), next_runs=next_runs))


def _report_setup(setup: Review) -> None:
    lines = [*setup.errors, *(f"warning: {warning}" for warning in setup.warnings)]
    if lines:
        result = typer.style("FAILED", fg="red") if setup.errors else typer.style("ok", fg="green")
        typer.echo("\n".join([f"{result} settings and plugins", *lines]).replace("\n", "\n    "))


def _report(file: str, parsed: Checked) -> None:
    result = typer.style("FAILED", fg="red") if parsed.error else typer.style("ok", fg="green")
    lines = [*(parsed.error or "").splitlines(), *(f"warning: {warning}" for warning in parsed.warnings)]
    lines += [line for dag in parsed.dags for line in _describe(dag, parsed.next_runs[dag.header.dag_id])]
    typer.echo(
        "\n    ".join([f"{result} {file}", *(lines or ["It defines no DAG. A function under @dag has to be called."])])
    )


def _describe(dag: DagSpec, runs: list[PlannedRun]) -> list[str]:
    header, schedule = dag.header, dag.header.schedule
    if header.undecided:
        return [f"{header.dag_id}: {counted(len(dag.tasks), 'task')}", f"  warning: {header.undecided}"]
    lines = [f"{header.dag_id}: {counted(len(dag.tasks), 'task')}, {DIALECTS[header.airflow_version]} defaults"]
    if schedule.summary is None:
        return [*lines, "  runs only when triggered"]
    catchup = "on" if schedule.catchup else "off"
    lines.append(f"  {schedule.summary} ({schedule.timetable.kind}, {schedule.timezone}), catch-up {catchup}")
    for run in runs:
        start, end = run.interval
        covers = f", for {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}" if start != end else ""
        lines.append(f"  due {run.run_after:%Y-%m-%d %H:%M} UTC{covers}")
    if len(runs) < RUNS_SHOWN and schedule.summary not in ("Asset", "@continuous"):
        lines.append("  no further runs")
    return lines
