"""The life of a process that parses one file."""

import faulthandler
import os
import signal
import sys
import threading
import zoneinfo
from functools import cache
from importlib.util import source_from_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, cast

import msgspec
from msgspec.structs import replace

from rayflow.bundles.layout import read_options
from rayflow.bundles.loading import pickled_dag
from rayflow.bundles.loading.code_scope import parse_file
from rayflow.model.bundles import OPTIONS_FILE
from rayflow.model.dag_spec import LOCAL_SETTINGS, DagSpec
from rayflow.model.errors import RayflowError
from rayflow.model.protocol.planning import Span
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.processor.parsing import used_files
from rayflow.processor.parsing.messages import (
    GetLastInterval,
    Job,
    Loaded,
    MaskSecret,
    Message,
    PathRead,
    RuntimeCall,
    RuntimeReply,
    UsedOutside,
)
from rayflow.sdk.code_analysis import PACKAGE_FOLDER
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.runtime import use_runtime
from rayflow.settings import leave_for
from rayflow.timetables.planner import Planner
from rayflow.worker.children import be_first_to_die

# The processor holds all of a file's DAGs at once, in several times this much.
LARGEST_MESSAGE_MIB = 64
READING_EVENTS = ("open", "os.listdir", "os.scandir")
EXTERNAL_EVENTS = ("socket.connect", "socket.getaddrinfo", "sqlite3.connect", "subprocess.Popen", "os.system")


class ParentRuntime:
    """The runtime of a parse. It has no database, and asks the processor."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._lock = threading.RLock()

    def send(self, message: Message) -> None:
        with self._lock:
            if len(encoded := msgspec.json.encode(message)) > LARGEST_MESSAGE_MIB << 20:
                raise ValueError(f"the file's DAGs take more than {LARGEST_MESSAGE_MIB} MiB. Divide them among files")
            self._parent.send_bytes(encoded)

    def _ask(self, call: RuntimeCall) -> object:
        with self._lock:
            self.send(call)
            answer = msgspec.json.decode(self._parent.recv_bytes(), type=RuntimeReply)
        if answer.error:
            raise RayflowError(answer.error)
        return answer.value

    def last_interval(self, dag_id: str) -> Span | None:
        with self._lock:
            self.send(GetLastInterval(dag_id))
            last: Span | None = msgspec.json.decode(self._parent.recv_bytes(), type=Span | None)
        return last

    def get_variable(self, key: str) -> str | None:
        return cast(str | None, self._ask(RuntimeCall("get_variable", str(key))))

    def set_variable(self, key: str, value: str, description: str | None) -> None:
        self._ask(RuntimeCall("set_variable", str(key), value, description))

    def delete_variable(self, key: str) -> None:
        self._ask(RuntimeCall("delete_variable", str(key)))

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        return cast(ConnectionRecord | None, self._ask(RuntimeCall("get_connection", str(conn_id))))

    def hide(self, secret: str) -> None:
        self.send(MaskSecret(secret))


def parse(parent: Connection, trace: int) -> None:
    job = msgspec.json.decode(parent.recv_bytes(), type=Job)
    runtime = ParentRuntime(parent)
    use_runtime(runtime)
    be_first_to_die()
    _leave_stack_at_death(trace)
    leave_for(Path(job.root, read_options(Path(job.root)).working_folder))
    os.environ.update(job.env)
    opened = _report_reads(runtime, job.root)
    loaded, is_trial = Loaded([], None), bool(job.request and job.request.trial)
    try:
        if is_trial:
            metadata = pickled_dag.read_metadata(Path(job.root, job.file))
            loaded.warnings, loaded.packages = pickled_dag.check(metadata), metadata.task_packages
    except (RayflowError, msgspec.DecodeError) as error:
        runtime.send(Loaded([], str(error)))
        return

    def consult_timetable(dag: DAG, spec: DagSpec) -> None:
        if (is_trial or job.request is None) and spec.header.schedule.timetable.is_custom:
            last = runtime.last_interval(dag.dag_id)
            loaded.forecasts[dag.dag_id] = Planner(spec.header, dag.timetable).forecast(last)
        elif job.request and job.request.query and job.request.dag_id == dag.dag_id:
            loaded.planned = Planner(spec.header, dag.timetable).answer(job.request.query)

    digests: dict[str, str] = {}
    used = cache(lambda: used_files.UsedFiles(Path(job.root), job.file, list(opened)))

    def visit(dag: DAG, spec: DagSpec) -> None:
        if job.request is None:
            digests[dag.dag_id] = used().digest_for(dag)
            loaded.sought = used().sought
        consult_timetable(dag, spec)

    parsed = parse_file(Path(job.root), job.file, visit=visit)
    loaded.dags = [replace(spec, code_digest=digests.get(spec.header.dag_id, "")) for spec in parsed.dags]
    # Such as that a policy skips the DAG.
    loaded.warnings = [*loaded.warnings, *(() if parsed.dags else parsed.warnings)]
    loaded.sought = {*loaded.sought, f"{LOCAL_SETTINGS}.py"}
    loaded.error = parsed.error and parsed.error.encode(errors="replace").decode()
    try:
        runtime.send(loaded)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        runtime.send(Loaded([], f"A DAG in {job.file} cannot be stored: {error}"))


def _leave_stack_at_death(trace: int) -> None:
    """Have this process write its stack however it ends early. `faulthandler` can do so even inside a C call."""
    faulthandler.enable(trace, all_threads=False)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        faulthandler.register(number, trace, all_threads=False, chain=True)
    exit_now = os._exit

    def exit_with_stack(status: int) -> NoReturn:
        faulthandler.dump_traceback(trace, all_threads=False)
        exit_now(status)

    def before_kill_or_exec(event: str, _: object) -> None:
        if event in ("os.kill", "os.killpg", "os.exec"):
            faulthandler.dump_traceback(trace, all_threads=False)

    os._exit = exit_with_stack
    sys.addaudithook(before_kill_or_exec)


def _report_reads(runtime: ParentRuntime, root: str) -> list[Path]:
    """Report each read of the snapshot as it happens, so that even those of a file that hangs are known.

    Return a list that grows with each file that is opened.
    """
    opened: list[Path] = []
    seen: set[tuple[str, bool]] = set()
    pid = os.getpid()
    installed = (*sys.path, *zoneinfo.TZPATH, PACKAGE_FOLDER, root)
    used_outside = False

    def note_outside() -> None:
        nonlocal used_outside
        if not used_outside and os.getpid() == pid:
            used_outside = True
            runtime.send(UsedOutside())

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in EXTERNAL_EVENTS:
            note_outside()
        if event not in READING_EVENTS or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path, is_folder = os.path.abspath(os.fsdecode(arguments[0])), event != "open"  # noqa: PTH100
        if not path.startswith(installed):
            note_outside()
        if not path.startswith(f"{root}/") or (path, is_folder) in seen or os.getpid() != pid:
            return
        # Every import and search lists the folders on the path, which would make each file depend on all the others.
        if is_folder and (
            "importlib" in (caller := sys._getframe(1).f_code.co_filename) or caller == used_files.__file__
        ):
            return
        seen.add((path, is_folder))
        if path.endswith(f".{sys.implementation.cache_tag}.pyc") and "/__pycache__/" in path:
            path = source_from_cache(path)
        # What the options change is in the DAG itself.
        if not is_folder and path != f"{root}/{OPTIONS_FILE}":
            opened.append(Path(path))
        runtime.send(PathRead(path.removeprefix(f"{root}/").encode(errors="replace").decode(), is_folder))

    sys.addaudithook(audit)
    return opened
