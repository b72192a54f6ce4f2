"""Saying which part of a task's key differs from that of an earlier result."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rayflow.sdk.cache.entries import Digests, KeyParts, escape, salted, unescape
from rayflow.sdk.cache.keys import PRESENCE, Key

MOST_NAMED = 3


class Parts(NamedTuple):
    """The digests of a key's parts, and of the globals and files that a change in them may come from."""

    of_key: Mapping[str, str]
    globals: Mapping[str, bytes]
    read_at_import: Mapping[str, str]

    @classmethod
    def of(cls, key: Key, read_at_import: Mapping[str, str]) -> "Parts":
        return cls(key.parts, key.fingerprint.globals, read_at_import)

    def explaining(self) -> dict[str, str]:
        return {**self.read_at_import, **{label: one.hex() for label, one in self.globals.items()}, **self.of_key}


def how_key_differs(parts: Parts, latest: KeyParts | None) -> str:
    if latest is None:
        return "it has no earlier result."

    def differs(label: str, state: str) -> bool:
        then = latest.digests.get(escape(label))
        # Digests that are kept for every attempt are cut short.
        return label in parts.of_key if then is None else not salted(latest.salt, state).startswith(then)

    own = parts._replace(read_at_import={}).explaining()
    changed = [label for label, state in own.items() if differs(label, state)]
    optional = (unescape(label) for label in latest.digests if label.startswith(("its argument ", PRESENCE)))
    changed += [label for label in optional if label not in parts.of_key]
    if not changed:
        return "no result is kept for its code and arguments as they are now."
    # Which files it names follows from its code and its arguments.
    changed = [label for label in changed if not label.startswith(PRESENCE)] or changed
    # A global that has changed also changes the functions that refer to it, which come after it, and so the code.
    found = [label for label in changed if label in parts.globals]
    if found:
        changed = [label for label in changed if label not in (*found[1:], "its code")]
    reason = f"{_have_changed(changed)} since {latest.origin}."
    if files := [file for file, state in parts.read_at_import.items() if differs(file, state) and file not in changed]:
        reason += f" Of the files that are read at import, {_have_changed(files)}."
    return reason


def unchanged(reads: Iterable[Digests]) -> str:
    """Say what has been found to be as it was."""
    rest = "the whole project" if any(one.unseen for one in reads) else "all that it read"
    return f"its code, its arguments and {rest} are unchanged"


def _have_changed(subjects: list[str]) -> str:
    return f"{' and '.join(subjects[:MOST_NAMED])} {'have' if subjects[1:] else 'has'} changed"
