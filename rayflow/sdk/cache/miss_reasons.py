"""Saying which part of a task's key differs from that of its latest result."""

from collections.abc import Mapping

from rayflow.sdk.cache.entries import KeyParts, escape, salted, unescape
from rayflow.sdk.cache.keys import PRESENCE, Key

MOST_NAMED = 3


def explaining_parts(key: Key, read_at_import: Mapping[str, str]) -> dict[str, str]:
    """Return the key's parts, after the files and the globals that a change in them may come from."""
    return {**read_at_import, **{label: digest.hex() for label, digest in key.fingerprint.globals.items()}, **key.parts}


def how_key_differs(key: Key, read_at_import: Mapping[str, str], latest: KeyParts | None) -> str:
    if latest is None:
        return "it has no earlier result."

    def differs(label: str, state: str) -> bool:
        now = salted(latest.salt, state)
        return latest.digests.get(escape(label), None if label in key.parts else now) != now

    changed = [label for label, state in explaining_parts(key, {}).items() if differs(label, state)]
    optional = (unescape(label) for label in latest.digests if label.startswith(("its argument ", PRESENCE)))
    changed += [label for label in optional if label not in key.parts]
    if not changed:
        return "no result is kept for its code and arguments as they are now."
    # Which files it names follows from its code and its arguments.
    changed = [label for label in changed if not label.startswith(PRESENCE)] or changed
    # A global that has changed also changes the functions that refer to it, which come after it, and so the code.
    found = [label for label in changed if label in key.fingerprint.globals]
    if found:
        changed = [label for label in changed if label not in (*found[1:], "its code")]
    reason = f"{_have_changed(changed)} since {latest.origin}."
    if files := [file for file, state in read_at_import.items() if differs(file, state) and file not in changed]:
        reason += f" Of the files that are read at import, {_have_changed(files)}."
    return reason


def _have_changed(subjects: list[str]) -> str:
    return f"{' and '.join(subjects[:MOST_NAMED])} {'have' if subjects[1:] else 'has'} changed"
