"""A runner: a process that serves one worker's attempts of one DAG file.

It is forked from a template, which is a fork server that has the file's libraries imported.
It runs an attempt itself only if that is proved to neither leave nor see state, so it always is what a fresh process
would be. Any other attempt gets a fork of it, which ends with the attempt, as do all its descendants.
"""

import gc
import json
import os
import pkgutil
import resource
import select
import signal
import sys
import time
import traceback
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import NoReturn

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.model.masking import Masker
from rayflow.model.protocol.work import REPLY_BYTES, Assignment, Order, Outcome
from rayflow.model.states import Cause, TaskState
from rayflow.model.value_tags import TAG
from rayflow.sdk.cache import warm_up
from rayflow.sdk.cache.proved import SharedProcess
from rayflow.sdk.cache.tracing import inotify, load_recording
from rayflow.sdk.children.calls import child_task
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.logs import attempt_log_to
from rayflow.sdk.runtime import use_runtime
from rayflow.sdk.secrets import backend_lookup, masking
from rayflow.sdk.values import encoding
from rayflow.settings import settings
from rayflow.worker import children, libraries
from rayflow.worker.folders import NodeFolder, TemplateFolder
from rayflow.worker.journal import Entry, Journal
from rayflow.worker.messages import (
    CONTEXT_PREFIX,
    Done,
    FileProfile,
    Imports,
    Loaded,
    Result,
    RunnerSpec,
    Variables,
    WatchedLoad,
    Work,
)
from rayflow.worker.preload import task_code
from rayflow.worker.preload.import_log import ImportLog
from rayflow.worker.preload.library_use import has_used_libraries
from rayflow.worker.preload.preloader import Preloader
from rayflow.worker.preload.vetting import has_one_thread
from rayflow.worker.process import subprocesses
from rayflow.worker.process.attempt import Attempts, CaptureHandler, NotBegun
from rayflow.worker.process.exiting import OwnGlobals, exit_like_a_script
from rayflow.worker.process.runtime import WorkerRuntime
from rayflow.worker.proof.bytecode import Unproved
from rayflow.worker.proof.effects import EffectProof, digest_of_variable
from rayflow.worker.proof.loading import LoadProof
from rayflow.worker.proof.tasks import has_failure_hooks, why_unproved
from rayflow.worker.reporting.output import Capture, flush_streams
from rayflow.worker.reporting.usage import KIB
from rayflow.worker.working_folders import move_to_attempt

IDLE_SECONDS = 60
MOST_PROOFS = 20_000
INOTIFY_IDLE_SECONDS = 1
# A file with fewer loads about as fast as a process forks, so its effects are not relied on.
MANY_TASKS = 50
# Imports that take less are not worth a template.
WORTHWHILE_SECONDS = 0.02
# These come by an exception that may have struck in Rayflow's own code.
INTERRUPTIONS = (Cause.TIMEOUT, Cause.STOPPED, Cause.PREEMPTED)
INTERRUPTED_OVERTIME_SECONDS = 1

decode_work = msgspec.msgpack.Decoder(Work).decode


