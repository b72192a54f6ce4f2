"""Paths into the author's checkout, such as `Path(__file__).parent / "outputs"` in a script's variables.

Pickled as they are, they would have tasks read and write the checkout on one machine, and find nothing on another.
"""

import linecache
import re
from collections.abc import Container, Iterable
from pathlib import Path

from rayflow.bundles.projects import in_environment, snapshot_name


class Relocation:
    def __init__(self, spelled: Path, shipped: Container[str], scripts: Iterable[str]) -> None:
        """`shipped` has the snapshot's files. A path that one of the `scripts` spells out in full means that place."""
        self._root, self._shipped = spelled.resolve(), shipped
        self._spellings = sorted({str(spelled), str(self._root)}, key=len, reverse=True)
        self._pattern = re.compile(
            rf"""(?<![\w./~-])(?:{"|".join(map(re.escape, self._spellings))})(?=(/[^\s'":;,]*|(?![\w.+@-])))"""
        )
        source = "".join(line for script in scripts for line in linecache.getlines(script))
        self._spelled_out = {rest for rest in self._pattern.findall(source) if rest.strip("/")}

    def concerns(self, text: str) -> bool:
        return self._spellings[0] in text or self._spellings[-1] in text

    def split(self, text: str) -> list[str]:
        """The pieces between which the project's folder belongs."""
        pieces, start = [], 0
        for found in self._pattern.finditer(text):
            if self._moves(found[1]):
                pieces.append(text[start : found.start()])
                start = found.end()
        return [*pieces, text[start:]]

    def _moves(self, rest: str) -> bool:
        path = self._root / rest.lstrip("/")
        if snapshot_name(path, self._root) in self._shipped:
            return True
        is_spelled_out = any(f"{rest}/".startswith(f"{other.rstrip('/')}/") for other in self._spelled_out)
        return not (is_spelled_out or in_environment(path, self._root))
