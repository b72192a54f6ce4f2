"""Airflow's Fernet key, and keeping Rayflow's own apart from it."""

from collections.abc import Mapping
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from msgspec.structs import replace

from rayflow.model.errors import ConflictError, InvalidError
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.secrets.generated import read_or_generate
from rayflow.settings import Settings
from rayflow.settings.sources import AIRFLOW_KEY, KEY_FILE, own_fernet_key
from rayflow.store import secrets
from rayflow.store.db.database import Connection

SAMPLES = 20


class AirflowKey:
    """Decrypts with any of the keys that Airflow was given, as it does itself while they are being rotated."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        keys = [key.strip() for key in environ.get(AIRFLOW_KEY, "").split(",") if key.strip()]
        try:
            self._keys = MultiFernet(list(map(Fernet, keys))) if keys else None
        except ValueError:
            raise InvalidError(
                f"{AIRFLOW_KEY} is not a Fernet key: 32 bytes in URL-safe base64, or several with commas between"
            ) from None
        self.is_given = bool(keys)

    def decrypt(self, token: str) -> str | None:
        """Return None if no key opens it."""
        with suppress(InvalidToken, ValueError):
            return self._keys.decrypt(token).decode() if self._keys else None
        return None


def check_own_key(conn: Connection, settings: Settings) -> None:
    """Refuse to add secrets under a key that does not open those that are there."""
    cipher, stored = Cipher(settings), secrets.some_encrypted(conn, SAMPLES)
    for text in stored:
        with suppress(ConflictError):
            cipher.decrypt(text)
            return
    if stored:
        raise ConflictError(
            "This command does not have the key that Rayflow's own secrets are encrypted with. "
            f"Give that as RAYFLOW__CORE__FERNET_KEY, and Airflow's as {AIRFLOW_KEY}."
        )


def with_lasting_key(conn: Connection, settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Return settings whose key Rayflow will still have when Airflow's variable is no longer set.

    If that variable is all that there is, a key goes into the home. It is the same key where it may be in use already,
    here or on the other machines of a Postgres, and otherwise a new one.
    """
    given = settings.core.fernet_key
    if given is None or own_fernet_key(environ):
        return settings
    may_be_in_use = settings.database.sql_alchemy_conn or secrets.some_encrypted(conn, 1)
    own = read_or_generate(settings.home / KEY_FILE, lambda: given if may_be_in_use else Fernet.generate_key().decode())
    return replace(settings, core=replace(settings.core, fernet_key=f"{own},{given}"))