class Runner:
    def __init__(self, connection: Connection, template: TemplateFolder, preloader: Preloader, printed: bytes) -> None:
        """`printed` is what the template's imports wrote, which belongs in each attempt's log."""
        self._connection, self._template, self._preloader, self._printed = connection, template, preloader, printed
        self._spec = spec = msgspec.msgpack.decode(connection.recv_bytes(), type=RunnerSpec)
        # A fork that kept the connection open would hide this process's death from the worker.
        os.register_at_fork(after_in_child=connection.close)
        node = NodeFolder(spec.config, spec.node_id)
        self._folder = node.worker(spec.worker_id)
        self._journal, self._capture = Journal(self._folder), Capture(self._folder)
        self._capture.redirect()
        children.be_first_to_die()
        os.environ.update(spec.variables)
        root = Path(spec.root)
        sys.argv[:] = [str(root / spec.file)]
        scope = CodeScope(root)
        scope.activate()
        subprocesses.make_importable(scope, spec.file, self._folder.stubs(os.getpid()))
        self._runtime = WorkerRuntime(spec, node, self._folder, self._journal, scope.options)
        self._runtime.token = spec.token
        use_runtime(self._runtime)
        self._attempts = Attempts(scope, self._runtime)
        self._enter_working_folder()
        if not preloader.packages.isdisjoint(scope.displaced) or preloader.would_read_working_folder():
            os._exit(0)  # The worker ends up asking a template that has no libraries.
        self._fork_pid: int | None = None
        subprocesses.handle_sigterm(self._on_sigterm)
        self._hooks = list(spec.hooks)
        self._imports = ImportLog(self._attempts.scope.modules, self._call_hooks)
        self._call_hooks()
        self._watched, self._own_globals = spec.watched, OwnGlobals(scope.modules)
        self._proved = LRUCache[tuple[str, str | None, str | None], bool](MOST_PROOFS)
        self._shared = SharedProcess()
        # Whether this process has run attempts since it was last found fit to fork.
        self._has_worked = False
        preloader.renew()

    def serve(self) -> NoReturn:
        is_useful = self._spec.mode not in ("study", "share") or self._load_for_all()
        waiting = select.poll()
        waiting.register(self._connection.fileno(), select.POLLIN)
        with suppress(EOFError, ConnectionError), attempt_log_to(CaptureHandler(self._capture)):
            while is_useful and self._await_work(waiting):
                done = self._work(decode_work(self._connection.recv_bytes()))
                self._connection.send_bytes(msgspec.msgpack.encode(done))
        children.end_own_children()
        os._exit(0)

    def _await_work(self, waiting: "select.poll") -> bool:
        if inotify.has_instance() and not waiting.poll(INOTIFY_IDLE_SECONDS * 1000):
            inotify.release_instance()
        return bool(waiting.poll(None if self._spec.mode == "replica" else IDLE_SECONDS * 1000))

    def _load_for_all(self) -> bool:
        """Load the file before any attempt, tell the worker, and return whether attempts may share that."""
        known, pid = set(sys.modules), os.getpid()
        loaded = Loaded(is_shared=False)
        # Each attempt will meet an error, and report it.
        with suppress(BaseException), self._runtime.loading_for_all():
            self._runtime.share_access(self._spec.token)
            if self._spec.mode == "study":
                loaded.profile = self._study()
            else:
                self._attempts.load(self._spec.file)
            # Only a template's libraries are known to be fit to fork.
            files = filter(None, map(libraries.file_of, sys.modules.keys() - known))
            is_own = all(libraries.is_python_or_rayflow(file) or file.startswith(self._spec.root) for file in files)
            is_proved = (loaded.profile is None or loaded.profile.is_load_proved) and not backend_lookup.has_run
            if self._watched:
                flush_streams()
                self._printed += self._capture.take()
                # It may have asked for Variables.
                self._has_worked = load_recording.may_have_read_unseen = True
            loaded.is_shared = is_proved and is_own and not self._capture.has_output()
            self._own_globals.note_shared_load()
            # Otherwise the collector would walk all the file's DAGs, again and again.
            gc.freeze()
        if os.getpid() != pid:
            os._exit(0)  # The file forked.
        self._connection.send_bytes(msgspec.msgpack.encode(loaded))
        return loaded.is_shared

    def _study(self) -> FileProfile:
        lines, effects = LoadProof(Path(self._spec.root)), EffectProof(Path(self._spec.root), self._runtime)
        with effects.watching(), lines.watching():
            dags = self._attempts.load(self._spec.file)
        profile = FileProfile(lines.why_unproved() is None)
        is_large = sum(len(dag.task_dict) for dag in dags.values()) >= MANY_TASKS
        # Only the store's Variables are read again for each attempt.
        if not profile.is_load_proved and is_large and not backend_lookup.has_run:
            with suppress(Unproved):
                effects.check(*lines.names_used())
                needs_forks = lines.why_unproved(may_read=True) is not None
                profile.is_load_proved, profile.watched = True, WatchedLoad(effects.variables, needs_forks)
        self._watched = profile.watched
        if self._imports.is_undisturbed():
            profile.load_imports, profile.variables = tuple(self._imports.imports), self._imports.variables()
            has_used = has_used_libraries(None, self._attempts.scope.modules)
            task_code.foresee_imports(dags.values(), profile, has_used_libraries=has_used)
        return profile

    def _work(self, work: Work) -> Done:
        assignment, done, size = work.assignment, Done([]), 0
        self._runtime.keep_fetched(assignment, work.fetched)
        is_replica = self._spec.mode == "replica"
        # No proof covers the installation's own code.
        extensions = assignment.run.extensions
        is_extended = extensions.policies or extensions.listens_to_tasks or settings().core.has_xcom_backend
        if not is_replica:
            # The worker may have made the folder anew.
            os.chdir(self._runtime.working_folder().path)
        for order in assignment.orders:
            if self._is_outdated():
                # A revoked attempt's token cannot read Variables, which says nothing about them.
                return Done(done.outcomes, is_outdated=not self._journal.is_revoked(order.attempt_id))
            must_fork = work.must_fork or order.callback or (self._watched and self._watched.needs_forks)
            runs_here = is_replica or (not (must_fork or is_extended) and self._is_proved(assignment, order))
            if self._attempts.was_told_to_stop or not (runs_here or self._prepare_to_fork()):
                os._exit(0)  # The worker starts another runner.
            started = time.time()
            if not (work.is_restart or self._journal.try_start(order.attempt_id, started)):
                break
            if (is_replica or not runs_here) and (order.cache or assignment.run.is_resumable):
                warm_up.before_a_recorded_attempt()
            if not runs_here:
                exit_code, peak_growth = self._fork(work, order, started)
                return Done(done.outcomes, has_unfinished_attempt=True, exit_code=exit_code, peak_growth=peak_growth)
            outcome = self._run(assignment, order, started)
            needs_fork = not is_replica and self._has_run_unproved_code(assignment, order, outcome)
            if needs_fork or outcome.cause in INTERRUPTIONS:
                self._end_process(order, Result(outcome, needs_fork=needs_fork))
            masker = self._runtime.masker
            if not is_replica:
                self._forget_attempt()
                outcome.log = self._capture.short_log(masker)
            # The worker adds a long log, and what a replica's GPUs did.
            if outcome.log is None:
                self._journal_result(order, Result(outcome))
                return Done(done.outcomes, has_unfinished_attempt=True)
            done.outcomes.append(self._journal.finish(outcome))
            if outcome.log:
                self._capture.clear()
            if masker.has_secrets:
                self._folder.secrets.unlink(missing_ok=True)
            if (size := size + len(done.outcomes[-1])) >= REPLY_BYTES:
                break
        return done

    def _is_outdated(self) -> bool:
        if not (self._watched and (known := self._watched.variables)):
            return False
        self._has_worked = True
        with suppress(Exception):  # Then the attempt loads the file itself, and reports what goes wrong.
            return any(digest_of_variable(self._runtime.get_variable(key)) != known[key] for key in known)
        return True

    def _is_proved(self, assignment: Assignment, order: Order) -> bool:
        key = assignment.run.dag_id, assignment.task_id, order.call.function if order.call else None
        if key not in self._proved:
            self._proved[key] = False
            with suppress(Exception):  # The file may not be loaded here, and what cannot be examined is unproved.
                self._proved[key] = why_unproved(self._task_of(assignment, order)) is None
        return self._proved[key]

    def _has_run_unproved_code(self, assignment: Assignment, order: Order, outcome: Outcome) -> bool:
        if encoding.has_built_objects or backend_lookup.has_run:
            return True
        return outcome.state is not TaskState.SUCCESS and has_failure_hooks(self._task_of(assignment, order))

    def _task_of(self, assignment: Assignment, order: Order) -> Task:
        """The order's task. Raises unless this process has loaded it, so that none of the author's code runs for it."""
        assert assignment.task_id is not None
        dag = self._attempts.files[self._spec.file][assignment.run.dag_id]
        if order.call is None:
            return dag.task_dict[assignment.task_id]
        # One that is sealed, spilled or pickled has a tag.
        if TAG in (text := order.call.function) or ((module := json.loads(text)[0][0]) and module not in sys.modules):
            raise Unproved("its function has to be loaded")
        return child_task(dag, assignment.task_id, text)

    def _run(self, assignment: Assignment, order: Order, started: float) -> Outcome:
        """Run an attempt in this process."""
        self._has_worked = True
        if self._spec.mode == "replica":
            self._capture.redirect()
            self._runtime.share_access(order.token)
        if self._printed:
            os.write(1, self._printed)
        with nullcontext() if self._spec.mode == "replica" else self._shared:
            outcome = self._attempts.run(assignment, order, started, None)
        flush_streams()
        return outcome

    def _forget_attempt(self) -> None:
        """Undo all that Rayflow itself has set for the attempt."""
        prefix = CONTEXT_PREFIX.encode()
        for name in [name for name in os.environb if name.startswith(prefix)]:
            del os.environb[name]
        masking.known.clear()
        self._runtime.masker = Masker()

    def _prepare_to_fork(self) -> bool:
        """Close what Rayflow's own calls have left, such as a connection, and return whether it is safe to fork."""
        if self._preloader.changed_files():
            self._template.retire_if_of(os.getppid())
            return False
        if self._has_worked:
            self._runtime.disconnect()
            self._has_worked = not has_one_thread(timeout=0.1)
        return not self._has_worked

    def _fork(self, work: Work, order: Order, started: float) -> tuple[int, int]:
        """Run an attempt in a fork. Once no descendant is left, return its exit code and how far its memory grew."""
        if (pid := os.fork()) == 0:
            try:
                self._become_attempt(work, order, started)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self._fork_pid = pid
        if self._attempts.was_told_to_stop:
            os.kill(pid, signal.SIGTERM)
        while (ended := os.wait3(0))[0] != pid:
            pass
        self._fork_pid, self._attempts.was_told_to_stop = None, False
        children.end_own_children()
        growth = (ended[2].ru_maxrss - resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) * KIB
        return os.waitstatus_to_exitcode(ended[1]), growth

    def _become_attempt(self, work: Work, order: Order, started: float) -> NoReturn:
        gc.freeze()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        os.setpgid(0, 0)
        self._journal.note_fork(order.attempt_id)
        if not order.rank:
            move_to_attempt(self._attempts.scope.root, self._folder, order.attempt_id)
            self._runtime.note_working_folder()
            self._imports.note_folder(self._enter_working_folder())
        self._preloader.renew()
        self._runtime.share_access(order.token)
        if self._printed:
            os.write(1, self._printed)
        assignment = work.assignment
        try:
            outcome = self._attempts.run(assignment, order, started, partial(self._begin_task, work.variables))
        except NotBegun:
            self._journal_result(order, Result(None))
            os._exit(0)
        shows_imports = work.variables is not None and not order.callback and order.cache != "probe"
        self._end_process(order, Result(outcome, self._imports_to_preload(assignment, order) if shows_imports else ()))

    def _enter_working_folder(self) -> Path:
        os.chdir(path := self._runtime.working_folder().path)
        os.environ["PWD"] = str(path)
        return path

    def _begin_task(self, expected: Variables | None) -> None:
        if expected is not None and not (self._imports.is_undisturbed() and self._imports.variables() == expected):
            raise NotBegun
        self._imports.begin_task(expected or ())

    def _imports_to_preload(self, assignment: Assignment, order: Order) -> Imports:
        if self._imports.seconds > WORTHWHILE_SECONDS:
            with suppress(Exception):  # The task may have left its DAG in any state.
                if order.call:
                    text = self._runtime.storage.keyring.open(order.call.function).text
                    order = replace(order, call=replace(order.call, function=text))
                if not task_code.may_configure(task_code.code_of(self._task_of(assignment, order))):
                    return tuple(self._imports.imports)
        return ()

    def _journal_result(self, order: Order, result: Result) -> None:
        self._journal.append(Entry.RESULT, order.attempt_id, msgspec.msgpack.encode(result))

    def _end_process(self, order: Order, result: Result) -> NoReturn:
        self._journal_result(order, result)
        was_interrupted = result.outcome is not None and result.outcome.cause in INTERRUPTIONS
        seconds = INTERRUPTED_OVERTIME_SECONDS if was_interrupted else settings().core.task_success_overtime
        exit_like_a_script(self._own_globals, seconds)

    def _call_hooks(self) -> None:
        for hook in [hook for hook in self._hooks if hook.library in sys.modules]:
            self._hooks.remove(hook)
            pkgutil.resolve_name(hook.function)(hook.argument, self._attempts.scope.modules)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if self._fork_pid:
            with suppress(ProcessLookupError):
                os.kill(self._fork_pid, number)
        else:
            self._attempts.on_sigterm(number, frame)
