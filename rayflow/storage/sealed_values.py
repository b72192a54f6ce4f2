"""The storage root as it is for those who may read secrets, and for those who may not.

A big value or a part of a pack that holds a secret is not stored under its own name, so no reader finds it by mistake.
It is encrypted under that name and `.sealed` and, if it is JSON, also kept with masks under that name and `.masked`.
"""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from rayflow.model.errors import ForbiddenError
from rayflow.model.masking import SHORTEST_GUESSED, Masker, is_sensitive, may_hold_secrets, redact_throughout
from rayflow.model.value_tags import MASKED, SEALED, STORED_FILE, STORED_NAME
from rayflow.storage.files import Storage
from rayflow.storage.sealing import Keyring, Opened


class Held(NamedTuple):
    """What a text or a file holds, itself or in the files that it refers to."""

    secrets: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()


class _ValueStorage(Storage):
    """Reads a file that is not under its own name from another form of it."""

    def open(self, name: str) -> IO[bytes]:
        try:
            return super().open(name)
        except FileNotFoundError:
            return io.BytesIO(self._read_other_form(name))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        try:
            return super().read(name, start, end)
        except FileNotFoundError:
            return self._read_other_form(name)[start:end]

    def _read_other_form(self, name: str) -> bytes:
        raise NotImplementedError


class SealingStorage(_ValueStorage):
    """Seals the values with secrets that it writes, and unseals those that it reads."""

    def __init__(
        self, url: str, keyring: Keyring, masker: Callable[[], Masker] = Masker, outage_seconds: float = 0
    ) -> None:
        """`masker` gives the secrets that the writer has seen by then."""
        super().__init__(url, outage_seconds)
        self.keyring, self.masker = keyring, masker
        # By the name that values refer to, for the sealed files that this attempt has written or been given.
        self.held: dict[str, Held] = {}

    def to_envelope(self, text: str, name: str | None = None, origin: str | None = None) -> str:
        """Return the JSON to store for a value. With no secret and no origin, that is the value's own."""
        if not (origin or self.held or self.masker().has_secrets or is_sensitive(name) or may_hold_secrets(text)):
            return text
        shown, held = self._examine(text, name)
        return self.keyring.to_envelope(text, shown, held.secrets, origin, held.stored)

    def open_envelope(self, text: str) -> Opened:
        opened = self.keyring.open(text)
        stored = opened.envelope.stored
        self.held |= dict.fromkeys(stored, Held(frozenset(opened.secrets), frozenset(stored)))
        return opened

    def _examine(self, text: str, name: str | None) -> tuple[str, Held]:
        shown, secrets = redact_throughout(lambda redactor: redactor.json(text, name), self.masker(), SHORTEST_GUESSED)
        if shown is text and not self.held:
            return text, Held()
        stored = set(STORED_NAME.findall(text))
        held = [self.held[one] for one in stored if one in self.held]
        if shown == text and not (secrets or held):
            return text, Held()
        for inner in held:
            secrets |= inner.secrets
            stored |= inner.stored
        return shown, Held(frozenset(secrets), frozenset(stored))

    def write(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        if not (STORED_FILE.fullmatch(name) and self._write_sealed(name, chunks)):
            super().write(name, chunks)

    def put(self, name: str, data: bytes) -> None:
        if super().local_path(name):
            self.write(name, [data])
        elif not (STORED_FILE.fullmatch(name) and self._write_sealed(name, [data])):
            super().put(name, data)

    def _write_sealed(self, name: str, chunks: Sequence[bytes | memoryview]) -> bool:
        """Write the file sealed. Return False, with nothing written, if the contents hold no secret."""
        if (text := _json_in(name, chunks)) is None:
            masker = self.masker()
            if not (held := Held(frozenset(secret for chunk in chunks for secret in masker.seen_in(chunk)))).secrets:
                return False
        else:
            shown, held = self._examine(text, None)
            if shown == text and not held.secrets:
                return False
            super().write(name + MASKED, [shown.encode()])
        super().write(name + SEALED, self.keyring.seal(held.secrets, chunks))
        value = name.partition("-")[0]
        self.held[value] = Held(self.held.get(value, Held()).secrets | held.secrets, held.stored)
        return True

    def local_path(self, name: str) -> Path | None:
        """Return the file's path, or None for a part that has to be searched for secrets or decrypted."""
        path = super().local_path(name)
        if path and STORED_FILE.fullmatch(name) and not path.exists():
            return None if self.masker().has_secrets or super().exists(name + SEALED) else path
        return path

    def exists(self, name: str) -> bool:
        return super().exists(name) or (bool(STORED_FILE.fullmatch(name)) and super().exists(name + SEALED))

    def _read_other_form(self, name: str) -> bytes:
        if not STORED_FILE.fullmatch(name):
            raise FileNotFoundError(name)
        return self.keyring.unseal(Storage.read(self, name + SEALED))[1]


class MaskedStorage(_ValueStorage):
    """Reads values with their secrets masked."""

    def _read_other_form(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return Storage.read(self, name + MASKED)
        if self.exists(name + SEALED):
            raise ForbiddenError("This holds a secret that cannot be masked, so only those who may read secrets get it")
        raise FileNotFoundError(name)


def is_json(name: str, start: bytes) -> bool:
    """Return whether a stored file with these first bytes is a long JSON value. A pickle starts with a count of 8
    bytes.
    """
    return bool(STORED_NAME.fullmatch(name)) and start.startswith((b"{", b"[", b'"')) and b"\0" not in start[:8]


def _json_in(name: str, chunks: Sequence[bytes | memoryview]) -> str | None:
    return b"".join(chunks).decode() if chunks and is_json(name, bytes(chunks[0][:8])) else None
