import socketserver
import threading
from contextlib import closing

import pytest
from sqlalchemy import text

from rayflow.store.db.database import OUTAGES, Database

TURN_READ_ONLY = text("SET default_transaction_read_only = on")
BACKEND = text("SELECT pg_backend_pid()")


@pytest.fixture
def database(postgres):
    database = Database(postgres.new_database())
    yield database
    database.close()


@pytest.mark.parametrize("kind", ["read", "write"])
def test_a_pooled_connection_is_reused_until_it_turns_read_only(database, kind):
    with getattr(database, kind)() as conn:
        first = conn.scalar(BACKEND)
    with getattr(database, kind)() as conn:
        assert conn.scalar(BACKEND) == first
        conn.execute(TURN_READ_ONLY)
    with getattr(database, kind)() as conn:
        assert conn.scalar(BACKEND) != first


def test_a_write_that_is_refused_as_read_only_counts_as_a_lost_connection(database):
    with database.engine.connect() as conn:
        conn.execute(TURN_READ_ONLY)
        conn.commit()
        with pytest.raises(OUTAGES) as raised:
            conn.execute(text("CREATE TABLE refused (id int)"))
    assert raised.value.connection_invalidated


@pytest.mark.parametrize(
    ("servers", "hosts", "ports"),
    [("one:5432,two:5433", "one,two", "5432,5433"), ("one,two:6", "one,two", ",6"), ("[::1]:5,two", "::1,two", "5,")],
)
def test_a_url_may_name_several_servers_as_libpq_does(servers, hosts, ports):
    engine = Database(f"postgresql://me:a,b%40c@{servers}/name?sslmode=require").engine
    _, given = engine.dialect.create_connect_args(engine.url)
    rest = {"user": "me", "password": "a,b@c", "dbname": "name", "sslmode": "require"}
    assert given == {"host": hosts, "port": ports, **rest}


def test_a_server_that_is_gone_is_not_tried_again_for_each_connection(postgres):
    """If it is silent, each try takes the whole timeout."""

    def turn_away(connection, *_):
        knocks.append(connection.recv(4096))
        fields = b"SFATAL\0C57P03\0Mthe database system is shutting down\0\0"
        connection.sendall(b"E" + (4 + len(fields)).to_bytes(4) + fields)

    knocks = []
    with socketserver.TCPServer(("127.0.0.1", 0), turn_away) as gone:
        threading.Thread(target=gone.serve_forever, args=[0.01], daemon=True).start()
        url = postgres.new_database().replace("host=", "host=127.0.0.1,") + f"&port={gone.server_address[1]},5432"
        url += "&sslmode=disable&gssencmode=disable"
        with closing(Database(url)) as database, database.read():
            first = len(knocks)
            with database.read(), database.read():
                assert len(knocks) == first > 0
        gone.shutdown()
