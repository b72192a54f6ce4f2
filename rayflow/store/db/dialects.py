"""Everything that differs between Postgres and SQLite: types, connecting, locking, bulk writes and wake-ups."""

import re
import select
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import cycle
from typing import Any, TypeVar

import msgspec
import psycopg2
from psycopg2.errors import LockNotAvailable, ReadOnlySqlTransaction
from sqlalchemy import (
    JSON,
    URL,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    DateTime,
    Dialect,
    Engine,
    Integer,
    Table,
    Text,
    TypeDecorator,
    any_,
    cast,
    create_engine,
    event,
    func,
    literal_column,
    make_url,
    type_coerce,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError, OperationalError

from rayflow.model.errors import InvalidError

T = TypeVar("T")

# Well within what SQLite can bind in one statement.
CHUNK = 1000
SQLITE_POLL_SECONDS = 0.02
# A server that vanishes without closing its connections would otherwise be waited for for two hours.
NOTICE_SILENCE = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3, "tcp_user_timeout": 30_000}
# How often a listener that hears nothing asks whether its server is still the primary.
LISTENER_CHECK_SECONDS = 2
# libpq's way to name several servers, as in postgresql://user@one:5432,two:5432/name.
_SEVERAL_HOSTS = re.compile(r"(?P<start>postgres[^:]*://(?:[^@]*@)?)(?P<hosts>[^@/?]*,[^@/?]*)(?P<rest>(?:[/?][^@]*)?)")
MIGRATION_LOCK = 0x7261_7966
# Postgres ends a transaction that its client has left idle for this long, which frees the locks of a frozen process.
IDLE_SECONDS = 15
LOCK_SECONDS = 20
# The most rows that one statement writes.
LARGEST_WRITE = 5000
# In a column's `info`, for one that `upsert` writes only in a new row.
NOT_REPLACED = "not_replaced"

# SQLite numbers rows by itself only in a column declared as INTEGER.
Id = BigInteger().with_variant(Integer, "sqlite")


class LockedError(OperationalError):
    """Another transaction has held a lock for longer than this one waits."""


class Moment(TypeDecorator[datetime]):
    """A point in time, always read back in UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def among(conn: Connection, column: ColumnElement[Any], values: Collection[Any]) -> ColumnElement[bool]:
    """Build an `IN` condition for a list of any length, which SQLite could not bind. psycopg2 takes any number."""
    if is_postgres(conn) or len(values) <= CHUNK:
        return column.in_(values)
    return column.in_(func.json_each(msgspec.json.encode(list(values)).decode()).table_valued("value").select())


def json_field(column: ColumnElement[str], name: str) -> ColumnElement[str]:
    """A string of the JSON object in a text column. Postgres can read nothing from one that has a NUL."""
    document = cast(func.replace(column, "\\u0000", "\\u0020"), JSON().with_variant(Text(), "sqlite"))
    field: ColumnElement[str] = type_coerce(document, JSON)[name].as_string()
    return field


def is_postgres(conn: Connection | Engine) -> bool:
    return conn.dialect.name == "postgresql"


def make_reader(engine: Engine) -> Engine:
    """Make an engine for statements outside any transaction.

    Postgres gets a pool of its own, since switching a connection over and back costs two round trips.
    """
    if is_postgres(engine):
        return make_engine(engine.url, isolation_level="AUTOCOMMIT")
    return engine.execution_options(isolation_level="AUTOCOMMIT")


def parse_url(address: str | URL) -> URL:
    """Parse a database's URL into one that can be printed without its password."""
    url = _parse(address) if isinstance(address, str) else address
    # The rest of the password would be taken for a host, and so be looked up and printed.
    if url.password is not None and "@" in f"{url.host}{url.database}":
        raise InvalidError("The database's URL has a second @. In a password, write it as %40.")
    if isinstance(password := url.query.get("password"), str):  # There it would show whenever the URL is printed.
        url = url.set(username=url.username or "", password=password).difference_update_query(["password"])
    return url


def make_engine(address: str | URL, **options: Any) -> Engine:
    url = parse_url(address)
    if url.get_backend_name() in ("postgresql", "postgres"):
        return _postgres_engine(url, options)
    if url.get_backend_name() != "sqlite":
        raise InvalidError(f"Rayflow keeps its state in Postgres or SQLite, not in {url.get_backend_name()}")
    engine = create_engine(url, connect_args={"timeout": 60, "isolation_level": None})

    @event.listens_for(engine, "connect")
    def configure(driver: Any, _: object) -> None:
        driver.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")

    @event.listens_for(engine, "begin")
    def begin(conn: Connection) -> None:
        # SQLite has no row locks. Taking the write lock first makes every FOR UPDATE hold.
        if conn.get_execution_options().get("isolation_level") != "AUTOCOMMIT":
            conn.exec_driver_sql("BEGIN IMMEDIATE")

    return engine


