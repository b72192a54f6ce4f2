"""Encrypting with the Fernet key, which is not in the database."""

from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from rayflow.model.errors import ConflictError, InvalidError
from rayflow.operations.secrets.generated import read_or_generate
from rayflow.settings import Settings
from rayflow.settings.sources import KEY_FILE


class Cipher:
    """Encrypts short texts for the database, data keys among them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def encrypt(self, text: str) -> str:
        return self._cipher.encrypt(text.encode()).decode()

    def decrypt(self, encrypted: str) -> str:
        try:
            return self._cipher.decrypt(encrypted).decode()
        except InvalidToken:
            raise ConflictError(
                "This secret was encrypted with another key. Every component needs the same [core] fernet_key, "
                f"or the same {KEY_FILE} file in its home."
            ) from None

    @cached_property
    def _cipher(self) -> MultiFernet:
        """The Fernet keys. The first encrypts, and any decrypts."""
        file = self._settings.home / KEY_FILE
        keys = self._settings.core.fernet_key or read_or_generate(file, lambda: Fernet.generate_key().decode())
        try:
            return MultiFernet([Fernet(key.strip()) for key in keys.split(",")])
        except ValueError:
            raise InvalidError(f"[core] fernet_key, or else {file}, must be 32 bytes in URL-safe base64") from None
