"""Airflow's `SecretsMasker`, from which OpenLineage derives the class that redacts its events."""

import logging
from enum import Enum
from functools import cache
from typing import Any

from rayflow.model.masking import MASK, Masker, is_sensitive, redact_text
from rayflow.sdk.runtime import current_runtime
from rayflow.sdk.secrets import masking

Redactable = Redacted = Any
DEEPEST = 5


def should_hide_value_for_key(name: Any) -> bool:
    # A bare `key` is how events name their tags.
    return isinstance(name, str) and name != "key" and bool(is_sensitive(name))


class SecretsMasker(logging.Filter):
    """Redacts with all that the process has masked, so every instance is the same."""

    patterns: frozenset[str] = frozenset()
    replacer = None
    should_hide_value_for_key = staticmethod(should_hide_value_for_key)
    add_mask = staticmethod(masking.mask_secret)

    def redact(self, item: Any, name: str | None = None, max_depth: int | None = None, **options: Any) -> Any:
        storage = getattr(current_runtime(), "storage", None)
        # An attempt's also knows the variables that its run was given.
        self._masker = storage.masker() if storage else Masker(masking.known)
        return self._redact(item, name, 0, max_depth or DEEPEST)

    def _redact(self, item: Any, name: str | None, depth: int, max_depth: int, **options: Any) -> Any:
        if should_hide_value_for_key(name):
            return self._redact_all(item, depth, max_depth)
        if isinstance(item, str) and not isinstance(item, Enum):
            return redact_text(self._masker.mask(item), None)
        if depth > max_depth:
            return item
        if isinstance(item, dict):
            return {key: self._redact(value, key, depth + 1, max_depth) for key, value in item.items()}
        if isinstance(item, list | tuple | set):
            items = [self._redact(value, None, depth + 1, max_depth) for value in item]
            return items if isinstance(item, list) else tuple(items)
        return item

    def _redact_all(self, item: Any, depth: int, max_depth: int = DEEPEST, **options: Any) -> Any:
        if isinstance(item, str) or depth > max_depth:
            return MASK
        if isinstance(item, dict):
            return {key: self._redact_all(value, depth + 1, max_depth) for key, value in item.items()}
        if isinstance(item, list | tuple | set):
            return [self._redact_all(value, depth + 1, max_depth) for value in item]
        return item


@cache
def secrets_masker() -> SecretsMasker:
    return SecretsMasker()
