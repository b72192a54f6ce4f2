"""Changing parts of a JSON text, while its layout and the spelling of its numbers stay as their author left them."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

_BETWEEN = re.compile(r"[\s,:]*")
_read_one = json.JSONDecoder(parse_float=str).raw_decode


def parsed(text: str) -> Any:
    """Parse JSON with exact decimals. A repeated name is a `ValueError`, since only its last value would be seen."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=Decimal)
    except InvalidOperation:
        raise ValueError("An exponent is out of range") from None


def rewritten(text: str, old: Any, new: Any) -> str:
    """The text of `new`, given that `text` was parsed as `old`."""
    pieces, done = list[str](), 0

    def visit(at: int, before: Any, after: Any) -> int:
        nonlocal done
        start = _next_token(text, at)
        is_changed = before is not after and before != after
        if is_changed and isinstance(before, dict | list) and type(before) is type(after) and len(before) == len(after):
            at = start + 1
            for parts in _paired(before, after):
                at = visit(at, *parts)
            return _next_token(text, at) + 1
        end = _read_one(text, start)[1]
        if is_changed:
            pieces.extend((text[done:start], _written(after)))
            done = end
        return end

    visit(0, old, new)
    return "".join([*pieces, text[done:]])


def _next_token(text: str, at: int) -> int:
    return match.end() if (match := _BETWEEN.match(text, at)) else at


def _paired(before: Any, after: Any) -> Iterator[tuple[Any, Any]]:
    """The parts of two collections, keys too, in the order in which the first is written."""
    if isinstance(before, list):
        yield from zip(before, after, strict=True)
        return
    for old_key, new_key in zip(before, before if before.keys() == after.keys() else after, strict=True):
        yield from ((old_key, new_key), (before[old_key], after[new_key]))


def _written(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{_written(key)}: {_written(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_written(item) for item in value)}]"
    text = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # A lone surrogate has to stay escaped.


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("A name is repeated")
    return members
