"""How the SDK tells the cache what a task has asked it for. Every attempt imports this module, so it stays light."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

# Names the file in which a cached task's child processes list what they have read.
CHILD_NOTES = "AIRFLOW_CTX_CACHE_NOTES"


class Kind(StrEnum):
    """What a result can depend on."""

    # Of the project, by path from the snapshot's root: a file's contents, a folder's names, and all beneath a folder.
    FILE = "file"
    LISTING = "listing"
    TREE = "tree"
    # The whole snapshot and the installed packages. The name of each says why.
    PROJECT = "project"
    INSTALLATION = "installation"
    # The files that an import could find, a value in a module that was loaded already, and a library's version.
    MODULE = "module"
    MEMBER = "member"
    PACKAGE = "package"
    # Outside the project, by absolute path: a file's contents, its size and time, its existence, and a folder's names.
    OUTSIDE_CONTENTS = "outside contents"
    OUTSIDE_VERSION = "outside version"
    OUTSIDE_PRESENCE = "outside presence"
    OUTSIDE_LISTING = "outside listing"
    # A file or a whole folder there that the result names.
    OUTSIDE_TREE = "outside tree"
    # A `File` or a `Dir` that is not among its arguments or globals. The name is JSON: is it a folder, URL, connection.
    DATA = "data"
    VARIABLE = "variable"
    CONNECTION = "connection"
    # What `conf` answers. The name is the section and the key, with a space between them.
    SETTING = "setting"
    # An environment variable as the task found it, one as its process was given it, and the names of all of those.
    ENVIRONMENT = "environment"
    GIVEN_ENVIRONMENT = "given environment"
    ENVIRONMENT_NAMES = "environment names"
    # All those that compiled code may read unseen.
    UNSEEN_ENVIRONMENT = "unseen environment"
    RUN = "run"


listeners: list[Callable[[Kind, str, str | None], None]] = []
# The environment variables that libraries read as this process's template imported them.
read_by_template: set[str] = set()


def note(kind: Kind, name: str, state: str | None = None) -> None:
    """Tell the cache that the task has read something. Without a state, that is looked up when the task ends."""
    if listeners:
        listeners[-1](kind, name, state)
    else:
        tell_parent(kind, name)


def state_of(value: object) -> str:
    """Return the state of a Variable, a Connection or an environment variable. It is empty for one that is not set."""
    return "" if value is None else repr(value)


def tell_parent(kind: Kind, name: str) -> None:
    if file := os.environ.get(CHILD_NOTES):
        # The attempt may have ended, and its folder gone with it.
        with suppress(FileNotFoundError), Path(file).open("a") as notes:
            notes.write(json.dumps([kind, name]) + "\n")


def told_by_children(file: Path) -> list[tuple[Kind, str]]:
    try:
        lines = dict.fromkeys(file.read_text().splitlines())
    except FileNotFoundError:
        return []
    return [(Kind(kind), name) for kind, name in map(json.loads, lines)]
