"""The nodes, their workers and the queue, which only the leader knows."""

from dataclasses import replace

import msgspec

from rayflow.model.api.cluster_view import ClusterView, TeamUse
from rayflow.model.api.rest_teams import TeamInfo
from rayflow.operations.runs.pending_reason import SCHEDULER_TIMEOUT
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Database

CLUSTER_QUESTION = "cluster"


def cluster_view(database: Database) -> ClusterView | None:
    """Ask the leading scheduler for its view of the cluster. Return None if none answers."""
    answer = component_rpc.ask(database, "scheduler", CLUSTER_QUESTION, SCHEDULER_TIMEOUT)
    return msgspec.json.decode(answer, type=ClusterView) if answer else None


def with_use(teams: list[TeamInfo], view: ClusterView | None) -> list[TeamInfo]:
    """Add what each team holds and waits for. A team that the scheduler has yet to hear of has nothing."""
    if view is None:
        return teams
    uses = {use.name: use for use in view.teams}
    return [replace(team, use=uses.get(team.name) or TeamUse(team.name, 0, {}, 0, 0, 0)) for team in teams]