def _parse(address: str) -> URL:
    """Parse a URL. SQLAlchemy takes several servers only in the query, so they are moved there."""
    if not (found := _SEVERAL_HOSTS.fullmatch(address)):
        return make_url(address)
    servers = [make_url(f"postgresql://{server}") for server in found["hosts"].split(",")]
    hosts = ",".join(server.host or "" for server in servers)
    ports = ",".join(str(server.port or "") for server in servers)
    return make_url(found["start"] + found["rest"]).update_query_dict({"host": hosts, "port": ports})


def _postgres_engine(url: URL, options: dict[str, Any]) -> Engine:
    """Make an engine that keeps no connection to a read-only server, as a primary may be after a failover.

    That goes for reading too, since such a server may be behind by any amount.
    """
    # With this, libpq goes on to the next of several servers or addresses.
    target = url.query.get("target_session_attrs", "read-write")
    engine = create_engine(
        url.set(drivername="postgresql+psycopg2"),
        pool_size=5,
        max_overflow=10,
        pool_pre_ping=True,
        connect_args={"connect_timeout": 10, "client_encoding": "utf8", "target_session_attrs": target}
        | NOTICE_SILENCE,
        **options,
    )
    engine.dialect.do_ping = _takes_writes  # type: ignore[method-assign]
    event.listen(engine, "handle_error", _as_outage)
    event.listen(engine, "connect", _set_limits)
    _try_last_primary_first(engine)
    return engine


def _try_last_primary_first(engine: Engine) -> None:
    """Reorder a URL's servers. libpq starts from the first each time, and waits out the timeout if that is silent."""
    given = engine.dialect.create_connect_args(engine.url)[1]
    hosts, ports = (str(given.get(name) or "").split(",") for name in ("host", "port"))
    if len(hosts) == 1 or len(ports) not in (1, len(hosts)) or "hostaddr" in given:
        return
    servers = list(zip(hosts, cycle(ports)))

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Dialect, _: object, arguments: Any, options: dict[str, Any]) -> Any:
        nonlocal servers
        in_order = dict(zip(("host", "port"), map(",".join, zip(*servers, strict=True)), strict=True))
        driver: Any = dialect.connect(*arguments, **options | in_order)
        host, port = driver.info.host, str(driver.info.port)
        servers = sorted(servers, key=lambda server: server not in ((host, port), (host, "")))
        return driver


def _takes_writes(dbapi_connection: Any) -> bool:
    """Ask the server of a connection that is in no transaction."""
    was_autocommit, dbapi_connection.autocommit = dbapi_connection.autocommit, True
    with dbapi_connection.cursor() as cursor:
        cursor.execute("SHOW transaction_read_only")
        (read_only,) = cursor.fetchone()
    dbapi_connection.autocommit = was_autocommit
    return bool(read_only == "off")


def _set_limits(driver: Any, _: object) -> None:
    with driver.cursor() as cursor:
        cursor.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'")
        cursor.execute(f"SET lock_timeout = '{LOCK_SECONDS}s'")
        # Beside one very large run, it overestimates small queries and spends 100 ms on compiling each.
        cursor.execute("SET jit = off")
    driver.commit()


def _as_outage(context: ExceptionContext) -> OperationalError | None:
    """Turn a lock timeout into `LockedError`, and any lost or read-only connection into `OperationalError`.

    psycopg2 reports some lost connections as a bare DatabaseError, which would pass for a fault of ours.
    """
    if isinstance(context.original_exception, LockNotAvailable):
        return LockedError(context.statement, None, context.original_exception)
    if isinstance(context.original_exception, ReadOnlySqlTransaction):
        context.is_disconnect = True
    if not (context.is_disconnect and context.sqlalchemy_exception):
        return None
    return OperationalError(context.statement, None, context.original_exception, connection_invalidated=True)


def postgres_clock(conn: Connection) -> float:
    """The server's time, in seconds since the epoch."""
    return float(conn.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())


