"""The lease that makes one scheduler the leader. Each change of hands raises its generation."""

from msgspec import Struct
from sqlalchemy import Connection, select, update

from rayflow.store.db.schema import installation

columns = installation.c


class LeaseLostError(Exception):
    pass


class Lease(Struct, frozen=True):
    generation: int
    leader: str | None
    # A counter and not a time, so that no two machines' clocks are ever compared.
    beat: int


def read(conn: Connection) -> Lease:
    return Lease(*conn.execute(select(columns.generation, columns.leader, columns.beat)).one())


def take(conn: Connection, seen: Lease, leader: str) -> int | None:
    """Take the lease if it is still as it was seen, and return the new generation."""
    taken = update(installation).where(columns.generation == seen.generation, columns.beat == seen.beat)
    generation = seen.generation + 1
    return generation if conn.execute(taken.values(generation=generation, leader=leader)).rowcount else None


def renew(conn: Connection, generation: int) -> None:
    """Renew the lease, which holds off any takeover until the transaction ends. Raise if it has changed hands."""
    renewed = conn.execute(update(installation).where(columns.generation == generation).values(beat=columns.beat + 1))
    if not renewed.rowcount:
        raise LeaseLostError


def give_up(conn: Connection, generation: int) -> None:
    conn.execute(update(installation).where(columns.generation == generation).values(leader=None))
