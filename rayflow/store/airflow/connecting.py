"""Opening an Airflow's database so that it cannot be changed, and stays as it is while it is read."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError

from rayflow.model.errors import InvalidError, RayflowError, UnavailableError
from rayflow.store.db import dialects

# A role's own limits are meant for Airflow's short queries. Every cursor is read to its end.
SESSION = {
    "statement_timeout": 0,
    "idle_in_transaction_session_timeout": 0,
    "cursor_tuple_fraction": 1,
    "jit": "off",
    "TimeZone": "UTC",
}
# Where an SQLite file's header says that it uses a write-ahead log.
FORMAT_BYTE, WRITE_AHEAD = 18, b"\x02"


class AirflowDatabase:
    def __init__(self, address: str) -> None:
        try:
            self._url = dialects.parse_url(address)
        except (ArgumentError, ValueError):
            raise InvalidError(
                "That is not a database's URL. Give Airflow's [database] sql_alchemy_conn, such as "
                "postgresql://user@host/airflow or sqlite:////home/me/airflow/airflow.db."
            ) from None
        backend = self._url.get_backend_name()
        if backend not in ("postgresql", "postgres", "sqlite"):
            raise InvalidError(f"Rayflow reads Airflow's database from Postgres or SQLite, not from {backend}")
        self._file = _file_of(self._url) if backend == "sqlite" else None
        # A query can have secrets too, such as sslpassword.
        self.name = str(self._file or self._url.set(query={}).render_as_string(hide_password=True))

    @contextmanager
    def live(self) -> Iterator[Connection]:
        """Open a connection for a brief look."""
        with self._connected(self._file) as conn:
            yield conn

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """Open a connection that sees one moment, however long it is used, and holds up no writer."""
        with ExitStack() as stack:
            copy = None
            if self._file:
                # For as long as the file itself was read, Airflow 2 could not write to it.
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rayflow-import-")), "airflow.db")
                self._copy(self._file, copy)
            yield stack.enter_context(self._connected(copy))

    def _copy(self, file: Path, copy: Path) -> None:
        try:
            with closing(_read_only(file)) as source, closing(sqlite3.connect(copy)) as target:
                target.execute("PRAGMA synchronous=OFF")
                source.backup(target)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    @contextmanager
    def _connected(self, file: Path | None) -> Iterator[Connection]:
        if file:
            engine = create_engine("sqlite://", creator=lambda: _read_only(file), poolclass=NullPool)
        else:
            engine = self._postgres_engine()

        @event.listens_for(engine, "handle_error")
        def explain(context: ExceptionContext) -> RayflowError | None:
            return self._failure(context.original_exception) if context.sqlalchemy_exception else None

        with engine.connect() as conn:
            if not file:
                conn.exec_driver_sql(";".join(f"SET LOCAL {name} = {value}" for name, value in SESSION.items()))
            yield conn

    def _postgres_engine(self) -> Engine:
        return create_engine(
            self._url.set(drivername="postgresql+psycopg2"),
            poolclass=NullPool,
            connect_args={"connect_timeout": 10, "client_encoding": "utf8"} | dialects.NOTICE_SILENCE,
            execution_options={"isolation_level": "REPEATABLE READ", "postgresql_readonly": True},
        )

    def _failure(self, error: BaseException) -> RayflowError:
        cause = " ".join(str(error).partition("\nLINE ")[0].split())
        return UnavailableError(f"Cannot read Airflow's database {self.name}: {cause}")


def _file_of(url: URL) -> Path:
    file = Path((url.database or "").removeprefix("file:")).expanduser().absolute()
    try:
        file.open("rb").close()
    except OSError as error:
        raise InvalidError(
            f"Cannot open {file}: {error.strerror}. An absolute path has four slashes, as in sqlite:////tmp/airflow.db."
        ) from None
    return file


def _read_only(file: Path) -> sqlite3.Connection:
    with file.open("rb") as stream:
        has_log = stream.read(FORMAT_BYTE + 1)[FORMAT_BYTE:] == WRITE_AHEAD
    # With no log beside it, nobody has it open. Even a reader would make one, or fail in a read-only folder.
    is_at_rest = has_log and not Path(f"{file.resolve()}-wal").exists()
    return sqlite3.connect(f"{file.as_uri()}?mode=ro&immutable={int(is_at_rest)}", uri=True, timeout=60)
