"""The cache's files in storage. `db clean` removes each by its age, and finds the values that it refers to as text."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from rayflow.model.protocol.work import Reused
from rayflow.sdk.read_notes import Kind
from rayflow.storage.files import Storage

T = TypeVar("T")
# The results that are kept under one key, each for other contents of the files and variables that the task read.
MOST_ENTRIES = 16
# Of a key's parts, only so many are kept to explain a later miss.
MOST_PARTS = 2000


class Digests(Struct):
    """The states of things, by kind and name. They may be secrets, so only salted digests are kept."""

    salt: str
    items: list[tuple[Kind, str, str]]

    @classmethod
    def of(cls, states: Mapping[tuple[Kind, str], str]) -> "Digests":
        salt = os.urandom(16).hex()
        return cls(salt, [(kind, escape(name), salted(salt, state)) for (kind, name), state in states.items()])

    @property
    def is_tied_to_run(self) -> bool:
        return any(kind is Kind.RUN for kind, _, _ in self.items)

    @property
    def unseen(self) -> str | None:
        """Why the whole project counts, if it does."""
        return next((unescape(name) for kind, name, _ in self.items if kind is Kind.PROJECT), None)


class Entry(Struct):
    result: Reused
    dependencies: Digests
    # Where the other ranks of its gang leave their dependencies as they succeed. Rank 0 may finish though they fail.
    marks: list[str]


class KeyParts(Struct):
    """What the key of a task's latest result was made of. It serves only to say why another key differs."""

    origin: str
    salt: str
    digests: dict[str, str]


def salted(salt: str, state: str) -> str:
    """Return a salted digest of a state. An empty state, that of something that does not exist, stays empty."""
    return state and hashlib.sha256(f"{salt}{state}".encode(errors="surrogatepass")).hexdigest()[:32]


def escape(name: str) -> str:
    """Make a name fit for JSON, since a file's name may be any bytes."""
    is_plain = name.isascii() and name.isprintable() and "\\" not in name
    return name if is_plain else name.encode("unicode_escape").decode()


def unescape(name: str) -> str:
    return name.encode().decode("unicode_escape")


class Entries:
    def __init__(self, storage: Storage, team: str | None) -> None:
        self._storage, self._team = storage, team

    def under(self, key: str) -> Iterator[Entry]:
        """Yield the entries of a key, the newest first."""
        return filter(None, (self._read(name, Entry) for name in self._names(key)))

    def add(self, key: str, entry: Entry) -> None:
        """Store an entry under a key, and drop the oldest past the limit.

        Of two that are added at the same moment one may be left unlisted, which costs only a miss.
        """
        self._write(name := f"cache/entries/{uuid.uuid4().hex}.json", entry)
        names = [name, *self._names(key)]
        self._write(self._key_name(key), names[:MOST_ENTRIES])
        for dropped in names[MOST_ENTRIES:]:
            self._storage.remove(dropped)

    def read_rank(self, name: str) -> Digests | None:
        return self._read(name, Digests)

    def write_rank(self, name: str, dependencies: Digests) -> None:
        self._write(name, dependencies)

    def read_parts(self, task: str) -> KeyParts | None:
        return self._read(self._parts_name(task), KeyParts)

    def write_parts(self, task: str, origin: str, parts: Mapping[str, str]) -> None:
        salt = os.urandom(16).hex()
        digests = {escape(label): salted(salt, state) for label, state in list(parts.items())[-MOST_PARTS:]}
        self._write(self._parts_name(task), KeyParts(origin, salt, digests))

    def _names(self, key: str) -> list[str]:
        return self._read(self._key_name(key), list[str]) or []

    def _read(self, name: str, shape: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self._storage.read(name), type=shape)
        except (FileNotFoundError, msgspec.DecodeError):  # Another version of Rayflow may have written it.
            return None

    def _write(self, name: str, content: object) -> None:
        self._storage.write(name, [msgspec.json.encode(content)])

    def _key_name(self, key: str) -> str:
        return f"cache/keys/{self._digest(key) if self._team else key}.json"

    def _parts_name(self, task: str) -> str:
        return f"cache/tasks/{self._digest(task)}.json"

    def _digest(self, text: str) -> str:
        """Each team has a cache of its own, since a result may hold what only that team's tasks can reach."""
        return hashlib.sha256(f"{self._team} {text}".encode() if self._team else text.encode()).hexdigest()[:40]
