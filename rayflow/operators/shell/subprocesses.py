"""Running a command for a task."""

import logging
import os
import subprocess
import tempfile
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rayflow.sdk.exceptions import AirflowException, AirflowSkipException
from rayflow.sdk.runtime import running

log = logging.getLogger("rayflow.command")

SECONDS_TO_STOP = 3


class SubprocessResult(NamedTuple):
    exit_code: int
    # The last line.
    output: str


@contextmanager
def folder_for_commands() -> Iterator[str]:
    """Yield a project's working folder or, for a DAG folder, an empty one, which Airflow's commands expect."""
    if running and (folder := running[-1].runtime.working_folder()).is_project:
        yield str(folder.path)
    else:
        with tempfile.TemporaryDirectory(prefix="rayflow-") as empty:
            yield empty


def project_path() -> dict[str, str]:
    """Return a PYTHONPATH for a command that inherits none, lest it import an installed copy of the project."""
    paths = running[-1].runtime.working_folder().import_paths if running else ()
    return {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}


def run_logged(
    command: Sequence[str], env: Mapping[str, str] | None, cwd: str | None, encoding: str
) -> SubprocessResult:
    """Run a command, and log its output as it comes. It stays in the worker's process group, to die with it."""
    line = ""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, cwd=cwd
    ) as process:
        try:
            for raw in process.stdout or ():
                line = raw.decode(encoding, "backslashreplace").rstrip()
                log.info("%s", line)
            return SubprocessResult(process.wait(), line)
        except BaseException:
            _stop(process.pid)
            raise


def run_command(
    what: str,
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    encoding: str = "utf-8",
    skip_on_exit_code: int | Container[int] | None = None,
) -> str:
    """Return the last line of its output, or end the task as its exit code says."""
    code, line = run_logged(command, env, cwd, encoding)
    if code in ((skip_on_exit_code,) if isinstance(skip_on_exit_code, int) else skip_on_exit_code or ()):
        raise AirflowSkipException(f"{what} exited with code {code}")
    if code:
        ending = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
        raise AirflowException(f"{what} {ending}" + (f". Its last line was: {line}" if 0 < len(line) < 300 else ""))
    return line


def _stop(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        tree = [root, *root.children(recursive=True)]
        for process in tree:
            with suppress(psutil.Error):
                process.terminate()
        with suppress(psutil.TimeoutExpired):
            root.wait(SECONDS_TO_STOP)
        for process in tree:
            with suppress(psutil.Error):
                process.kill()
