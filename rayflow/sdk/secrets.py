"""Which values are secrets, to be masked wherever people might read them."""

from collections.abc import Iterable
from typing import Any

from rayflow.model.masking import SHORTEST_SECRET, Masker, Redactor, secrets_in
from rayflow.sdk.runtime import Runtime, current_runtime

# All that this process has masked.
known: set[str] = set()


def mask_secret(secret: Any, name: str | None = None) -> None:
    """Mask a string, or what a dict has under sensitive keys. With a name, a string is masked if that is sensitive."""
    hide_all(secrets_in(secret, name or (None if isinstance(secret, dict) else "secret")))


def redact(value: Any, name: str | None = None, max_depth: int | None = None) -> Any:
    """A copy without the secrets that this process knows, and without what is under sensitive names."""
    return Redactor(Masker(known)).value(value, name)


def hide_all(secrets: Iterable[str], runtime: Runtime | None = None) -> None:
    if runtime := runtime or current_runtime():
        for secret in secrets:
            runtime.hide(secret)
            if len(secret) >= SHORTEST_SECRET:
                known.add(secret)
