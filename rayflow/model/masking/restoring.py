"""Putting secrets back into a masked value that someone has edited, where it is certain which belongs where."""

import json
import re
from collections import Counter
from typing import Any

from rayflow.model.errors import InvalidError
from rayflow.model.masking.json_text import parsed, rewritten
from rayflow.model.masking.names import is_secret
from rayflow.model.masking.redaction import redact, secrets_in
from rayflow.model.masking.shapes import MASK, Span, find_spans, without_spans

_NOTHING: Any = object()
_WORD = re.compile(r"\w+")
# In YAML, a DSN, an INI file or JSON that does not parse.
_NAME_OR_SECTION = re.compile(r"""\b(\w+)(?:\\*["'])?[ \t]*(?:[=\]]|:(?!//))""")
_BETWEEN_VALUES = re.compile(r"""\\+n|[\s"'\\,:=@&;{}\[\]<>]""")


class UncertainMaskError(InvalidError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} has {MASK} where it is not certain which stored secret that stands for, so nothing was changed. "
            f"Type the whole secret in place of {MASK}, or leave that part as it was shown."
        )


class DamagedMaskError(InvalidError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} has stars that may be what is left of {MASK}, so nothing was changed. Leave {MASK} as it was "
            "shown, or type the whole secret in its place. If the new secret has such stars, remove the old one first."
        )


def restore(place: str, edited: Any, stored: Any = _NOTHING, shown: Any = _NOTHING, *, name: str | None = None) -> Any:
    """Put the secrets of `stored` back in place of the masks in an edited value.

    `shown` is what people see of `stored`, and `place` is what an error calls the value.
    """
    if shown is _NOTHING and stored is not _NOTHING:
        shown = redact(stored, name)
    if shown != stored:
        refuse_damaged_masks(place, edited, shown)
    return _Restorer(had_secrets=shown != stored).value(place, name, edited, stored, shown)


def refuse_masks(place: str, value: Any, name: str | None = None) -> None:
    """Refuse masks in a value that has no stored one to take secrets from."""
    restore(place, value, name=name)


def refuse_damaged_masks(place: str, edited: Any, shown: Any) -> None:
    """Refuse an edit that loses a mask and gains other stars, which has most likely been typed into the mask."""
    before, after = (Counter(_BETWEEN_VALUES.split(json.dumps(one, default=str))) for one in (shown, edited))
    lost = any(MASK in word for word in before - after)
    if lost and any(word == "*" or ("**" in word and MASK not in word) for word in after - before):
        raise DamagedMaskError(place)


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
        """Check a value that replaces no secret.

        Stars are plain text only where they cannot be what is left of a mask.
        """
        is_whole_secret = isinstance(edited, str) and is_secret(name, edited)
        if is_whole_secret and not self._had_secrets and not edited.lstrip().startswith(("{", "[")):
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
        """Restore the items of a list.

        An item has no name, so it is known only by looking exactly as one, and only one, of those shown did.
        """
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
            values = [parsed(text) for text in (edited, stored, shown)]
        except ValueError:
            return _restore_spans(place, edited, stored, shown)
        return rewritten(edited, values[0], self.value(place, None, *values))


def _restore_spans(place: str, edited: str, stored: str, shown: str) -> str:
    """Restore the secrets in plain text.

    Text that is not JSON has no structure to go by, so its secrets must be the same ones, in the same places.
    """
    secrets, masks, spans = find_spans(stored), find_spans(shown), find_spans(edited)
    if without_spans(stored, secrets) != shown or not len(secrets) == len(masks) == len(spans):
        raise UncertainMaskError(place)
    leads = zip(_leads(shown, masks), _leads(edited, spans), strict=True)
    pieces, done, is_in_place = [], 0, True
    for secret, span, (before, after) in zip(secrets, spans, leads, strict=True):
        is_in_place = is_in_place and before == after
        if MASK in (value := edited[span.start : span.end]):
            if value != MASK or not is_in_place:
                raise UncertainMaskError(place)
            pieces += [edited[done : span.start], stored[secret.start : secret.end]]
            done = span.end
    if edited.count(MASK) - len(pieces) // 2 > shown.count(MASK) - len(masks):
        raise UncertainMaskError(place)
    return "".join([*pieces, edited[done:]])


def _leads(text: str, spans: list[Span]) -> list[list[str]]:
    """The words that lead up to each secret. One that is alone cannot be another's, so names are enough for it."""
    if len(spans) == 1:
        (span,) = spans
        names = _NAME_OR_SECTION.findall(text, 0, span.label_start)
        return [names + _WORD.findall(text, span.label_start, span.start)]
    starts = [0, *(span.end for span in spans)]
    return [_WORD.findall(text, start, span.start) for start, span in zip(starts, spans, strict=False)]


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
    marked = json.loads(json.dumps(value, default=str).replace(MASK, stand_in))
    return any(secret.startswith(stand_in) or secret.endswith(stand_in) for secret in secrets_in(marked, name))


def _are(kind: type, *values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _same(edited: Any, shown: Any) -> bool:
    """Compare two values. Unlike `==`, it tells 1 from true."""
    return shown is not _NOTHING and _canonical(edited) == _canonical(shown)