def lock_for_migration(conn: Connection) -> None:
    if is_postgres(conn):
        limit_lock_waits(conn, 0, only_this_one=True)
        conn.execute(func.pg_advisory_xact_lock(MIGRATION_LOCK).select())


def limit_idle_transactions(conn: Connection, seconds: float, *, only_this_one: bool = False) -> None:
    """Set how long a transaction may be idle, in place of `IDLE_SECONDS`. 0 is no limit."""
    _set_time(conn, "idle_in_transaction_session_timeout", seconds, only_this_one)


def limit_lock_waits(conn: Connection, seconds: float, *, only_this_one: bool = False) -> None:
    """Set how long a statement waits for a lock, in place of `LOCK_SECONDS`. 0 is no limit."""
    _set_time(conn, "lock_timeout", seconds, only_this_one)


@contextmanager
def brief_lock_waits(conn: Connection, seconds: float) -> Iterator[None]:
    """Shorten the wait for locks within the block only, since the commit may have to wait for others that notify."""
    limit_lock_waits(conn, seconds, only_this_one=True)
    yield
    limit_lock_waits(conn, LOCK_SECONDS, only_this_one=True)


def _set_time(conn: Connection, setting: str, seconds: float, only_this_one: bool) -> None:
    if is_postgres(conn):
        conn.exec_driver_sql(f"SET {'LOCAL' if only_this_one else 'SESSION'} {setting} = {seconds * 1000:.0f}")


def limit_statements(engine: Engine, seconds: float) -> None:
    """Limit the time of each statement of an engine whose connections are in no transaction."""
    if is_postgres(engine):
        statement = f"SET statement_timeout = {seconds * 1000:.0f}"
        event.listen(engine, "connect", lambda driver, _: driver.cursor().execute(statement))
        engine.dispose()


def is_timeout(error: DBAPIError) -> bool:
    return getattr(error.orig, "pgcode", None) == "57014"


def size_of(conn: Connection | Engine, column: ColumnElement[str]) -> ColumnElement[int]:
    """The size of a text, which Postgres knows without reading it."""
    return func.octet_length(column) if is_postgres(conn) else func.length(column)


def insert(conn: Connection | Engine, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return postgresql.insert(table) if is_postgres(conn) else sqlite.insert(table)


def upsert(conn: Connection, *batches: tuple[Table, Sequence[msgspec.Struct]]) -> None:
    """Write whole rows, each at most once, replacing those with the same primary key."""
    filled = [(table, rows) for table, rows in batches if rows]
    if sum(len(rows) for _, rows in filled) > LARGEST_WRITE:
        for table, rows in filled:
            for some in chunks(rows, LARGEST_WRITE):
                upsert(conn, (table, some))
    elif not is_postgres(conn):
        for table, rows in filled:
            conn.execute(_sqlite_upsert(table), [_by_column(row) for row in rows])
    elif filled:
        for table, _ in filled:
            _prepare(conn, f"upsert_{table.name} (json)", _postgres_upsert(table))
        # One round trip, and JSON so that no Python runs for each row.
        conn.exec_driver_sql(
            ";".join(f"EXECUTE upsert_{table.name} (%s)" for table, _ in filled),
            tuple(msgspec.json.encode(rows).decode() for _, rows in filled),
        )


def _by_column(row: msgspec.Struct) -> dict[str, Any]:
    return dict(zip(row.__struct_encode_fields__, msgspec.structs.astuple(row), strict=True))


def delete_of_instances(conn: Connection, table: Table, keys: Sequence[tuple[int, str, int]]) -> None:
    """Delete a table's rows of some task instances, each given as run, task id and map index.

    A long `IN` list of such keys is not planned as one index lookup for each.
    """
    match = "run = {} AND task_id = {} AND map_index = {}"
    for some in map(list, chunks(keys, LARGEST_WRITE)):
        if is_postgres(conn):
            lookup = f"SELECT ctid FROM {table.name} WHERE {match.format('(k->>0)::bigint', 'k->>1', '(k->>2)::int')}"
            # The OFFSET keeps the planner from making a join of it.
            found = f"SELECT one.ctid FROM jsonb_array_elements(%s) AS k, LATERAL ({lookup} OFFSET 0) AS one"
            statement = f"DELETE FROM {table.name} WHERE ctid = ANY(ARRAY({found}))"
            conn.exec_driver_sql(statement, (msgspec.json.encode(some).decode(),))
        else:
            conn.exec_driver_sql(f"DELETE FROM {table.name} WHERE {match.format(*'???')}", some)


def delete_some(conn: Connection, table: Table, condition: ColumnElement[bool], most: int) -> int:
    """Delete up to so many of the rows that meet a condition, and return how many went."""
    place: ColumnElement[Any] = literal_column("ctid" if is_postgres(conn) else "rowid")
    found = table.select().with_only_columns(place).select_from(table).where(condition).limit(most).correlate(None)
    # With IN, Postgres would read the whole table.
    is_found = place == any_(func.array(found.scalar_subquery())) if is_postgres(conn) else place.in_(found)
    return conn.execute(table.delete().where(is_found)).rowcount


def lock_runs(conn: Connection, generation: int, ids: list[int]) -> dict[int, int]:
    """Lock the lease and the runs that are free, and return their revisions: none, if the lease has changed hands."""
    query = "SELECT dag_run.id, revision FROM dag_run, installation WHERE generation = {} AND dag_run.id {}"
    if is_postgres(conn):
        locks = "FOR NO KEY UPDATE OF installation FOR NO KEY UPDATE OF dag_run SKIP LOCKED"
        _prepare(conn, "lock_runs (bigint, bigint[])", query.format("$1", f"= ANY($2) {locks}"))
        found = conn.exec_driver_sql("EXECUTE lock_runs (%s, %s)", (generation, ids))
    else:
        query = query.format("?", "IN (SELECT value FROM json_each(?))")
        found = conn.exec_driver_sql(query, (generation, msgspec.json.encode(ids).decode()))
    return {row.id: row.revision for row in found.all()}


def _prepare(conn: Connection, signature: str, statement: str) -> None:
    """Prepare a statement once on each connection. Those of a small commit take longer to plan than to run."""
    if signature not in (prepared := conn.info.setdefault("prepared", set())):
        conn.exec_driver_sql(f"PREPARE {signature} AS {statement}")
        prepared.add(signature)


def _replaced(table: Table) -> list[Column[Any]]:
    return [column for column in table.c if not (column.primary_key or NOT_REPLACED in column.info)]


@cache
def _sqlite_upsert(table: Table) -> sqlite.Insert:
    statement = sqlite.insert(table)
    changes = {column.name: statement.excluded[column.name] for column in _replaced(table)}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)


