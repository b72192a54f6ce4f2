"""`rayflow run`: one run, on an installation of its own that has the real one's settings, variables and connections."""

import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rich.console import Console
from rich.live import Live

from rayflow.bundles.projects import ProjectChoice
from rayflow.model.dag_spec import DagHeader, instance_name
from rayflow.model.errors import InvalidError, NotFoundError, RayflowError
from rayflow.model.protocol.planning import PlannedRun, ProcessorRequest, TimetableQuery
from rayflow.model.protocol.ports import listen_for_api
from rayflow.model.protocol.resume import ResumeReport
from rayflow.model.protocol.work import RunRequest
from rayflow.model.states import RunState
from rayflow.operations.dags import catalog
from rayflow.operations.runs import resuming, triggering
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.processor.parsing.launcher import Launcher
from rayflow.processor.parsing.parse import Parse, Result
from rayflow.processor.recorder import Recorder
from rayflow.settings import Settings
from rayflow.standalone.kept_runs import KeptRuns, note_run
from rayflow.standalone.run_display import RunDisplay
from rayflow.standalone.snapshot import ShippedFile, ship_file
from rayflow.standalone.supervisor import COMPONENTS, Supervisor
from rayflow.storage.files import Storage
from rayflow.store import pools, secrets
from rayflow.store.coordination import triggerers
from rayflow.store.db.database import Database, existing_database
from rayflow.store.runs import live
from rayflow.store.runs import resume as resume_store

REFRESH_SECONDS = 0.1


def run_file(
    settings: Settings,
    file: Path,
    dag_id: str | None,
    conf: dict[str, Any] | None,
    logical_date: datetime | None,
    project: ProjectChoice = None,
    resume: str | None = None,
) -> int:
    """Run one DAG of a file to its end, and return the exit status.

    `resume` is the id of an earlier run of the file, or empty for the newest.
    """
    if not file.is_file():
        raise NotFoundError(f"There is no file {file}")
    file, dags_folder = Path(os.path.abspath(file)), settings.bundle_folders["dags"]  # noqa: PTH100
    folder = dags_folder if file.is_relative_to(dags_folder) else file.parent
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    kept = KeptRuns(settings, file)
    earlier = None if resume is None else kept.find(resume, dag_id)
    with ExitStack() as stack:
        home = stack.enter_context(kept.new_home(earlier))
        source = existing_database(settings)
        os.environ.update(_throwaway_settings(settings, home, folder))
        output = stack.enter_context((home / "components.log").open("wb"))
        components = [name for name in COMPONENTS if name not in ("dag-processor", "triggerer")]
        supervisor = stack.enter_context(Supervisor(os.environ, output, components))
        if source:
            with source.read() as reader, supervisor.database.write() as conn:
                secrets.copy_secrets(reader, conn)
                pools.table.copy(reader, conn)
        supervisor.keep_running()
        code = ship_file(settings, supervisor.settings, file, project)
        parse = partial(_parse, supervisor.settings, supervisor.database, code)
        specs = {spec.header.dag_id: spec for spec in parse(None).dags}
        spec = specs[_choose(file, list(specs), earlier.dag_id if earlier else dag_id)]
        if spec.header.undecided:
            guess = f"This run has the dates of Airflow {spec.header.airflow_version}. On a server:"
            print("warning:", guess, spec.header.undecided, file=sys.stderr)
        request = RunRequest(spec.header.dag_id, conf=conf or {}, logical_date=logical_date)
        with supervisor.database.write() as conn:
            for name in specs:
                catalog.set_paused(conn, name, False)
            if earlier:
                store = SecretsStore(supervisor.database, supervisor.settings)
                request, _ = resuming.prepare(conn, store, spec, request, earlier.run_id, (), has_conf=conf is not None)

        def ask(header: DagHeader, query: TimetableQuery) -> list[PlannedRun]:
            return parse(ProcessorRequest(header.dag_id, query)).planned or []

        run = triggering.trigger_run(
            supervisor.database,
            request,
            "cli",
            date_by_default=True,
            run_type=None,
            ask=ask,
            cipher=Cipher(supervisor.settings),
            resumed_from=earlier.run_id if earlier else None,
        )
        note_run(home, run.dag_id, run.run_id)
        return int(_follow(supervisor, run.id, Path(output.name)) is not RunState.SUCCESS)


