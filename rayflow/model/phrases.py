"""Phrases that commands, pages and logs share."""

from collections.abc import Sequence


def first_few(names: Sequence[str], most: int) -> str:
    """List some names and count the rest, as in `a, b and 7 more`."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def counted(number: int, noun: str) -> str:
    """Put a number before its noun, as in `1 run` or `1,200 runs`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
