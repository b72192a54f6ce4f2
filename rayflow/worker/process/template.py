"""A template: a program that imports libraries, and then does nothing but fork runners."""

import gc
import importlib
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import psutil

from rayflow.sdk.exceptions import AirflowTaskTimeout
from rayflow.sdk.timeouts import alarm
from rayflow.settings import leave_for
from rayflow.worker import children
from rayflow.worker.folders import TemplateFolder
from rayflow.worker.forkserver import ForkServer
from rayflow.worker.messages import Import, Imports, TemplateSpec
from rayflow.worker.preload.preloader import Preloader, UnfitToFork
from rayflow.worker.process.runner import Runner
from rayflow.worker.reporting.output import flush_streams, prepare_streams

# What most attempts need of Rayflow and of Python.
ALWAYS = (
    "asyncio",
    "concurrent.futures.thread",
    "httpcore",
    "httpx",
    "multiprocessing.reduction",
    "subprocess",
    "rayflow.compat.dags",
    "rayflow.sdk.values.pickles",
    "rayflow.sdk.cache.reuse",
    "rayflow.sdk.definitions.jinja",
    "rayflow.sdk.context.macros",
    "rayflow.operators.bash",
    "rayflow.operators.empty",
    "rayflow.operators.sensors.basic",
)
IDLE_SECONDS = 300
# An import that takes longer is left to the attempts, where it can be seen and stopped.
IMPORT_SECONDS = 60
# How an import ends.
KEPT, REFUSED, WROTE_FILES = 0, 1, 99


def main() -> None:
    """Run a template. Its folder has the spec, and standard input is the socket that requests come on."""
    folder = TemplateFolder(Path(sys.argv.pop()))
    spec = msgspec.msgpack.decode(folder.spec.read_bytes(), type=TemplateSpec)
    folder.pid.write_text(str(os.getpid()))
    requests = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    prepare_streams()
    leave_for(folder.working_folder)
    os.environ.pop("PWD", None)  # Each attempt has its own.
    for module in ALWAYS:
        importlib.import_module(module)
    _freeze()
    preloader = Preloader(spec.varying)
    printed = _preload(preloader, spec.imports, folder)

    def run_runner(connection: Connection, liveness_lock: int) -> None:
        os.close(liveness_lock)
        Runner(connection, folder, preloader, printed).serve()

    ForkServer(requests, run_runner).serve(lambda: _is_unwanted(folder, spec))
    folder.retire_if_of(os.getpid())
    # The libraries' exit handlers belong to the attempts.
    os._exit(0)


def _preload(preloader: Preloader, imports: Imports, folder: TemplateFolder) -> bytes:
    """Import libraries up to the first that is refused, which may prepare for the rest. Return what they printed."""
    printed = b""
    for step in imports:
        # A library's first import on a machine may write its settings or a cache, and its second only read them.
        for _ in range(2):
            log_size = folder.log.stat().st_size
            if (result := _import_in_fork(preloader, step, folder)) != WROTE_FILES:
                break
        if result != KEPT:
            break
        printed += folder.log.read_bytes()[log_size:]
        _freeze()
    preloader.finish()
    return printed


def _import_in_fork(preloader: Preloader, step: Import, folder: TemplateFolder) -> int:
    """Try an import in a fork, since it cannot be undone. If the library is fit, the fork takes this one's place."""
    parent = os.getpid()
    if pid := os.fork():
        try:
            with alarm(IMPORT_SECONDS):
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) or REFUSED
        except AirflowTaskTimeout:
            children.kill_tree(psutil.Process(pid))
            os.waitpid(pid, 0)
            print(f"Attempts import {step.module} and the rest themselves, since it takes too long.", flush=True)
            return REFUSED
    try:
        preloader.load(step)
    except UnfitToFork as reason:
        print(f"Attempts import {step.module} and the rest themselves, since it {reason}.", flush=True)
        children.kill_all(psutil.Process().children(recursive=True))
        os._exit(REFUSED)
    if changed := preloader.changed_files():
        print(f"Importing {step.module} changes {changed[0]}.", flush=True)
        os._exit(WROTE_FILES)
    flush_streams()
    if folder.read_pid() == parent:
        folder.pid.write_text(str(os.getpid()))
    os.kill(parent, signal.SIGKILL)
    return KEPT


def _freeze() -> None:
    """Hide all objects from the collector, which would otherwise walk, and so copy, every page in each fork."""
    gc.collect()
    gc.freeze()


def _is_unwanted(folder: TemplateFolder, spec: TemplateSpec) -> bool:
    if time.time() - folder.last_used() > IDLE_SECONDS or folder.read_pid() != os.getpid():
        return True
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(spec.anchor).status() == psutil.STATUS_ZOMBIE
    return True
