"""Paths that a submitted script refers to, and whose files stayed on its author's machine."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rayflow.model.errors import NotFoundError

# These find nothing in a folder that does not exist, and do not say so.
SEARCHES = frozenset({"glob.glob", "os.walk", "pathlib.Path.glob", "pathlib.Path.rglob"})


def refuse_searches_in(project: Path, unshipped: Sequence[str]) -> None:
    """Fail a search in a folder that was not shipped, until the task has made that folder, as for its outputs."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in SEARCHES:
            return
        place = Path(os.fsdecode(arguments[0]), arguments[1] if event.startswith("pathlib") else "").resolve()
        for name in unshipped:
            if place.is_relative_to(folder := (project / name).resolve()) and not folder.exists():
                raise NotFoundError(
                    f"The task looks for files in {name}, which was not shipped with its project. "
                    "Name it with Dir or in include or, if it is for outputs, have the task make it first."
                )

    if unshipped:
        sys.addaudithook(audit)
