"""The installation's name and signing key, which are generated with the database."""

from msgspec import Struct
from sqlalchemy import Connection, select

from rayflow.store.db.schema import installation


class Installation(Struct, frozen=True):
    # Random, so that two Rayflows can share a Ray cluster or a machine.
    name: str
    signing_key: str


def get_installation(conn: Connection) -> Installation:
    return Installation(*conn.execute(select(installation.c.name, installation.c.signing_key)).one())
