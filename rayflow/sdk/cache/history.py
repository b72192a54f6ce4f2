"""What an attempt's process has read that a result may depend on. In an actor's replica it spans many attempts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from rayflow.sdk import read_notes
from rayflow.sdk.read_notes import Kind

if TYPE_CHECKING:
    from rayflow.sdk.cache.state.loaded_modules import LoadedModules

States = dict[tuple[Kind, str], str]
# These differ from one call to the next for reasons of their own.
PER_CALL = (Kind.RUN, Kind.ENVIRONMENT, Kind.MEMBER)


class Remembered(NamedTuple):
    """A part of a key that is costly to make, and stays the same for as long as its source does."""

    source: object
    make: Callable[[], object]


@dataclass
class History:
    # As they were before the first cached call.
    loaded: "LoadedModules | None" = None
    states: States = field(default_factory=dict)
    # Of each remembered part of its calls' keys: its source and its digest.
    digests: dict[str, tuple[object, str]] = field(default_factory=dict)
    # Why more may have been read than the states say, and why no result may be kept.
    unseen: str | None = None
    problem: str | None = None

    def add(self, states: States) -> None:
        for (kind, name), state in states.items():
            if self.states.get((kind, name), state) != state and kind not in PER_CALL:
                self.problem = f"the {kind} {name} has changed since an earlier call of its actor read it"
            self.states[kind, name] = state

    @contextmanager
    def unrecorded_call(self) -> Iterator[None]:
        """Serve a call that is not cached, and note that it may have read anything.

        One that is not cached is not slowed by a recording. Variables and Connections cost nothing to note.
        """
        self.unseen = "its actor has served a call that is not cached"
        read_notes.listeners.append(lambda kind, name, state: self.add({} if state is None else {(kind, name): state}))
        try:
            yield
        finally:
            read_notes.listeners.pop()


class SharesHistory:
    """Marks an operator whose attempts share state, and so depend on what the earlier ones read."""

    def _history(self) -> History:
        raise NotImplementedError