@cache
def _postgres_upsert(table: Table) -> str:
    keys = ", ".join(f'"{column.name}"' for column in table.primary_key)
    changes = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in _replaced(table))
    return (
        f'INSERT INTO "{table.name}" SELECT * FROM json_populate_recordset(NULL::"{table.name}", $1) '
        f"ON CONFLICT ({keys}) DO UPDATE SET {changes}"
    )


def notify(conn: Connection, channel: str) -> None:
    """Wake the channel's listeners when this transaction commits."""
    if is_postgres(conn):
        conn.exec_driver_sql(f"NOTIFY rayflow_{channel}")


def listen(engine: Engine, channel: str) -> Iterator[None]:
    """Yield once when listening has begun, then whenever something may have changed.

    Raises if the link breaks, or the server turns read-only.
    """
    # Not from the pool, which would try to reset it once it has broken, and log a traceback.
    driver: Any = engine.pool._creator()  # type: ignore[call-arg]
    with closing(driver):
        if is_postgres(engine):
            driver.autocommit = True
            driver.cursor().execute(f"LISTEN rayflow_{channel}")
            while True:
                yield
                _await_notification(driver)
        seen = None
        while True:
            if (version := driver.execute("PRAGMA data_version").fetchone()) != seen:
                seen = version
                yield
            time.sleep(SQLITE_POLL_SECONDS)


def _await_notification(driver: Any) -> None:
    while not driver.notifies:
        if select.select([driver], [], [], LISTENER_CHECK_SECONDS)[0]:
            driver.poll()
        elif not _takes_writes(driver):
            raise psycopg2.OperationalError("The server has turned read-only")
    driver.notifies.clear()


def continue_numbering(conn: Connection, table: Table) -> None:
    """After rows were inserted with their ids, have new ones come after them."""
    if is_postgres(conn) and (column := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(f'"{table.name}"', column.name)
        conn.execute(func.setval(sequence, func.coalesce(func.max(column), 0) + 1, False).select())


def snapshot_isolation(engine: Engine) -> Engine:
    """Return an engine on which a transaction's statements all see the same moment, as SQLite's do already."""
    return engine.execution_options(isolation_level="REPEATABLE READ") if is_postgres(engine) else engine
