"""Encrypting values that hold secrets, under data keys."""

import hmac
import json
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rayflow.model.envelopes import DataKey, Envelope, is_envelope, read_envelope
from rayflow.model.errors import ConflictError

NAME_BYTES, NONCE_BYTES, TAG_BYTES = 16, 12, 16
PIECE_BYTES = 64 * 2**20


class Opened(NamedTuple):
    text: str
    envelope: Envelope = Envelope()
    secrets: Sequence[str] = ()


class Keyring:
    """Encrypts and decrypts with an installation's data keys."""

    def __init__(self, fetch: Callable[[str | None], DataKey]) -> None:
        """`fetch` gives the key with a name or, for None, the one to seal with."""
        self._key = lru_cache(maxsize=16)(fetch)
        self._open_envelope = lru_cache(maxsize=8)(self._decrypt_envelope)

    def seal(self, secrets: Collection[str], chunks: Sequence[bytes | memoryview]) -> list[bytes]:
        """Encrypt contents, with the list of their secrets.

        Equal contents give equal bytes, so that a DAG's version does not change with each parse.
        """
        key = self._key(None)
        views = [memoryview(chunk).cast("B") for chunk in (json.dumps(sorted(secrets)).encode(), b"\n", *chunks)]
        digest = hmac.new(hmac.digest(key.key, b"nonce", "sha256"), digestmod="sha256")
        for view in views:
            digest.update(view)
        encryptor = _cipher(key, nonce := digest.digest()[:NONCE_BYTES]).encryptor()
        pieces = (view[at : at + PIECE_BYTES] for view in views for at in range(0, len(view), PIECE_BYTES))
        body = [*map(encryptor.update, pieces), encryptor.finalize()]
        return [key.name.encode(), nonce, *body, encryptor.tag]

    def unseal(self, sealed: bytes) -> tuple[list[str], bytes]:
        """Decrypt, and return the secrets and the contents."""
        from cryptography.exceptions import InvalidTag

        key, body = self._key(sealed[:NAME_BYTES].decode()), memoryview(sealed)[NAME_BYTES + NONCE_BYTES : -TAG_BYTES]
        decryptor = _cipher(key, sealed[NAME_BYTES : NAME_BYTES + NONCE_BYTES], sealed[-TAG_BYTES:]).decryptor()
        plain = b"".join(decryptor.update(body[at : at + PIECE_BYTES]) for at in range(0, len(body), PIECE_BYTES))
        try:
            decryptor.finalize()
        except InvalidTag:
            raise ConflictError("An encrypted value is damaged") from None
        secrets, _, contents = plain.partition(b"\n")
        return json.loads(secrets), contents

    def to_envelope(
        self, text: str, shown: str, secrets: Collection[str], origin: str | None = None, stored: Collection[str] = ()
    ) -> str:
        """Return the JSON to store for `text`, of which people may see `shown`."""
        if shown == text and not (secrets or stored):
            return Envelope(origin).around(text) if origin or is_envelope(text) else text
        sealed = b"".join(self.seal(secrets, [text.encode()]))
        return Envelope(origin, sealed, tuple(sorted(stored))).around(shown)

    def open(self, text: str) -> Opened:
        return self._open_envelope(text) if is_envelope(text) else Opened(text)

    def _decrypt_envelope(self, text: str) -> Opened:
        envelope, value = read_envelope(text)
        if envelope.sealed is None:
            return Opened(value, envelope)
        secrets, whole = self.unseal(envelope.sealed)
        return Opened(whole.decode(), envelope, secrets)


def _cipher(key: DataKey, nonce: bytes, tag: bytes | None = None) -> Any:
    # Slow to import, and most attempts see no secret.
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    return Cipher(algorithms.AES(key.key), modes.GCM(nonce, tag))
