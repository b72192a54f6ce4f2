"""The watchers of the assets that unpaused DAGs are scheduled on."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

import msgspec

from rayflow.model.assets import AssetSpec, AssetUpdate, EventSource, leaves_of
from rayflow.model.dag_spec import DagHeader
from rayflow.model.deferral import TriggerSpec
from rayflow.model.errors import RayflowError
from rayflow.store.db.paging import Record
from rayflow.triggerer.messages import Ended, Job, WatcherEvent
from rayflow.triggerer.runner_pool import RunnerPool

log = logging.getLogger(__name__)

SECONDS_AFTER_A_CRASH = 60

# With its team, whose Connections it uses.
Watched = tuple[TriggerSpec, str | None]


@lru_cache(4096)
def _watched_in(header: str) -> list[AssetSpec]:
    condition = msgspec.json.decode(header, type=DagHeader).schedule.assets
    return [leaf for leaf in leaves_of(condition) if isinstance(leaf, AssetSpec) and leaf.watchers] if condition else []


class AssetWatchers:
    """Starts and stops watchers as DAGs change.

    However many DAGs and assets of a team have the same trigger, it runs once, since it may consume what it sees.
    """

    def __init__(self, pool: RunnerPool, unseal: Callable[[str], str]) -> None:
        self._pool, self._unseal = pool, unseal
        self._keys = itertools.count(-1, -1)
        self._jobs: dict[Watched, Job] = {}
        # Kept after a watcher is stopped, since its last event may still be on its way.
        self._assets: dict[int, tuple[str | None, list[AssetSpec]]] = {}
        self._not_before: dict[Watched, float] = {}

    def follow(self, dags: Iterable[Record]) -> None:
        wanted: dict[Watched, tuple[Job, dict[str, AssetSpec]]] = {}
        for dag in dags:
            for asset in _watched_in(dag.header):
                for name, stored in asset.watchers.items():
                    if (trigger := self._opened(name, stored)) is None:
                        continue
                    owner = f"the watcher {name!r} of the asset {asset.name!r}"
                    job = Job(0, trigger, dag.snapshot_id, None, owner, dag.team)
                    wanted.setdefault((trigger, dag.team), (job, {}))[1][asset.name] = asset
        for watched, job in list(self._jobs.items()):
            if watched not in wanted or self._pool.code_of(wanted[watched][0]) != self._pool.code_of(job):
                self._pool.cancel(self._jobs.pop(watched).key)
        for watched, (job, assets) in wanted.items():
            if watched not in self._jobs and time.monotonic() >= self._not_before.get(watched, 0):
                self._jobs[watched] = msgspec.structs.replace(job, key=next(self._keys))
                self._pool.start(self._jobs[watched])
            if watched in self._jobs:
                self._assets[self._jobs[watched].key] = job.team, list(assets.values())

    def _opened(self, name: str, stored: TriggerSpec) -> TriggerSpec | None:
        try:
            return TriggerSpec(stored.classpath, self._unseal(stored.kwargs))
        except RayflowError as error:
            log.error("The watcher %r cannot be started. %s", name, error)
            return None

    def updates(self, events: Iterable[WatcherEvent]) -> dict[str | None, list[tuple[AssetUpdate, EventSource]]]:
        """Return, by team, the updates of assets that some events stand for."""
        by_team: dict[str | None, list[tuple[AssetUpdate, EventSource]]] = defaultdict(list)
        for seen in events:
            team, assets = self._assets[seen.key]
            by_team[team].extend((AssetUpdate(asset, seen.extra), EventSource()) for asset in assets)
        return by_team

    def on_crash(self, ended: Ended) -> None:
        for watched, job in list(self._jobs.items()):
            if job.key == ended.key:
                log.warning("%s will be started again in %d s. %s", job, SECONDS_AFTER_A_CRASH, ended.fired.error)
                self._not_before[watched] = time.monotonic() + SECONDS_AFTER_A_CRASH
                del self._jobs[watched]
