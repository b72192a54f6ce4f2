"""Checking that a request's body is JSON that is safe to parse."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException

DEEPEST_JSON = 64
# Once parsed, each takes up to 80 bytes, for as few as 3 in the body.
MOST_VALUES = 1_000_000
COUNTED_AT_ONCE = 64 << 10


def check_json(body: bytes) -> None:
    """Refuse a body that is too large, too deep or not strictly JSON.

    The parser behind it lets NaN, infinities and lone surrogates through.
    """
    if len(body) > MOST_VALUES and _count_values(body) > MOST_VALUES:
        raise HTTPException(413, f"The body has more than {MOST_VALUES:,} JSON values")
    too_deep = HTTPException(422, f"The body is nested more than {DEEPEST_JSON} levels deep")
    try:
        level: list[Any] = [msgspec.json.decode(body)]
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HTTPException(422, f"The body is not valid JSON: {error}") from None
    for _ in range(DEEPEST_JSON + 1):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for children in containers for child in children]):
            return
    raise too_deep


def _count_values(body: bytes) -> int:
    """Count a body's values and names roughly, without building any. Stop once they are too many."""
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    count = open_quotes = 0
    for start in range(0, len(plain), COUNTED_AT_ONCE):
        parts = plain[start : start + COUNTED_AT_ONCE].split(b'"')
        between = b"".join(parts[open_quotes::2])
        open_quotes = (open_quotes + len(parts) - 1) % 2
        if (count := count + sum(map(between.count, (b",", b":", b"[", b"{")))) > MOST_VALUES:
            break
    return count
