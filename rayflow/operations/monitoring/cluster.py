"""The nodes, their workers and the queue, which only the leader knows."""

import msgspec

from rayflow.model.api.cluster_view import ClusterView
from rayflow.operations.runs.pending_reason import SCHEDULER_PATIENCE
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Database

CLUSTER_QUESTION = "cluster"


def cluster_view(database: Database) -> ClusterView | None:
    """None when no scheduler answers."""
    answer = component_rpc.ask(database, "scheduler", CLUSTER_QUESTION, SCHEDULER_PATIENCE)
    return msgspec.json.decode(answer, type=ClusterView) if answer else None
