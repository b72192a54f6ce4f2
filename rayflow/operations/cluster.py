"""The nodes, their workers and the queue, which only the leader knows."""

import msgspec

from rayflow.model.api.cluster_view import ClusterView
from rayflow.operations.why import SCHEDULER_PATIENCE
from rayflow.store import inquiries
from rayflow.store.database import Database

CLUSTER_QUESTION = "cluster"


def cluster_view(database: Database) -> ClusterView | None:
    """None when no scheduler answers."""
    answer = inquiries.ask(database, "scheduler", CLUSTER_QUESTION, SCHEDULER_PATIENCE)
    return msgspec.json.decode(answer, type=ClusterView) if answer else None
