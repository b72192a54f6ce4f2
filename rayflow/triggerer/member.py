"""One triggerer among any number: it claims its share of the waits, and records how they end."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING

from rayflow.model.dag_spec import instance_name
from rayflow.model.deferral import Fired, TriggerSpec
from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.model.protocol.tokens import triggerer_token
from rayflow.operations.liveness import is_dead, this_process
from rayflow.settings import Settings
from rayflow.storage.sealing import Keyring
from rayflow.store.assets import asset_events
from rayflow.store.coordination import heartbeats, triggerers
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.installation import get_installation
from rayflow.store.definitions import dags
from rayflow.store.runs import waits
from rayflow.triggerer.asset_watchers import AssetWatchers
from rayflow.triggerer.messages import Ended, Job, Logged, Waiter, WatcherEvent, is_watcher
from rayflow.triggerer.runner_pool import RunnerPool

if TYPE_CHECKING:
    from rayflow.operations.secrets.secrets_store import SecretsStore

log = logging.getLogger(__name__)


class Member:
    """This triggerer's work in the database. Any step may be repeated after an outage."""

    def __init__(self, settings: Settings, database: Database, post: Callable[[Callable[[], None]], None]) -> None:
        self._settings, self._database = settings, database
        with self._write() as conn:
            self._id = triggerers.join(conn, this_process())
            installation = get_installation(conn)
        config = NodeConfig(installation.name, settings.storage_url, settings.execution_api_url)
        self.pool = RunnerPool(config, partial(triggerer_token, installation.signing_key, self._id), post)
        self._watchers = AssetWatchers(self.pool, lambda kwargs: self._keyring.open(kwargs).text)
        # The waits that it runs, each with when it runs out of time.
        self._waits: dict[int, datetime | None] = {}
        self._is_sure_of_waits = True
        # Each triggerer's last beat, and when that was first seen.
        self._beats: dict[int, tuple[int, float]] = {}

    def after_outage(self) -> None:
        """Forget what an outage makes uncertain: a commit may have been made unconfirmed, and the others could not
        beat.
        """
        self._is_sure_of_waits = False
        self._beats.clear()

    def beat(self) -> bool:
        """Send a heartbeat, remove the triggerers that are dead, and return whether this one is still a member."""
        threshold, now = self._settings.triggerer.triggerer_health_check_threshold, time.monotonic()
        with self._write() as conn:
            heartbeats.beat(conn, "triggerer", datetime.now(UTC))
            if not triggerers.beat(conn, self._id):
                return False
            for other in triggerers.members(conn):
                if other.id not in self._beats or self._beats[other.id][0] != other.beat:
                    self._beats[other.id] = other.beat, now
                is_replaced = other.process == this_process() or is_dead(other.process)
                if other.id != self._id and (is_replaced or now - self._beats[other.id][1] > threshold):
                    log.warning("The triggerer %s is gone, so its waits move to others", other.process)
                    triggerers.remove(conn, other.id)
        self.pool.maintain()
        return True

    def leave(self) -> None:
        with self._write() as conn:
            triggerers.remove(conn, self._id)

    def follow_waits(self) -> None:
        """Claim and start new waits, and cancel those that have ended or moved."""
        with self._database.read() as reader:
            claimed = self._claim(reader) if triggerers.has_unclaimed(reader) else ()
            self._start(reader, claimed)
            # Counting is far cheaper than listing, and only this triggerer adds to its own waits.
            if self._is_sure_of_waits and (
                not self._waits or triggerers.count_held(reader, self._id) == len(self._waits)
            ):
                return
            held, now = triggerers.held(reader, self._id), datetime.now(UTC)
            self._start(reader, held - self._waits.keys())
            # Once it has been given up for dead, its waits are not over. They have only moved.
            is_member = triggerers.is_member(reader, self._id)
        for gone in self._waits.keys() - held:
            due_at = self._waits.pop(gone)
            self.pool.cancel(gone, is_killed=is_member and (due_at is None or now < due_at))
        self._is_sure_of_waits = True

    def follow_watchers(self) -> None:
        """Run the watchers of assets if this is the oldest triggerer, and otherwise none."""
        with self._database.read() as reader:
            watching = dags.with_watchers(reader)
            is_oldest = bool(watching) and [member.id for member in triggerers.members(reader)][:1] == [self._id]
        self._watchers.follow(watching if is_oldest else ())

    def record(self) -> None:
        """Write all that the runners have reported, in one transaction."""
        reports = self.pool.reports
        endings: dict[int, Fired] = {}
        lines: dict[int, list[str]] = defaultdict(list)
        for one in reports:
            if isinstance(one, Logged):
                lines[one.key].append(one.text)
            elif isinstance(one, Ended) and not is_watcher(one.key):
                endings.setdefault(one.key, one.fired)
        updates = self._watchers.updates(one for one in reports if isinstance(one, WatcherEvent))
        with self._write() as conn:
            triggerers.add_to_logs(conn, {wait: "".join(texts) for wait, texts in lines.items()})
            if endings:
                waits.fire(conn, endings, self._id)
            for team, own in updates.items():
                asset_events.record(conn, own, datetime.now(UTC), team)
        for one in reports:
            if isinstance(one, WatcherEvent):
                self.pool.acknowledge(one.key)
            elif isinstance(one, Ended) and is_watcher(one.key):
                self._watchers.on_crash(one)
        for wait in endings:
            self._waits.pop(wait, None)
            self.pool.cancel(wait)
        reports.clear()

    @contextmanager
    def _write(self) -> Iterator[Connection]:
        """Open a transaction that ends if this process freezes, since its locks would stop the others taking over."""
        threshold = self._settings.triggerer.triggerer_health_check_threshold
        with self._database.write() as conn:
            dialects.limit_idle_transactions(conn, threshold, only_this_one=True)
            yield conn

    def _claim(self, reader: Connection) -> Collection[int]:
        ids = [member.id for member in triggerers.members(reader)]
        if self._id not in ids:
            return ()
        overdue = datetime.now(UTC) - timedelta(seconds=self._settings.triggerer.job_heartbeat_sec)
        share = triggerers.share(ids.index(self._id), len(ids), overdue)
        if not triggerers.has_unclaimed(reader, share):
            return ()
        with self._write() as conn:
            # The beat locks its row, so that nobody removes it and leaves these waits with no triggerer.
            return triggerers.claim(conn, self._id, share) if triggerers.beat(conn, self._id) else ()

    def _start(self, reader: Connection, ids: Collection[int]) -> None:
        for row in triggerers.describe(reader, ids):
            self._waits[row.id] = row.due_at
            try:
                trigger = TriggerSpec(row.classpath, self._secrets_store.decrypt(row.kwargs))
            except RayflowError as error:
                self.pool.reports.append(Ended(row.id, Fired(error=str(error))))
                continue
            waiter = Waiter(row.dag_id, row.task_id, row.run_id, row.map_index, row.try_number)
            owner = f"{row.dag_id}.{instance_name(row.task_id, row.map_index)} ({row.run_id})"
            self.pool.start(Job(row.id, trigger, row.snapshot_id, waiter, owner, row.team))

    @cached_property
    def _keyring(self) -> Keyring:
        from rayflow.operations.secrets.data_keys import shared_keyring

        return shared_keyring(self._database, self._secrets_store)

    @cached_property
    def _secrets_store(self) -> "SecretsStore":
        # Large, and an installation with no waits never needs it.
        from rayflow.operations.secrets.secrets_store import SecretsStore

        return SecretsStore(self._database, self._settings)
