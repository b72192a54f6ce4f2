"""What an attempt leaves in its row, so that a run which resumes its run can tell whether to take its result over."""

import os
from collections.abc import Iterable
from functools import lru_cache
from itertools import starmap

import msgspec
from msgspec import Struct

from rayflow.model.protocol.work import Pushed
from rayflow.sdk.cache.entries import MOST_PARTS, Digests, KeyParts, escape, salted
from rayflow.sdk.cache.keys import COMMON_PARTS
from rayflow.sdk.cache.miss_reasons import Parts
from rayflow.storage.files import Storage

# A longer record goes to storage, since it travels through the scheduler.
LONGEST_INLINE = 8192
# Enough to say which part differs. Whether any does is told by the key.
PART_DIGITS = 6
VALUE_DIGITS = 16
# One for many records, so that the parts which they share are salted once.
SALT = os.urandom(8).hex()
OPTIONS = "its request, its options or where it imports from"


class Record(Struct, omit_defaults=True):
    # Why its result cannot be taken over. Such a record has nothing else.
    refusal: str = ""
    reads: list[Digests] = []
    salt: str = ""
    # Digests of its key's parts, and of its values by their keys, since a person can change those afterwards.
    parts: dict[str, str] = {}
    values: dict[str, str] = {}
    skip: tuple[str, ...] = ()
    # A place where it may have read what an earlier task wrote, which no digest has.
    unseen_source: str = ""

    @classmethod
    def of(cls, parts: Parts, reads: list[Digests], values: Iterable[Pushed], skip: Iterable[str]) -> "Record":
        explaining = list(with_options_as_one(parts).explaining().items())[-MOST_PARTS:]
        return cls(
            reads=reads,
            salt=SALT,
            parts=dict(starmap(_short_part, explaining)),
            values={escape(one.key): salted(SALT, one.data)[:VALUE_DIGITS] for one in values},
            skip=tuple(skip),
        )

    def key_parts(self, origin: str) -> KeyParts:
        return KeyParts(origin, self.salt, self.parts)

    def own_values(self, found: Iterable[Pushed]) -> tuple[Pushed, ...] | None:
        """Pick the values that the attempt produced from among those that its instance has now. None if any differs."""
        own = tuple(one for one in found if escape(one.key) in self.values)
        digests = {escape(one.key): salted(self.salt, one.data)[:VALUE_DIGITS] for one in own}
        return own if digests == self.values else None

    def to_text(self, storage: Storage, run: int, attempt_id: int) -> str:
        text = msgspec.json.encode(self)
        if len(text) <= LONGEST_INLINE:
            return text.decode()
        # Like the run's checkpoints, it is removed with the run.
        storage.write(name := f"checkpoints/{run}/records/{attempt_id}.json", [text])
        return name

    @classmethod
    def from_text(cls, storage: Storage, text: str) -> "Record":
        try:
            return msgspec.json.decode(text if text.startswith("{") else storage.read(text), type=cls)
        except (FileNotFoundError, msgspec.DecodeError):  # Another version of Rayflow may have written it.
            return cls("the record of what it read is gone")


def with_options_as_one(parts: Parts) -> Parts:
    """Merge the parts that every key has, which keeps a record short."""
    named = dict(parts.of_key)
    named[OPTIONS] = " ".join([named.pop(label, "") for label in COMMON_PARTS])
    return Parts(named, parts.globals, parts.read_at_import)


@lru_cache(maxsize=1024)
def _short_part(label: str, state: str) -> tuple[str, str]:
    return escape(label), salted(SALT, state)[:PART_DIGITS]
