"""One parse in progress, as the processor sees it: a thread that talks to the child until there is a result."""

import contextlib
import hashlib
import logging
import os
import re
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import msgspec
import psutil

from rayflow.model.assets import AssetSpec
from rayflow.model.dag_spec import DagSpec
from rayflow.model.errors import InvalidError, RayflowError
from rayflow.model.masking import Masker
from rayflow.model.protocol.planning import Forecast, PlannedRun, ProcessorRequest
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.operations.checks.text import check_name
from rayflow.operations.secrets.run_environments import unseal
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.processor.parsing.launcher import Launcher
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
from rayflow.settings import Settings
from rayflow.store.assets import asset_links
from rayflow.store.db.database import OUTAGES, Database
from rayflow.store.definitions import schedules
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.agent.memory.shares import SMALLEST_SHARE
from rayflow.worker.children import kill_group

log = logging.getLogger(__name__)

LONGEST_ERROR = 20_000
LONGEST_ASSET_NAME = 1500
# How long a child gets to write its stack.
STACK_DUMP_SECONDS = 0.5
MEMORY_CHECK_SECONDS = 0.1
_decode = msgspec.json.Decoder(Message).decode


@dataclass(frozen=True)
class Change:
    """How one snapshot differs from the last."""

    paths: frozenset[str]
    # The paths among them that appeared or went away.
    moved: frozenset[str]


@dataclass
class Reads:
    """What a parse took from its snapshot."""

    files: set[str]
    folders: set[str] = field(default_factory=set)
    # The names of files that it would use if they appeared.
    sought: set[str] = field(default_factory=set)
    # The file raised, so any new file may be the one that it lacked.
    failed: bool = False
    # What else it used. Only another parse can find a change there.
    store: bool = False
    outside: bool = False

    def affected_by(self, change: Change) -> bool:
        if not change.paths.isdisjoint(tuple(self.files)):
            return True
        prefixes = tuple(f"{folder}/" for folder in tuple(self.folders))
        return any(
            self.failed or path.startswith(prefixes) or path.rpartition("/")[2] in self.sought for path in change.moved
        )


@dataclass(frozen=True)
class Result:
    dags: list[DagSpec]
    error: str | None
    # A digest of the variables and connections that were read.
    answers: bytes = b""
    used_outside: bool = False
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    planned: list[PlannedRun] | None = None
    warnings: list[str] = field(default_factory=list)
    packages: dict[str, list[str]] = field(default_factory=dict)


