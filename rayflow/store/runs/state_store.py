"""The state stores of task instances and assets."""

from datetime import datetime

import msgspec
from sqlalchemy import Connection, delete, func, select

from rayflow.model.protocol.task_queries import StateOwner
from rayflow.store.db import dialects
from rayflow.store.db.schema import kept_state

entry = kept_state.c


def _names(owner: StateOwner) -> list[str]:
    """List the names that an owner's entries may have.

    They are written under the first. Release 0.1.0 has left an item's under its index.
    """
    places = [owner.item, owner.map_index] if owner.item else [owner.map_index]
    return [msgspec.json.encode((owner.asset, owner.run, owner.task_id, place)).decode() for place in places]


def get(conn: Connection, owner: StateOwner, key: str, now: datetime) -> str | None:
    is_current = entry.expires_at.is_(None) | (entry.expires_at > now)
    value: str | None = conn.scalar(
        select(entry.value).where(entry.owner.in_(_names(owner)), entry.key == key, is_current)
    )
    return value


def put(conn: Connection, owner: StateOwner, key: str, value: str, expires_at: datetime | None) -> None:
    name, *older = _names(owner)
    if older:
        conn.execute(delete(kept_state).where(entry.owner.in_(older), entry.key == key))
    changes = {"value": value, "expires_at": expires_at}
    statement = dialects.insert(conn, kept_state).values(owner=name, key=key, run=owner.run, **changes)
    conn.execute(statement.on_conflict_do_update(index_elements=kept_state.primary_key, set_=changes))


def remove(conn: Connection, owner: StateOwner, key: str | None) -> None:
    """Delete one entry or, with no key, all that the owner has."""
    statement = delete(kept_state).where(entry.owner.in_(_names(owner)))
    conn.execute(statement if key is None else statement.where(entry.key == key))


def of_asset(asset: str, team: str | None) -> StateOwner:
    """Each team has a store of its own for an asset, since a store may hold secrets and pickles."""
    return StateOwner(asset, task_id=team or "")


def remove_those_of_assets(conn: Connection, team: str) -> None:
    (name,) = _names(of_asset("", team))
    ending = name.removeprefix('[""')
    conn.execute(
        delete(kept_state).where(
            entry.run.is_(None), func.substr(entry.owner, func.length(entry.owner) - len(ending) + 1) == ending
        )
    )
