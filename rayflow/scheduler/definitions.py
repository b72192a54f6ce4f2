"""What the leader knows of DAGs, pools, teams and backfills."""

from collections.abc import Collection

from cachetools import LRUCache

from rayflow.core.cluster.quotas import Quotas
from rayflow.core.queueing.limits import ConcurrencyLimits
from rayflow.core.queueing.run_queue import RunQueues
from rayflow.core.runs.graph import Graph
from rayflow.model.bundles import SUBMITTED, split_key
from rayflow.model.rows import RunHead, RunRow
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.run_creation import RunCreator
from rayflow.settings import Settings
from rayflow.store import pools, teams
from rayflow.store.coordination import outbox
from rayflow.store.coordination.outbox import Subject
from rayflow.store.db.database import Connection, Database
from rayflow.store.definitions import schedules, versions
from rayflow.store.runs import backfills

CACHED_TASKS = 50_000


class Definitions:
    def __init__(
        self, settings: Settings, database: Database, limits: ConcurrencyLimits, quotas: Quotas, run_queues: RunQueues
    ) -> None:
        self._settings = settings
        self._database = database
        self._limits = limits
        self._quotas = quotas
        self._run_queues = run_queues
        self.run_creator = RunCreator(settings.scheduler, run_queues)
        self._graphs = LRUCache[int, Graph](CACHED_TASKS, lambda graph: min(len(graph.tasks) + 1, CACHED_TASKS))

    def read_all(self, reader: Connection) -> None:
        self._limits.set_pools(pools.pool_sizes(reader))
        self._quotas.set_teams(teams.all_teams(reader))
        self._read_dags(reader, None)

    def on_messages(self, reader: Connection, messages: outbox.Pending) -> set[str]:
        """Read what others have changed, and return the pools that now count their tasks differently."""
        keys = messages.keys
        if keys[Subject.DAG]:
            self._read_dags(reader, keys[Subject.DAG])
        if keys[Subject.BACKFILL]:
            self._read_backfills(reader, set(map(int, keys[Subject.BACKFILL])))
        if keys[Subject.TEAM]:
            self._quotas.set_teams(teams.all_teams(reader))
        self.run_creator.note_events(keys[Subject.ASSET])
        return self._limits.set_pools(pools.pool_sizes(reader)) if keys[Subject.POOL] else set()

    def read_missing(self, reader: Connection, heads: Collection[RunHead]) -> None:
        """Read these runs' DAGs and backfills if they are unknown, since a run's message may come before theirs."""
        if unknown := {head.dag_id for head in heads if not self.run_creator.knows(head.dag_id)}:
            self._read_dags(reader, unknown)
        if backfills := {
            one.backfill_id for one in heads if one.backfill_id and not self._run_queues.knows(one.backfill_id)
        }:
            self._read_backfills(reader, backfills)

    def graph_of(self, run: RunRow | RunHead) -> Graph:
        if (graph := self._graphs.get(run.version_id)) is None:
            with RunErrorBoundary(run.id), self._database.read() as reader:
                graph = Graph(versions.get_spec(reader, run.version_id), self._settings.core.max_map_length)
            self._graphs[run.version_id] = graph
        return graph

    def _read_dags(self, reader: Connection, dag_ids: Collection[str] | None) -> None:
        entries = schedules.entries(reader, dag_ids)
        self.run_creator.update(entries)
        for dag_id, entry in entries.items():
            self._limits.set_paused(dag_id, entry.is_paused)
            limit = 0 if entry.is_paused else entry.header.max_active_runs
            self._run_queues.set_limit(dag_id, limit, is_by_team=split_key(entry.file)[0] == SUBMITTED)
        for deleted in set(dag_ids or ()) - entries.keys():
            self.run_creator.remove(deleted)
            self._limits.set_paused(deleted, False)
            self._run_queues.set_limit(deleted, 0)

    def _read_backfills(self, reader: Connection, ids: Collection[int]) -> None:
        for row in backfills.backfill_limits(reader, ids):
            self._run_queues.set_limit(
                row.id, 0 if row.is_paused else row.max_active_runs, is_backwards=row.run_backwards
            )
