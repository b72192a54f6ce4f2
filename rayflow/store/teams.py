"""Teams and their quotas."""

import msgspec
from sqlalchemy import Connection, select

from rayflow.model.teams import Quota, Team
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import team


def all_teams(conn: Connection) -> list[Team]:
    return list(map(_as_team, conn.execute(select(team).order_by(team.c.name))))


def _as_team(row: Record) -> Team:
    by_type = msgspec.json.decode(row.by_type, type=dict[str, Quota])
    return Team(row.name, Quota(row.gpus, row.max_gpus, row.weight), by_type)
