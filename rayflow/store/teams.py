"""Teams, their quotas, and what belongs to them."""

from collections.abc import Iterator, Sequence

import msgspec
from sqlalchemy import Connection, select, update

from rayflow.model.teams import Quota, Team
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects, schema
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import account, dag_run, team
from rayflow.store.runs import state_store

_table = KeyedTable(team)
# What a team cannot be deleted with, by the column that names each.
_BELONGINGS = {
    "users": account.c.username,
    "DAGs": schema.dag.c.dag_id,
    "uploaded bundles": schema.upload.c.name,
    "Variables": schema.variable.c.key,
    "Connections": schema.connection.c.conn_id,
}
# What outlasts its team.
_HISTORY = (dag_run, schema.dag_version, schema.gpu_usage, schema.asset_event, schema.data_key)


def all_teams(conn: Connection) -> list[Team]:
    return list(map(_as_team, conn.execute(select(team).order_by(team.c.name))))


def get_team(conn: Connection, name: str, *, lock: bool = False) -> Team | None:
    row = _table.get(conn, name, lock=lock)
    return _as_team(row) if row else None


def hold(conn: Connection, name: str) -> bool:
    """Keep a team from being deleted until the transaction ends. Return False if there is none of that name."""
    query = select(team.c.name).where(team.c.name == name).with_for_update(read=True, key_share=True)
    return conn.scalar(query) is not None


def add_if_absent(conn: Connection, name: str) -> None:
    _table.add(conn, _as_row(Team(name)))


def save(conn: Connection, changed: Team) -> None:
    _table.put(conn, _as_row(changed))
    _announce(conn, changed.name)


def remove(conn: Connection, name: str, *, remembered_as: str) -> None:
    for table in _HISTORY:
        conn.execute(update(table).where(table.c.team == name).values(team=remembered_as))
    state_store.remove_those_of_assets(conn, name)
    _table.remove(conn, name)
    _announce(conn, name)


def exist_or_existed(conn: Connection) -> bool:
    of_a_team = select(schema.dag_version.c.id).where(schema.dag_version.c.team.is_not(None))
    return bool(conn.scalar(select(select(team).exists() | of_a_team.exists())))


def with_snapshot(conn: Connection, snapshot_id: str) -> Iterator[str | None]:
    """Yield the teams that have had a snapshot as their code, those that are quickest to find first."""
    dag, file = schema.dag.c, schema.dag_file.c
    current = select(dag.team).where(dag.file == file.file, file.snapshot_id == snapshot_id)
    yield from conn.scalars(current.distinct()).all()
    for columns in (schema.upload.c, schema.dag_version.c, dag_run.c):
        yield from conn.scalars(select(columns.team).where(columns.snapshot_id == snapshot_id).distinct()).all()


def members(conn: Connection) -> Sequence[Record]:
    query = select(account.c.team, account.c.username).where(account.c.team.is_not(None))
    return conn.execute(query.order_by(account.c.username)).all()


def belongings(conn: Connection, name: str, most: int) -> dict[str, Sequence[str]]:
    """Return, by kind, the first names of what a team still has."""
    queries = {kind: select(key).where(key.table.c.team == name).order_by(key) for kind, key in _BELONGINGS.items()}
    unfinished = select(dag_run.c.dag_id + "/" + dag_run.c.run_id).where(dag_run.c.end_date.is_(None))
    queries["unfinished runs"] = unfinished.where(dag_run.c.team == name).order_by(dag_run.c.id)
    return {kind: names for kind, query in queries.items() if (names := conn.scalars(query.limit(most)).all())}


def _announce(conn: Connection, name: str) -> None:
    outbox.send(conn, outbox.Subject.TEAM, [name])
    # A bundle may have been waiting for its team.
    dialects.notify(conn, "processor")


def _as_team(row: Record) -> Team:
    by_type = msgspec.json.decode(row.by_type, type=dict[str, Quota])
    return Team(row.name, Quota(row.gpus, row.max_gpus, row.weight), by_type)


def _as_row(one: Team) -> dict[str, object]:
    return {"name": one.name, "by_type": msgspec.json.encode(one.by_type).decode(), **msgspec.structs.asdict(one.quota)}
