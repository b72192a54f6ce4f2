"""Putting secrets back into a masked value that someone has edited, where it is certain which belongs where."""

import json
from collections import Counter
from typing import Any

from rayflow.model.errors import InvalidError
from rayflow.model.masking.names import is_secret
from rayflow.model.masking.redaction import redact, secrets_in
from rayflow.model.masking.shapes import MASK, find_spans, without_spans

_NOTHING: Any = object()


class UncertainMaskError(InvalidError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} has {MASK} where it is not certain which stored secret that stands for, so nothing was changed. "
            f"Type the whole secret in place of {MASK}, or leave that part as it was shown."
        )


def restore(place: str, edited: Any, stored: Any = _NOTHING, shown: Any = _NOTHING, *, name: str | None = None) -> Any:
    """`shown` is what people see of `stored`, and `place` is what an error calls the value."""
    if shown is _NOTHING and stored is not _NOTHING:
        shown = redact(stored, name)
    return _Restorer(had_secrets=shown != stored).value(place, name, edited, stored, shown)


def refuse_masks(place: str, value: Any, name: str | None = None) -> None:
    """For a value that has no stored one to take secrets from."""
    restore(place, value, name=name)


def has_mask(value: Any) -> bool:
    return MASK in (value if isinstance(value, str) else json.dumps(value, default=str))


class _Restorer:
    def __init__(self, *, had_secrets: bool) -> None:
        self._had_secrets = had_secrets

    def value(self, place: str, name: str | None, edited: Any, stored: Any, shown: Any) -> Any:
        if not has_mask(edited):
            return edited
        if _same(edited, shown):
            return stored
        if isinstance(edited, dict) and _are(dict, stored, shown):
            return self._members(place, edited, stored, shown)
        if isinstance(edited, list) and _are(list, stored, shown):
            return self._items(place, edited, stored, shown)
        if isinstance(edited, str) and _are(str, stored, shown) and shown not in (stored, MASK):
            return self._text(place, edited, stored, shown)
        return self._new(place, name, edited)

    def _new(self, place: str, name: str | None, edited: Any) -> Any:
        """Stars are plain text only where they cannot be what is left of a mask."""
        is_whole_secret = isinstance(edited, str) and is_secret(name, edited)
        if is_whole_secret and not edited.lstrip().startswith(("{", "[")):
            is_mask = edited.strip("\"' \n").startswith(MASK) or edited.strip("\"' \n").endswith(MASK)
        else:
            is_mask = has_mask(edited) and (self._had_secrets or _has_masked_secret(edited, name))
        if is_mask:
            raise UncertainMaskError(place)
        return edited

    def _members(self, place: str, edited: dict[str, Any], stored: dict[str, Any], shown: dict[str, Any]) -> Any:
        restored = {}
        nested = {key: item for key, item in shown.items() if isinstance(item, dict | list) and has_mask(item)}
        for key, item in edited.items():
            here = f"{place}[{key!r}]"
            is_changed = key in nested and has_mask(item) and not _same(item, nested[key])
            if (MASK in key and key in shown and key not in stored) or (
                is_changed and _may_have_moved(key, edited, nested)
            ):
                raise UncertainMaskError(here)
            if key == "value" and has_mask(item) and any(edited.get(k) != shown.get(k) for k in ("name", "key")):
                raise UncertainMaskError(here)
            restored[key] = self.value(here, key, item, stored.get(key, _NOTHING), shown.get(key, _NOTHING))
        return restored

    def _items(self, place: str, edited: list[Any], stored: list[Any], shown: list[Any]) -> list[Any]:
        """An item has no name, so it is known only by looking exactly as one, and only one, of those shown did."""
        before, after = (Counter(map(_canonical, items)) for items in (shown, edited))
        originals = dict(zip(map(_canonical, shown), stored, strict=True))
        restored = []
        for index, item in enumerate(edited):
            if has_mask(item) and before[look := _canonical(item)] == after[look] == 1:
                restored.append(originals[look])
            else:
                restored.append(self._new(f"{place}[{index}]", None, item))
        return restored

    def _text(self, place: str, edited: str, stored: str, shown: str) -> str:
        try:
            parsed = [json.loads(text) for text in (edited, stored, shown)]
        except ValueError:
            return _restore_spans(place, edited, stored, shown)
        return json.dumps(self.value(place, None, *parsed), ensure_ascii=False)


def _restore_spans(place: str, edited: str, stored: str, shown: str) -> str:
    """In text that is not JSON, a secret is known by what leads up to it, if that is so for no other."""
    spans = find_spans(stored)
    secrets = {stored[span.label_start : span.start]: stored[span.start : span.end] for span in spans}
    labels = Counter(stored[span.label_start : span.start] for span in spans)
    if without_spans(stored, spans) != shown:
        raise UncertainMaskError(place)
    pieces, done, restored = [], 0, 0
    for span in find_spans(edited):
        label, value = edited[span.label_start : span.start], edited[span.start : span.end]
        if MASK in value:
            if value != MASK or labels.pop(label, 0) != 1:
                raise UncertainMaskError(place)
            pieces += [edited[done : span.start], secrets[label]]
            done, restored = span.end, restored + 1
    if edited.count(MASK) - restored > shown.count(MASK) - len(spans):
        raise UncertainMaskError(place)
    return "".join([*pieces, edited[done:]])


def _may_have_moved(key: str, edited: dict[str, Any], nested: dict[str, Any]) -> bool:
    """Whether what is now under this key could be a sibling that was given its name."""
    own = _likeness(edited[key], nested[key])
    others = {other: item for other, item in nested.items() if other != key}
    return any(other not in edited or _likeness(edited[key], item) > own for other, item in others.items())


def _likeness(one: Any, other: Any) -> int:
    if _are(dict, one, other):
        return sum(_likeness(item, other[key]) for key, item in one.items() if key in other)
    if _are(list, one, other):
        return len(set(map(_canonical, one)) & set(map(_canonical, other)))
    return int(one == other)


def _has_masked_secret(value: Any, name: str | None) -> bool:
    # A mask is not counted among the secrets that are found, so something else stands in for it.
    stand_in = "x7" * 12
    marked = json.loads(json.dumps(value).replace(MASK, stand_in))
    return any(secret.startswith(stand_in) or secret.endswith(stand_in) for secret in secrets_in(marked, name))


def _are(kind: type, *values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _same(edited: Any, shown: Any) -> bool:
    """Unlike `==`, it tells 1 from true."""
    return shown is not _NOTHING and _canonical(edited) == _canonical(shown)
