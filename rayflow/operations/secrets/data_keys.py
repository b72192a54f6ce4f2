"""The keys that seal values, confs and watchers' arguments. A new Fernet key has only to encrypt these again."""

import base64
import secrets
from datetime import UTC, datetime
from functools import partial

from rayflow.model.envelopes import DataKey
from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.operations.secrets.cipher import Cipher
from rayflow.storage.sealing import NAME_BYTES, Keyring
from rayflow.store import secrets as stored
from rayflow.store.db.database import Connection, Database


def keyring(conn: Connection, cipher: Cipher) -> Keyring:
    """Return a keyring for the length of a transaction, in which it makes the first key if there is none."""
    return Keyring(lambda name: _find(conn, cipher, name) or add(conn, cipher))


def shared_keyring(database: Database, cipher: Cipher) -> Keyring:
    """Return a keyring that opens connections of its own, and so outlasts any transaction."""
    return Keyring(partial(fetch, database, cipher))


def fetch(database: Database, cipher: Cipher, name: str | None) -> DataKey:
    with database.read() as conn:
        if key := _find(conn, cipher, name):
            return key
    with database.write_unaudited() as conn:
        return _find(conn, cipher, None) or add(conn, cipher)


def add(conn: Connection, cipher: Cipher) -> DataKey:
    # Installations may share a storage root and so the cache, where a number would name two keys.
    key = DataKey(secrets.token_hex(NAME_BYTES // 2), secrets.token_bytes(32))
    stored.add_data_key(conn, key.name, cipher.encrypt(base64.b64encode(key.key).decode()), datetime.now(UTC))
    return key


def _find(conn: Connection, cipher: Cipher, name: str | None) -> DataKey | None:
    """Decrypt the data key of that name or, with no name, the newest."""
    row = stored.data_key(conn, name)
    if row is None:
        if name:
            raise NotFoundError("This value was encrypted by another installation")
        return None
    try:
        return DataKey(row.name, base64.b64decode(cipher.decrypt(row.key)))
    except ConflictError:
        if name:
            raise
        # A key that a lost Fernet key encrypted must not keep new values from being sealed.
        return None
