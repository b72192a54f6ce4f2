"""The nodes, their workers and the queue, which only the leader knows."""

import msgspec

from rayflow.model.api.cluster_view import ClusterView
from rayflow.operations.runs.pending_reason import SCHEDULER_TIMEOUT
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Database

CLUSTER_QUESTION = "cluster"


def cluster_view(database: Database) -> ClusterView | None:
    """Ask the leading scheduler for its view of the cluster. Return None if none answers."""
    answer = component_rpc.ask(database, "scheduler", CLUSTER_QUESTION, SCHEDULER_TIMEOUT)
    return msgspec.json.decode(answer, type=ClusterView) if answer else None
