"""Running git so that neither it nor a program that it starts outlives its time, its caller or this process."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rayflow.model.errors import RayflowError
from rayflow.worker.children import describe_exit

POLL_SECONDS = 0.1
# Runs its arguments, and kills its process group if its input closes first, as it does however this process dies.
GUARD = """
exec 3<&0 </dev/null
{ read -r _ <&3; kill -KILL 0; } &
"$@" 3<&-
status=$?
kill $!; wait
exit $status
"""
# A shell's exit status for a program that a signal has ended is this plus the signal's number.
SIGNALLED = 128


class GitError(RayflowError):
    """Git failed or was ended, and may have left locks and half-written files."""


def run_git(arguments: Sequence[str], environment: Mapping[str, str], seconds: float, stop: threading.Event) -> str:
    """Return what git prints."""
    command, deadline = ["sh", "-c", GUARD, "sh", "git", *arguments], time.monotonic() + seconds
    # Files and not pipes, since a shared SSH connection keeps them open after git has ended.
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        # In a session of its own it also has no terminal, at which SSH would wait for an answer.
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=out, stderr=err, start_new_session=True
        ) as guard:
            while guard.returncode is None and time.monotonic() < deadline and not stop.is_set():
                with suppress(subprocess.TimeoutExpired):
                    guard.wait(POLL_SECONDS)
            if (status := guard.returncode) != 0:
                with suppress(ProcessLookupError):
                    os.killpg(guard.pid, signal.SIGKILL)
        out.seek(0)
        err.seek(0)
        if status == 0:
            return out.read().strip()
        if status is None:
            raise GitError(f"git took more than {seconds:g} s")
        how = describe_exit(SIGNALLED - status if status > SIGNALLED else status)
        raise GitError((0 < status <= SIGNALLED and err.read().strip()) or f"git did not finish: {how}")
