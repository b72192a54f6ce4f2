"""Giving a new leader the GPU time that each team has had lately, by which idle GPUs are lent."""

from datetime import datetime, timedelta

from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.team_usage import HALF_LIFE_SECONDS
from rayflow.core.cluster.workers import NodeKey
from rayflow.store.db.database import Connection
from rayflow.store.runs import recent_gpus

# What is older counts for less than a sixtieth.
SPAN = timedelta(seconds=6 * HALF_LIFE_SECONDS)
# A change of leader must not take long.
MOST_ATTEMPTS = 20_000


def recall(reader: Connection, registry: WorkerRegistry, now: datetime) -> None:
    if not registry.quotas.teams:
        return
    for row in recent_gpus.attempts_since(reader, now - SPAN, MOST_ATTEMPTS):
        node = registry.nodes.get(NodeKey(row.executor, row.node))
        began, ended = (max((now - moment).total_seconds(), 0) for moment in (row.start_date, row.end_date or now))
        registry.quotas.usage.remember(row.team, node.gpu_type if node else None, row.gpus, began, ended)
