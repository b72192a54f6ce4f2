"""Paths into the author's checkout, such as `Path(__file__).parent / "outputs"` in a script's variables.

Pickled as they are, they would have tasks read and write the checkout on one machine, and find nothing on another.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from rayflow.bundles.projects import in_environment


class Relocation:
    """Finds the paths into the author's checkout that must move with the project."""

    def __init__(self, spelled: Path, is_unshipped: Callable[[Path], bool], given: str) -> None:
        """`given` is all that the author typed. A path that is there in full, and is not shipped, means that place."""
        self._root, self._is_unshipped = spelled.resolve(), is_unshipped
        # The paths that have moved away from files which did not go along.
        self.left_behind: set[Path] = set()
        self._spellings = sorted({str(spelled), str(self._root)}, key=len, reverse=True)
        self._pattern = re.compile(
            rf"""(?<![\w./~-])(?:{"|".join(map(re.escape, self._spellings))})(?=(/[^\s'":;,]*|(?![\w.+@-])))"""
        )
        self._spelled_out = set(filter(self._is_unshipped, map(self._path_of, self._pattern.findall(given))))

    def concerns(self, text: str) -> bool:
        return self._spellings[0] in text or self._spellings[-1] in text

    def split(self, text: str) -> list[str]:
        """Return the pieces between which the project's folder belongs."""
        pieces, start = [], 0
        for found in self._pattern.finditer(text):
            if self._moves(found[1]):
                pieces.append(text[start : found.start()])
                start = found.end()
        return [*pieces, text[start:]]

    def names_left_behind(self) -> list[str]:
        return sorted(str(path.relative_to(self._root)) for path in self.left_behind)

    def _path_of(self, rest: str) -> Path:
        return self._root / rest.lstrip("/")

    def _moves(self, rest: str) -> bool:
        if not self._is_unshipped(path := self._path_of(rest)):
            return True
        if not self._spelled_out.isdisjoint((path, *path.parents)) or in_environment(path, self._root):
            return False
        if os.path.lexists(path):
            self.left_behind.add(path)
        return True