class Parse:
    def __init__(
        self,
        root: Path,
        file: str,
        settings: Settings,
        secrets_store: SecretsStore,
        database: Database,
        request: ProcessorRequest | None = None,
    ) -> None:
        self.root = root
        self.file = file
        self.reads = Reads({file})
        self.started = time.monotonic()
        # None if the parse was cut short by something that is not the file's fault.
        self.result: Result | None = None
        # Snapshots that came while it ran.
        self.missed: list[Change] = []
        self._timeout, self._most_memory = settings.core.dagbag_import_timeout, settings.dag_processor.max_parse_mib
        self._next_memory_check = 0.0
        self._secrets_store = secrets_store
        self._database = database
        self._request = request
        self._pid: int | None = None
        self._masker = Masker()
        self._answers = hashlib.sha256()
        self._resources = contextlib.ExitStack()

    def start(self, launcher: Launcher, on_end: Callable[["Parse"], None]) -> None:
        (self._pipe, their_pipe), (self._control, their_control) = Pipe(), Pipe()
        self._trace = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._resources.enter_context(self._pipe)
        self._resources.enter_context(self._control)
        # A second handle on the control pipe lets `release` shut it without racing the thread that closes the first.
        self._control_copy = socket.socket(fileno=os.dup(self._control.fileno()))
        with their_pipe, their_control:
            launcher.launch([their_pipe.fileno(), self._trace.fileno(), their_control.fileno()])
        threading.Thread(target=self._run, args=[on_end], name=f"parse-{self.file}", daemon=True).start()

    def release(self) -> None:
        """Let go of the child, which ends it if it is still running."""
        with self._control_copy, contextlib.suppress(OSError):
            self._control_copy.shutdown(socket.SHUT_WR)

    def is_asleep(self) -> bool:
        try:
            return self._pid is not None and psutil.Process(self._pid).status() != psutil.STATUS_RUNNING
        except psutil.Error:
            return True

    def _run(self, on_end: Callable[["Parse"], None]) -> None:
        try:
            with self._resources:
                loaded = self._await_result()
            error_text = loaded.error and self._tidy(loaded.error)
            self.result = Result(
                loaded.dags,
                error_text,
                self._answers.digest(),
                self.reads.outside,
                loaded.forecasts,
                loaded.planned,
                loaded.warnings,
                loaded.packages,
            )
        except (EOFError, OSError):  # The parse was cancelled, or the fork server died and cannot end the child.
            if self._pid is not None:
                kill_group(self._pid)
        except OUTAGES as error:
            log.debug("The parse of %s met a database outage: %s", self.file, error)
        finally:
            on_end(self)

    def _await_result(self) -> Loaded:
        try:
            env = unseal(self._secrets_store, self._request.env if self._request else None)
        except RayflowError as error:
            return Loaded([], str(error))
        for value in env.values():
            self._masker.add(value)
        self._pipe.send_bytes(msgspec.json.encode(Job(str(self.root), self.file, self._request, env)))
        self._pid = int(self._control.recv_bytes())
        self.started = time.monotonic()
        self._next_memory_check = self.started + MEMORY_CHECK_SECONDS
        sources: list[Connection] = [self._pipe, self._control]
        while (left := self.started + self._timeout - time.monotonic()) > 0:
            ready = wait(sources, min(left, MEMORY_CHECK_SECONDS))
            if excess := self._excess_of_memory(self._pid):
                return self._give_up(self._pid, excess)
            if not ready:
                continue
            if self._pipe not in ready:
                return self._died(_describe_exit(int(self._control.recv_bytes())))
            try:
                if loaded := self._on_message(_decode(self._pipe.recv_bytes())):
                    return loaded
            except (EOFError, OSError):
                sources = [self._control]
            except (msgspec.DecodeError, InvalidError) as error:
                return Loaded([], f"A DAG in {self.file} cannot be stored: {error}")
        advice = "Move slow work into a task, or raise [core] dagbag_import_timeout"
        return self._give_up(self._pid, f"timed out after {self._timeout:g} s. {advice}")

    def _excess_of_memory(self, pid: int) -> str | None:
        if time.monotonic() < self._next_memory_check:
            return None
        self._next_memory_check = time.monotonic() + MEMORY_CHECK_SECONDS
        with contextlib.suppress(psutil.Error):
            memory = psutil.Process(pid).memory_info()
            if (held := memory.rss - memory.shared) > self._most_memory << 20:
                advice = "Move large work into a task, or raise [dag_processor] max_parse_mib"
                return f"took more than {self._most_memory:,} MiB of memory. {advice}"
            if held > SMALLEST_SHARE and NodeMemory().level().room <= 0:
                return f"took {held >> 20:,} MiB of memory, and the machine has no more"
        return None

    def _give_up(self, pid: int, why: str) -> Loaded:
        os.kill(pid, signal.SIGUSR1)
        self._control.poll(STACK_DUMP_SECONDS)
        return self._died(why)

    def _on_message(self, message: Message) -> Loaded | None:
        match message:
            case Loaded():
                self.reads.failed, self.reads.sought = message.error is not None, message.sought
                for spec in message.dags:
                    _check_storable(spec)
                return message
            case PathRead():
                (self.reads.folders if message.is_folder else self.reads.files).add(message.path)
            case UsedOutside():
                self.reads.outside = True
            case MaskSecret():
                self._masker.add(message.secret)
            case GetLastInterval():
                with self._database.read() as conn:
                    self._pipe.send_bytes(msgspec.json.encode(schedules.last_interval(conn, message.dag_id)))
            case RuntimeCall():
                self.reads.store = True
                answer = msgspec.json.encode(self._answer(message))
                self._answers.update(answer)
                self._pipe.send_bytes(answer)
        return None

    def _answer(self, call: RuntimeCall) -> RuntimeReply:
        value: str | ConnectionRecord | None = None
        try:
            match call.method:
                case "get_variable":
                    value = self._secrets_store.get_variable(call.key)
                case "get_connection":
                    value = self._secrets_store.get_connection(call.key)
                    if value and value.password:
                        self._masker.add(value.password)
                case "set_variable":
                    self._secrets_store.set_variable(call.key, call.value, call.description)
                case "delete_variable":
                    self._secrets_store.delete_variable(call.key)
        except RayflowError as error:
            return RuntimeReply(error=str(error))
        return RuntimeReply(value)

    def _died(self, how: str) -> Loaded:
        self._trace.seek(0)
        written = self._trace.read().decode(errors="replace")
        if written.startswith("Traceback"):  # Rayflow's own code in the child raised.
            return Loaded([], written)
        stack = "".join(_frames_in(self.root, written))
        heading = "Traceback (most recent call last):\n" if stack else ""
        return Loaded([], f"{heading}{stack}Importing {self.file} {how}.")

    def _tidy(self, error: str) -> str:
        error = self._masker.mask(error).replace(f"{self.root}/", "").replace("\0", "\\0")
        half = LONGEST_ERROR // 2
        return error if len(error) <= LONGEST_ERROR else f"{error[:half]}\n...\n{error[-half:]}"


def _check_storable(spec: DagSpec) -> None:
    """Refuse a DAG that the database would. Results are saved together, so it would hold back every file's."""
    header = spec.header
    check_name("a DAG id", header.dag_id)
    for what, names in (("a tag", header.tags), ("an owner", header.owners)):
        for name in filter(None, names):
            check_name(f"{what} of {header.dag_id!r}", name)
    for task in spec.tasks:
        check_name(f"a task id of {header.dag_id!r}", task.task_id)
    for _, _, used in asset_links.uses_in(spec):
        # Longer ones do not fit into an index.
        for text in (used.name, used.uri) if isinstance(used, AssetSpec) else (used.value,):
            if len(text.encode()) > LONGEST_ASSET_NAME:
                raise InvalidError(f"The asset {text!r:.80} has a name or URI of more than {LONGEST_ASSET_NAME} bytes")


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"ended the process with exit code {code}"
    return f"ended the process with signal {-code} ({signal.strsignal(-code)})"


def _frames_in(root: Path, dumps: str) -> Iterable[str]:
    """The bundle's frames in the last stack that `faulthandler` wrote, outermost first and with their source."""
    last = dumps.rpartition("(most recent call first):")[2]
    for escaped, line, function in reversed(re.findall(r'File "(.*)", line (\d+) in (.*)', last)):
        path = Path(escaped.encode().decode("unicode_escape", errors="replace"))
        if path.is_relative_to(root) and path.is_file():
            source = b"".join(path.read_bytes().splitlines()[int(line) - 1 : int(line)]).decode(errors="replace")
            yield f'  File "{path}", line {line}, in {function}\n    {source.strip()}\n'
