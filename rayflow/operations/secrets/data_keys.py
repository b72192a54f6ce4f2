"""The keys that seal values, confs and watchers' arguments. A new Fernet key has only to encrypt these again.

A team's tasks seal with a key of the team's own, since every task can read the storage that big values are in.
"""

import base64
import secrets
from datetime import UTC, datetime
from functools import partial

from rayflow.model.access import UNLIMITED, Reach
from rayflow.model.envelopes import DataKey
from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.operations.secrets.cipher import Cipher
from rayflow.storage.sealing import NAME_BYTES, Keyring
from rayflow.store import secrets as stored
from rayflow.store.db.database import Connection, Database


def keyring(conn: Connection, cipher: Cipher) -> Keyring:
    """Return a keyring for the length of a transaction, in which it makes the first key if there is none."""
    return Keyring(lambda name: _find(conn, cipher, name) or add(conn, cipher))


def keyring_for_sealing(conn: Connection, cipher: Cipher) -> Keyring:
    """Return a keyring that has the current key already, and so never uses the connection. It has no other."""
    key = _find(conn, cipher, None) or add(conn, cipher)
    return Keyring(lambda _: key)


def shared_keyring(database: Database, cipher: Cipher, reach: Reach = UNLIMITED) -> Keyring:
    """Return a keyring that opens connections of its own, and so outlasts any transaction."""
    return Keyring(partial(fetch, database, cipher, reach=reach))


def fetch(database: Database, cipher: Cipher, name: str | None, reach: Reach = UNLIMITED) -> DataKey:
    with database.read() as conn:
        if key := _find(conn, cipher, name, reach):
            return key
    with database.write_unaudited() as conn:
        return _find(conn, cipher, None, reach) or add(conn, cipher, reach.team)


def current(database: Database, cipher: Cipher) -> dict[str | None, DataKey | None]:
    """Return the keys to seal with, by team. A team that has none yet gets it when one of its tasks first asks."""
    with database.read() as conn:
        keys = {team: _find(conn, cipher, None, Reach(team)) for team in stored.teams_with_data_keys(conn)}
    return keys | {None: keys.get(None) or fetch(database, cipher, None)}


def add(conn: Connection, cipher: Cipher, team: str | None = None) -> DataKey:
    # Installations may share a storage root and so the cache, where a number would name two keys.
    key = DataKey(secrets.token_hex(NAME_BYTES // 2), secrets.token_bytes(32))
    stored.add_data_key(conn, key.name, cipher.encrypt(base64.b64encode(key.key).decode()), datetime.now(UTC), team)
    return key


def _find(conn: Connection, cipher: Cipher, name: str | None, reach: Reach = UNLIMITED) -> DataKey | None:
    """Decrypt the data key of that name or, with no name, the team's newest."""
    row = stored.data_key(conn, name, reach.team)
    if row is None:
        if name:
            raise NotFoundError("This value was encrypted by another installation")
        return None
    if not reach.sees(row.team):
        reach.require(row.team, "This value holds a secret. Its key")
    try:
        return DataKey(row.name, base64.b64decode(cipher.decrypt(row.key)))
    except ConflictError:
        if name:
            raise
        # A key that a lost Fernet key encrypted must not keep new values from being sealed.
        return None
