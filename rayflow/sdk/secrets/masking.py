"""Which values are secrets, to be masked wherever people might read them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rayflow.model.masking import SHORTEST_GUESSED, SHORTEST_SECRET, Masker, Redactor, is_sensitive, secrets_in
from rayflow.model.masking.redaction import MOST_GUESSED
from rayflow.sdk.runtime import Runtime, current_runtime

LONGEST_ADDRESS = 2048
# All that this process has masked.
known: set[str] = set()


def mask_secret(secret: Any, name: str | None = None) -> None:
    """Mask a string, or what a dict has under sensitive keys. With a name, a string is masked if that is sensitive."""
    hide_all(secrets_in(secret, name or (None if isinstance(secret, dict) else "secret")))


def redact(value: Any, name: str | None = None, max_depth: int | None = None) -> Any:
    """Return a copy without the secrets that this process knows, and without what is under sensitive names."""
    return Redactor(Masker(known)).value(value, name)


def hide_in_objects(objects: Iterable[Any]) -> None:
    """Look by name and shape through the parts of a pickle, in whose bytes only a secret that was seen is found.

    An object's attributes are among those parts as a dict.
    """
    redactor = Redactor()
    for one in objects:
        if type(one) is str:
            if "@" in one and len(one) <= LONGEST_ADDRESS:
                redactor.value(one)
        elif isinstance(one, dict | tuple):
            members = (
                dict.items(one) if isinstance(one, dict) else zip(getattr(type(one), "_fields", ()), one, strict=False)
            )
            for name, item in members:
                if type(item) is str and is_sensitive(name):
                    redactor.value(item, name)
    _hide_guessed(redactor.found)


def hide_in_texts(texts: Iterable[str]) -> None:
    """Mask the secrets that show by name and shape in the contents of files.

    As `hide_in_objects`, for the contents of files. A number is left, since a vocabulary has one for `password`.
    """
    redactor = Redactor()
    for text in texts:
        with suppress(RecursionError):
            redactor.value(text)
    _hide_guessed({one for one in redactor.found if not one.isdigit()})


def _hide_guessed(found: set[str]) -> None:
    hide_all(sorted(one for one in found if len(one) >= SHORTEST_GUESSED)[:MOST_GUESSED])


def hide_all(secrets: Iterable[str], runtime: Runtime | None = None) -> None:
    if runtime := runtime or current_runtime():
        for secret in secrets:
            runtime.hide(secret)
            if len(secret) >= SHORTEST_SECRET:
                known.add(secret)
