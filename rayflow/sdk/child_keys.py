"""The keys by which each attempt of a parent finds the same children again."""

import dis
import inspect
from collections import Counter
from functools import lru_cache
from types import CodeType

import msgspec

from rayflow.sdk.code_analysis import is_own_file


class _Call(msgspec.Struct, array_like=True):
    """One call, and the children that it has made."""

    # Where the author's code first made it, and within how many loops.
    place: str
    loops: int
    count: int = 0
    # The numbers of the children whose outcomes the parent has taken.
    taken: set[int] = msgspec.field(default_factory=set)


class ChildKeys:
    """A key is a call's digest, and its number among equal calls.

    A parent that goes on from a checkpoint may leave out the rounds that it has done. So a child whose outcome it had
    taken by then is given to it again only if the call cannot be a later round's.
    """

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}
        # As of the checkpoint: the calls that this attempt had yet to make, and how many differed at each place.
        self._restored: dict[str, _Call] = {}
        self._variety = Counter[str]()

    def __bool__(self) -> bool:
        return bool(self._calls or self._restored)

    def next_for(self, digest: str) -> str:
        if (call := self._calls.get(digest)) is None:
            call = self._calls[digest] = _call_from_here()
        if (before := self._restored.get(digest)) and not self._is_made_once(before, call):
            while call.count in before.taken:
                call.count += 1
        call.count += 1
        return f"{digest}-{call.count - 1}"

    def _is_made_once(self, before: _Call, now: _Call) -> bool:
        """Whether it is in no loop, or in one whose rounds have been seen to differ."""
        is_only_round = not before.loops or (before.loops == 1 and self._variety[before.place] > 1)
        return before.count == 1 and before.place == now.place and is_only_round

    def note_taken(self, key: str) -> None:
        digest, _, number = key.partition("-")
        self._calls[digest].taken.add(int(number))

    def encode(self) -> bytes:
        calls = dict(self._calls)
        for digest, before in self._restored.items():
            now = calls.get(digest, before)
            calls[digest] = _Call(before.place, before.loops, max(before.count, now.count), before.taken | now.taken)
        return msgspec.msgpack.encode(calls)

    def restore(self, encoded: bytes) -> None:
        saved = msgspec.msgpack.decode(encoded, type=dict[str, _Call])
        self._restored = {digest: call for digest, call in saved.items() if digest not in self._calls}
        self._variety = Counter(call.place for call in saved.values())


def _call_from_here() -> _Call:
    places, loops, frame = [], 0, inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_own_file(frame.f_code.co_filename):
            places.append(f"{frame.f_code.co_name}:{frame.f_lasti}")
            loops += _loops_around(frame.f_code, frame.f_lasti)
    return _Call(" ".join(places), loops)


@lru_cache(maxsize=1024)
def _loops_around(code: CodeType, offset: int) -> int:
    jumps = (one for one in dis.get_instructions(code) if "BACKWARD" in one.opname)
    return len({jump.argval for jump in jumps if jump.argval <= offset <= jump.offset})
