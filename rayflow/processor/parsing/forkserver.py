"""The fork server that gives each parse a child.

It is a program of its own, not a fork of the processor, so neither its memory nor its environment has ever held
the database's credentials.
"""

import gc
import importlib
import os
import socket
import sys
import traceback
from multiprocessing.connection import Connection

from rayflow.processor.parsing import child
from rayflow.sdk.context.plugins import installed_targets
from rayflow.worker.forkserver import ForkServer

# What most DAG files import, directly or not.
PRELOADED = (
    "croniter",
    "jinja2",
    "pendulum",
    "rayflow.compat.dags",
    "rayflow.operators.bash",
    "rayflow.operators.decorators",
    "rayflow.operators.empty",
    "rayflow.operators.python",
    "rayflow.operators.sensors.basic",
    "rayflow.operators.sensors.temporal",
    "rayflow.sdk.serialization",
)


def _parse(pipe: Connection, trace: int) -> None:
    """Parse one file in a new child. `trace` is a file for the child's last stack."""
    try:
        # What a DAG file prints may hold secrets, and would be repeated at every parse.
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        child.parse(pipe, trace)
    except BaseException:
        os.write(trace, traceback.format_exc().encode(errors="replace"))


def main() -> None:
    for module in PRELOADED:
        importlib.import_module(module)
    installed_targets()
    # Otherwise each child's collector would walk, and so copy, every page.
    gc.freeze()
    ForkServer(socket.socket(fileno=int(sys.argv[1])), _parse).serve()


if __name__ == "__main__":
    main()
