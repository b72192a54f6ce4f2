"""Values that a setting gives by way of something else: a command's output, or a path from where Rayflow started."""

import shlex
import subprocess
from functools import cache
from pathlib import Path

from rayflow.model.errors import InvalidError
from rayflow.settings.airflow_defaults import Name
from rayflow.settings.sources import inherited

COMMAND_SECONDS = 60


@cache
def output_of(name: Name, command: str) -> str:
    """Run the command of a `_cmd` key, without a shell. No error quotes it or its output, which hold secrets."""
    subject = "The command of [{}] {}_cmd".format(*name)
    folder = next((one for one in inherited().folders if Path(one).is_dir()), None)
    try:
        ended = subprocess.run(
            shlex.split(command), cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InvalidError(f"{subject} did not end within {COMMAND_SECONDS} s") from None
    except OSError as error:
        raise InvalidError(f"{subject} cannot be started: {error.strerror}") from None
    except ValueError as error:
        raise InvalidError(f"{subject} cannot be split into words: {error}") from None
    if ended.returncode:
        raise InvalidError(f"{subject} has failed, with the exit code {ended.returncode}")
    return ended.stdout.decode(errors="replace").removesuffix("\n")


def existing_path(path: str) -> Path | None:
    """Return what a relative path names where Rayflow was started, or beside airflow.cfg, if anything.

    DAG code runs in a working folder of its own, from which the path would lead nowhere.
    """
    places = (Path(folder, path) for folder in inherited().folders)
    return next((place for place in places if _exists(place)), None)


def _exists(place: Path) -> bool:
    try:
        return place.exists()
    except OSError:  # Any text may be asked about, such as a key that is longer than a name can be.
        return False


def path_to_write(path: str) -> str:
    """Return a path from where Rayflow was started, since an attempt's working folder is removed with it."""
    return str(Path(*inherited().folders[:1], path))
