"""Phrases that messages share."""

from collections.abc import Sequence


def first_few(names: Sequence[str], most: int) -> str:
    """List some names and count the rest, as in `a, b and 7 more`."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed
