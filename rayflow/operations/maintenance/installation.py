"""Moving to another database, and changing keys."""

import os
from datetime import UTC, datetime, timedelta

from cryptography.fernet import Fernet

from rayflow.executors.daemons import API_SERVERS, is_held
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.operations.liveness import is_dead
from rayflow.operations.maintenance.history import HistoryCleaner
from rayflow.operations.runs import approvals
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import Settings
from rayflow.settings.sources import KEY_FILE
from rayflow.store import secrets
from rayflow.store.coordination import heartbeats, lease
from rayflow.store.db import copying
from rayflow.store.db.database import Database, existing_database, open_database

SURELY_DOWN = timedelta(minutes=1)


def copy_database(settings: Settings, url: str) -> dict[str, int]:
    if (source := existing_database(settings)) is None:
        raise InvalidError(f"There is no database to copy at {settings.database_url}")
    _require_stopped(settings, source, "whatever it wrote after the copy would be lost")
    target = Database(url)
    target.migrate()
    # The new database numbers its runs from the last that is left, so a new run could inherit a deleted one's rows.
    HistoryCleaner(source).delete_remains()
    return copying.copy_all(source, target)


def rotate_fernet_key(settings: Settings) -> int:
    """Encrypt every secret again with the first key. A key that Rayflow keeps in the home is replaced first."""
    database, file = open_database(settings), settings.home / KEY_FILE
    if is_own := settings.core.fernet_key is None and file.exists():
        _require_stopped(settings, database, "it would go on using the old key")
        # Both are kept until the commit, so that no crash leaves a secret unreadable.
        _write_keys(settings, f"{Fernet.generate_key().decode()},{file.read_text().strip()}")
    secrets_store = SecretsStore(database, settings)

    def reencrypt(text: str) -> str:
        return secrets_store.encrypt(secrets_store.decrypt(text))

    with database.write() as conn:
        count = secrets.rewrite_encrypted(conn, reencrypt) + approvals.rewrite_sealed(conn, reencrypt)
        # Whoever has the old key and a backup must not open what is sealed from now on.
        for team in secrets.teams_with_data_keys(conn):
            data_keys.add(conn, secrets_store, team)
    if is_own:
        _write_keys(settings, file.read_text().partition(",")[0])
    return count


def rotate_signing_key(settings: Settings) -> None:
    database = open_database(settings)
    _require_stopped(settings, database, "it would go on using the old key")
    with database.write() as conn:
        secrets.replace_signing_key(conn)


def _write_keys(settings: Settings, keys: str) -> None:
    draft = settings.home / f"{KEY_FILE}.new"
    draft.touch(mode=0o600)
    with draft.open("w") as file:
        print(keys, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(settings.home / KEY_FILE)


def _require_stopped(settings: Settings, database: Database, consequence: str) -> None:
    if is_held(settings.run_folder / API_SERVERS):
        raise ConflictError(f"Stop Rayflow first. Its API server is running, and {consequence}.")
    with database.read() as conn:
        leader, beat = lease.read(conn).leader, heartbeats.latest(conn).get("scheduler")
    if leader and not is_dead(leader) and beat and datetime.now(UTC) - beat < SURELY_DOWN:
        raise ConflictError(f"Stop Rayflow first. Its scheduler ({leader}) is running, and {consequence}.")
