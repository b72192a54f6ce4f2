"""The log of a try as one run of bytes, to open at its end, leaf through and search."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rayflow.operations.logs.tailing import Part

WINDOW_BYTES = 64 << 10
SCAN_BYTES = 4 << 20
MOST_MATCHES = 500
# Of a long line, this much is shown on either side of a match.
CONTEXT_BYTES = 300


@dataclass
class Window:
    """A part of a log, in whole lines unless one is longer than a window. Positions count bytes."""

    start: int
    end: int
    size: int
    text: str
    is_growing: bool


@dataclass
class Match:
    start: int
    text: str


@dataclass
class Matches:
    matches: list[Match]
    is_cut: bool


class WholeLog:
    """The parts of a try's log, joined. Once it is made, it needs nothing more from the database."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._parts = list(parts)
        self._size = sum(part.size for part in self._parts)
        self._is_growing = any(part.is_open for part in self._parts)

    def window(self, start: int | None, end: int | None) -> Window:
        """Read the lines from `start`, or else those before `end`, or else the last."""
        is_backwards, stop = start is None, self._size if end is None else min(end, self._size)
        first = max(stop - WINDOW_BYTES, 0) if start is None else min(start, self._size)
        piece = self._read(first, min(WINDOW_BYTES, max(stop - first, 0)))
        if is_backwards and first:
            torn = piece.find(b"\n", 0, -1) + 1
            first, piece = first + torn, piece[torn:]
        if end is None and (self._is_growing or first + len(piece) < self._size):
            piece = _whole_lines(piece, WINDOW_BYTES)
        return Window(first, first + len(piece), self._size, piece.decode(errors="replace"), self._is_growing)

    def search(self, text: str) -> Matches:
        """Find the lines that have the text, with ASCII letters in either case."""
        wanted, found, offset = text.encode().lower(), list[Match](), 0
        for piece in self.pieces():
            lowered, end = piece.lower(), 0
            while (at := lowered.find(wanted, end)) >= 0:
                if len(found) == MOST_MATCHES:
                    return Matches(found, True)
                start, end = (
                    max(piece.rfind(b"\n", 0, at) + 1, at - CONTEXT_BYTES),
                    piece.find(b"\n", at) + 1 or len(piece),
                )
                line = piece[start : min(end, at + len(wanted) + CONTEXT_BYTES)]
                found.append(Match(offset + start, line.decode(errors="replace").rstrip()))
            offset += len(piece)
        return Matches(found, False)

    def pieces(self) -> Iterator[bytes]:
        offset = 0
        while piece := self._read(offset, SCAN_BYTES):
            piece = _whole_lines(piece, SCAN_BYTES) if offset + len(piece) < self._size else piece
            if not piece:  # Its file is being replaced.
                return
            offset += len(piece)
            yield piece

    def _read(self, offset: int, limit: int) -> bytes:
        found = b""
        for part in self._parts:
            if (wanted := min(limit - len(found), part.size - offset)) > 0:
                found += (piece := part.read(offset, wanted))
                if len(piece) < wanted:
                    break
            offset = max(offset - part.size, 0)
        return found


def _whole_lines(piece: bytes, full: int) -> bytes:
    return piece[: piece.rfind(b"\n") + 1] or (piece if len(piece) == full else b"")
