"""Masking within JSON, which stays JSON. A task's value is JSON too, with tags for what only Python can read."""

import base64
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from rayflow.model.masking.json_text import parsed, rewritten
from rayflow.model.masking.names import is_plain, is_secret, is_sensitive, is_strong, looks_random
from rayflow.model.masking.shapes import MASK, may_hold_secrets
from rayflow.model.masking.text import SHORTEST_SECRET, Masker
from rayflow.model.value_tags import STORED_PATH, TAG

# These can still be decoded with a mask inside them.
_MASKABLE_KINDS = ("tuple", "set", "frozenset", "dict", "dataclass", "path", "file", "dir")
# More values than this under weak names are a column of data.
MOST_DOUBTFUL = 20
# A name or a shape can mark any number of ordinary words, and later tasks must not have to mask them all.
MOST_GUESSED, SHORTEST_GUESSED = 200, 6

Shown = TypeVar("Shown")


class Redactor:
    def __init__(self, masker: Masker | None = None) -> None:
        self._masker = masker or Masker()
        self._certain: set[str] = set()
        self._under_weak_names: set[str] = set()
        self._shown_keys: dict[Any, tuple[str | None, bool]] = {}

    @property
    def found(self) -> set[str]:
        """Of what it has masked, the secrets to mask wherever else they occur."""
        doubtful = self._under_weak_names
        if len(doubtful) > MOST_DOUBTFUL:
            return self._certain | set(filter(looks_random, doubtful))
        return self._certain | {one for one in doubtful if not is_plain(one) or one in self._masker.secrets}

    def value(self, value: Any, name: object = None) -> Any:
        """A copy, with masks in place of secrets."""
        if name is not None and is_secret(name, value):
            if value != MASK:
                (self._certain if is_strong(name) else self._under_weak_names).update(_leaves(value))
            return MASK
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, dict):
            return self._tagged(value) if isinstance(value.get(TAG), str) else self._members(value)
        if isinstance(value, list | tuple):
            return [self._item(item, before) for before, item in zip([None, *value], value, strict=False)]
        if type(value) is int and self._masker.has_secrets and str(value) in self._masker.secrets:
            self._certain.add(str(value))
            return MASK
        return value

    def json(self, text: str, name: str | None = None) -> str:
        """Mask a JSON text. The very same text comes back if it holds no secret."""
        # In a tagged value, a secret may be encoded.
        is_suspect = self._masker.has_secrets and (TAG in text or self._masker.mask_seen(text) != text)
        if not (is_suspect or is_sensitive(name) or may_hold_secrets(text)):
            return text
        try:
            shown = self.value(value := json.loads(text), name)
            return text if shown == value else json.dumps(shown, separators=(",", ":"))
        except RecursionError:
            return json.dumps(MASK)

    def _item(self, item: Any, before: Any) -> Any:
        """Mask an item of a list, which the item before it may name.

        An option names the argument after it. In a list of pairs, such as headers, the first names the second.
        """
        if isinstance(before, str) and before.startswith("--") and "=" not in before:
            return self.value(item, before)
        is_tagged = isinstance(item, dict) and item.get(TAG) == "tuple"
        pair = item.get("value") if is_tagged else item
        if isinstance(pair, list | tuple) and len(pair) == 2 and is_strong(pair[0]) and isinstance(pair[1], str):
            shown = [self.value(pair[0]), self.value(pair[1], pair[0])]
            return item | {"value": shown} if is_tagged else shown
        return self.value(item)

    def _members(self, members: dict[Any, Any]) -> dict[Any, Any]:
        # Kubernetes and many APIs list settings as {"name": ..., "value": ...}.
        named = members.get("name", members.get("key"))
        shown, shown_keys = {}, self._shown_keys
        for key, item in members.items():
            # Rows repeat their keys, so each is looked at once.
            if (known := shown_keys.get(key)) is None:
                shown_key = self._masker.mask(key, self._certain) if isinstance(key, str) else None
                known = shown_keys[key] = shown_key, is_sensitive(key)
            shown_key, is_sensitive_key = known
            name = key if is_sensitive_key else None
            if key == "value":
                name = named
            shown[shown_key or key] = self.value(item, name)
        return shown

    def _string(self, text: str) -> str:
        if text.lstrip().startswith(("{", "[", '"')) and may_hold_secrets(text):
            with suppress(ValueError):
                shown = self.value(value := parsed(text))
                return self._masker.mask_seen(text if shown == value else rewritten(text, value, shown), self._certain)
        return self._masker.mask(text, self._certain)

    def _tagged(self, flat: dict[str, Any]) -> Any:
        kind, inner = flat[TAG], flat.get("value")
        rest = {key: self.value(item) if key == "files" else item for key, item in flat.items()}
        if kind in ("pickle", "bytes") and isinstance(inner, str):
            with suppress(ValueError):
                self._certain |= (seen := self._masker.seen_in(base64.b64decode(inner)))
                return MASK if seen else rest
        if kind in ("stored", "stored_json"):
            return rest
        if kind == STORED_PATH and isinstance(inner, dict):
            return rest | {"value": inner | {"name": self.value(inner.get("name"))}}
        if kind == "dict" and isinstance(inner, list) and all(isinstance(p, list) and len(p) == 2 for p in inner):
            return rest | {"value": [[self.value(key), self.value(item, key)] for key, item in inner]}
        shown = self._members({key: item for key, item in flat.items() if key != TAG})
        return {TAG: kind, **shown} if kind in _MASKABLE_KINDS or {TAG: kind, **shown} == flat else MASK


def redact(value: Any, name: str | None = None) -> Any:
    """Mask in a value what its names and shapes show to be secrets."""
    try:
        return Redactor().value(value, name)
    except RecursionError:
        return MASK


def redact_text(text: str, name: str | None = None) -> str:
    return str(redact(text, name))


def secrets_in(value: Any, name: str | None = None) -> set[str]:
    """What to mask everywhere of a setting such as a Variable. Its own name counts even if that is weak."""
    redactor = Redactor()
    with suppress(RecursionError):
        redactor.value(value, name)
    return redactor.found | ({value} if isinstance(value, str) and is_secret(name, value) else set())


def redact_throughout(
    apply: Callable[[Redactor], Shown], seen: Masker | None = None, shortest: int = SHORTEST_SECRET
) -> tuple[Shown, set[str]]:
    """What `apply` shows of a value, and its secrets. What one name gives away is masked under any other too."""
    seen = seen or Masker()
    shown = apply(redactor := Redactor(seen))
    found = redactor.found
    guessed = sorted(one for one in found - seen.secrets if len(one) >= shortest)[:MOST_GUESSED]
    secrets = {*guessed, *(found & seen.secrets)}
    return (apply(Redactor(Masker(secrets))) if guessed else shown), secrets


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _leaves(value.get("value") if TAG in value else list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str):
        yield value
        if value.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError):
                yield from _leaves(json.loads(value))
    elif type(value) is int and value.bit_length() < 256:
        yield str(value)
