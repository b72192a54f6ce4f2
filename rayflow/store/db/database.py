"""Opening the database, and keeping its schema current."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, QueuePool, event, inspect, text
from sqlalchemy.exc import ArgumentError, DatabaseError, InterfaceError, InternalError, OperationalError

from rayflow.model.errors import InvalidError, RayflowError
from rayflow.settings import Settings
from rayflow.store.db import dialects
from rayflow.store.db.dialects import LockedError
from rayflow.store.db.schema import metadata

__all__ = [
    "OUTAGES",
    "Connection",
    "Database",
    "LockedError",
    "PendingWrite",
    "existing_database",
    "open_database",
    "pending_write",
    "scratch_database",
]

log = logging.getLogger(__name__)

MIGRATIONS = Path(__file__).parent / "migrations"
# Errors after which the same work may succeed later.
OUTAGES = (OperationalError, InterfaceError, InternalError)


@dataclass
class PendingWrite:
    """Rows that must commit with a change or not at all, whichever code makes that change."""

    write: Callable[[Connection], None]
    is_due: bool = True


pending_write: ContextVar[PendingWrite | None] = ContextVar("pending_write", default=None)


def known_revisions() -> list[str]:
    """List the schema's revisions, oldest first.

    They are read from the names of the migrations' files, so that no start has to import Alembic.
    """
    return sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


class Database:
    """The connection pools of one database: one for transactions and one for reads."""

    def __init__(self, url: str) -> None:
        try:
            self.engine = dialects.make_engine(url)
        except (ArgumentError, ValueError):
            raise InvalidError("[database] sql_alchemy_conn is not a URL like postgresql://user@host/name") from None
        self._reader = dialects.make_reader(self.engine)

    def close(self) -> None:
        self.engine.dispose()
        self._reader.dispose()

    def write(self) -> AbstractContextManager[Connection]:
        """Open a transaction, which commits when the block ends. It includes the current `pending_write`, if that is
        due.
        """
        pending = pending_write.get()
        return self._write_with(pending) if pending and pending.is_due else self.engine.begin()

    def write_unaudited(self) -> AbstractContextManager[Connection]:
        """Open a transaction that leaves the `pending_write` to a later one.

        It is for what only prepares a change, such as a request to another component.
        """
        return self.engine.begin()

    @contextmanager
    def _write_with(self, pending: PendingWrite) -> Iterator[Connection]:
        with self.engine.begin() as conn:
            yield conn
            pending.write(conn)
        pending.is_due = False

    def read(self) -> AbstractContextManager[Connection]:
        """Open a connection that takes no locks. Each statement sees what is committed at that moment."""
        return self._reader.connect()

    def limit_reads(self, seconds: float) -> None:
        """Limit the time of each statement of `read`. One that takes longer raises an error for which `is_timeout`
        holds.
        """
        dialects.limit_statements(self._reader, seconds)

    def close_idle_connections(self) -> None:
        """Close the idle connections to Postgres, since each keeps buffers for the longest row that it has carried."""
        for pool in (self.engine.pool, self._reader.pool):
            if dialects.is_postgres(self.engine) and isinstance(pool, QueuePool):
                # Not `dispose`, which would leave those that are in use to the garbage collector.
                for _ in range(pool.checkedin()):
                    with suppress(self.engine.dialect.loaded_dbapi.Error):
                        pool.connect().invalidate()

    def watch(self, channel: str, wake: Callable[[], None]) -> None:
        """Call `wake` from another thread whenever the channel may have news, and after every outage."""

        def listen() -> None:
            while True:
                try:
                    for _ in dialects.listen(self.engine, channel):
                        wake()
                except Exception as error:
                    log.debug("Lost the %s channel: %s", channel, error)
                    wake()
                    time.sleep(0.5)

        threading.Thread(target=listen, name=f"watch-{channel}", daemon=True).start()

    def revision(self) -> str | None:
        """Return the schema's revision, or None if there are no tables of Rayflow's yet."""
        try:
            with self.read() as conn:
                migrated = inspect(conn).has_table("rayflow_version")
                found: str | None = conn.scalar(text("SELECT version_num FROM rayflow_version")) if migrated else None
        except DatabaseError as error:
            raise RayflowError(f"Cannot open the database {self.engine.url}: {str(error.orig).strip()}") from None
        if found is not None and found not in known_revisions():
            raise RayflowError(f"The database has schema {found}, from a newer Rayflow. Upgrade Rayflow to use it.")
        return found

    def is_current(self) -> bool:
        return self.revision() == known_revisions()[-1]

    def migrate(self) -> None:
        if self.is_current():
            return
        from alembic import command

        with self.write() as conn:
            dialects.lock_for_migration(conn)
            if inspect(conn).has_table("dag_run") and not inspect(conn).has_table("rayflow_version"):
                raise RayflowError(f"{self.engine.url} holds another program's tables. Give Rayflow its own database.")
            command.upgrade(alembic_config(conn), "head")


def alembic_config(conn: Connection) -> Any:
    from alembic.config import Config

    # Alembic's default is whatever `sys.stdout` was when it was imported, which may be closed by now.
    config = Config(stdout=sys.stdout, attributes={"connection": conn})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def open_database(settings: Settings, *, migrate: bool = False) -> Database:
    """Open the configured database. Rayflow's own SQLite file is always migrated; any other only on request."""
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    database = Database(settings.database_url)
    if migrate or settings.database.sql_alchemy_conn is None:
        database.migrate()
    elif not database.is_current():
        raise RayflowError("The database's schema is missing or out of date. Run: rayflow db migrate")
    return database


def scratch_database(file: str) -> Database:
    """An SQLite file for one process's use, made quickly and never synced to disk."""
    database = Database(f"sqlite:///{file}")
    event.listen(database.engine, "connect", lambda driver, _: driver.execute("PRAGMA synchronous=OFF"))
    metadata.create_all(database.engine)
    return database


def existing_database(settings: Settings) -> Database | None:
    """Open the configured database, or return None if there is none yet.

    It is for commands that need no installation, and so must not make one.
    """
    exists = settings.database.sql_alchemy_conn or Path(settings.database_url.removeprefix("sqlite:///")).exists()
    return open_database(settings) if exists else None
