from sqlalchemy import select

from rayflow.store import pools
from rayflow.store.db import schema
from rayflow.store.db.dialects import among


def test_a_list_may_be_longer_than_any_database_can_bind_and_stays_text(database):
    awkward = "it's 100% :odd \\ ? %s %(x)s __[POSTCOMPILE_x]"
    with database.write() as conn:
        pools.table.put(conn, {"name": awkward, "slots": 1})
        names = [awkward, "') OR 1=1 --", *map(str, range(260_000))]
        query = select(schema.pool.c.name).where(among(conn, schema.pool.c.name, names))
        assert conn.scalars(query).all() == [awkward]
