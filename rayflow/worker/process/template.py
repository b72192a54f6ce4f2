"""A template: a program that imports libraries, and then does nothing but fork runners."""

import gc
import importlib
import os
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import psutil

from rayflow.sdk.execution import time_limit
from rayflow.worker.folders import TemplateFolder
from rayflow.worker.forkserver import ForkServer
from rayflow.worker.output import prepare_streams
from rayflow.worker.process.libraries import package_of
from rayflow.worker.process.library_use import INDIFFERENT
from rayflow.worker.process.messages import TemplateSpec
from rayflow.worker.process.preloading import Preloader, UnfitToFork
from rayflow.worker.process.runner import Runner

# What most attempts need of Rayflow and of Python.
ALWAYS = (
    *("asyncio", "concurrent.futures.thread", "httpcore", "httpx", "multiprocessing.reduction", "subprocess"),
    *("rayflow.compat.dags", "rayflow.sdk.blobs", "rayflow.sdk.jinja", "rayflow.sdk.macros"),
    *("rayflow.operators.bash", "rayflow.operators.empty", "rayflow.operators.sensors"),
)
IDLE_SECONDS = 300
# An import that takes longer is left to the attempts, where it can be seen and stopped.
IMPORT_SECONDS = 60


def main() -> None:
    """The folder has the spec, and standard input is the socket that requests come on."""
    folder = TemplateFolder(Path(sys.argv.pop()))
    spec = msgspec.msgpack.decode(folder.spec.read_bytes(), type=TemplateSpec)
    folder.pid.write_text(str(os.getpid()))
    requests = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    prepare_streams()
    for module in ALWAYS:
        importlib.import_module(module)
    environment, printed_before = dict(os.environ), folder.log.stat().st_size
    preloader = Preloader(spec.varying)
    for count, step in enumerate(spec.imports):
        try:
            with time_limit(IMPORT_SECONDS):
                preloader.load(step)
        except UnfitToFork as reason:
            later = () if reason.may_affect_later_imports else spec.imports[count + 1 :]
            kept = spec.imports[:count] + tuple(one for one in later if package_of(one.module) in INDIFFERENT)
            left_out = ", ".join(one.module for one in spec.imports if one not in kept)
            print(f"Attempts import {left_out} themselves, since {step.module} {reason}.", flush=True)
            folder.spec.write_bytes(msgspec.msgpack.encode(msgspec.structs.replace(spec, imports=kept)))
            _restart(requests, environment)
    preloader.finish()
    printed = folder.log.read_bytes()[printed_before:]
    # Otherwise each fork's collector would walk, and so copy, every page.
    gc.collect()
    gc.freeze()

    def run_runner(line: Connection, lifeline: int) -> None:
        os.close(lifeline)
        Runner(line, folder, preloader, printed).serve()

    ForkServer(requests, run_runner).serve(lambda: _is_unwanted(folder, spec))
    folder.retire_if_of(os.getpid())
    # The libraries' exit handlers belong to the attempts.
    os._exit(0)


def _restart(requests: socket.socket, environment: dict[str, str]) -> None:
    """Only a new interpreter is rid of an import."""
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os.dup2(requests.fileno(), 0)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.execve(sys.executable, sys.orig_argv, environment)


def _is_unwanted(folder: TemplateFolder, spec: TemplateSpec) -> bool:
    if time.time() - folder.last_used() > IDLE_SECONDS or folder.read_pid() != os.getpid():
        return True
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(spec.anchor).status() == psutil.STATUS_ZOMBIE
    return True