def _throwaway_settings(settings: Settings, home: Path, folder: Path) -> dict[str, str]:
    with listen_for_api(settings.api.host, 0) as listener:
        port = listener.getsockname()[1]
    return {
        "RAYFLOW_HOME": str(home),
        "RAYFLOW__CORE__DAGS_FOLDER": str(folder),
        "RAYFLOW__CORE__EXECUTION_API_SERVER_URL": f"{settings.api_url.rpartition(':')[0]}:{port}/execution",
        "RAYFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/rayflow.db",
        "RAYFLOW__API__PORT": str(port),
        # The installation's proxy does not lead to this server.
        "RAYFLOW__API__BASE_URL": "/",
        "RAYFLOW__RAY__DASHBOARD": "false",
        "RAYFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
    }


def _parse(settings: Settings, database: Database, code: ShippedFile, request: ProcessorRequest | None) -> Result:
    """Parse this file alone, and register its DAGs."""
    snapshot_id, root, file = code
    with closing(Launcher()) as launcher:
        ended: SimpleQueue[Parse] = SimpleQueue()
        parse = Parse(root, file, settings, SecretsStore(database, settings), database, request)
        parse.start(launcher, ended.put)
        ended.get().release()
    if parse.result is None or (parse.result.error and not parse.result.dags):
        raise InvalidError(parse.result.error if parse.result else f"The process that loaded {file} was killed")
    result = replace(parse.result, dags=list(map(resuming.resumable, parse.result.dags)))
    with database.write() as conn:
        Recorder(conn, snapshot_id, datetime.now(UTC), False, (), cipher=Cipher(settings)).record(
            file, result, same_inputs=False
        )
    return result


def _choose(file: Path, dag_ids: list[str], wanted: str | None) -> str:
    if wanted in dag_ids or (wanted is None and len(dag_ids) == 1):
        return wanted or dag_ids[0]
    if not dag_ids:
        raise InvalidError(f"{file} defines no DAG. A function under @dag has to be called.")
    raise InvalidError(f"Name one of the DAGs in {file}: {', '.join(dag_ids)}")


def _follow(supervisor: Supervisor, run: int, component_log: Path) -> RunState:
    console = Console(highlight=False, soft_wrap=True)
    view = RunDisplay(run, Storage(supervisor.settings.storage_url), console)
    with Live(view, console=console, transient=True, auto_refresh=False) as display:
        while True:
            if stopped := supervisor.stopped():
                raise RayflowError(f"The {stopped} has stopped:\n{component_log.read_text()[-2000:]}")
            with supervisor.database.read() as conn:
                (row,) = live.run_rows(conn, [run])
                is_busy = view.update(conn)
                if triggerers.has_unclaimed(conn):
                    supervisor.add("triggerer")
            if row.start_date and row.end_date and not is_busy:
                break
            display.refresh()
            time.sleep(REFRESH_SECONDS)
    seconds = (row.end_date - row.start_date).total_seconds()
    if row.resumed_from:
        with supervisor.database.read() as conn:
            reasons = [(instance_name(name, index), why) for name, index, why in resume_store.reasons(conn, run)]
        console.print(str(ResumeReport.of(row.resumed_from, reasons)), markup=False)
    if row.state is RunState.SUCCESS:
        console.print(f"The run's id is {row.run_id}", style="dim", markup=False)
    else:
        console.print(f"To go on once it is mended, add: --resume {row.run_id}", style="dim", markup=False)
    console.print(f"{row.dag_id}: {row.state} in {seconds:.1f} s", style="bold", markup=False)
    return row.state
