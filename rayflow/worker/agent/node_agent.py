"""A node's agent: it tells the scheduler what became of attempts, whatever became of their workers.

All that it knows is in the workers' folders, so it can be replaced at any moment.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import psutil

from rayflow.bundles.layout import is_installed
from rayflow.model.protocol.cluster import AgentReply, AgentRequest, NodeConfig, WorkerQuery, WorkerStatus
from rayflow.model.protocol.work import Outcome, Usage
from rayflow.settings import adopt_environment
from rayflow.storage.files import Storage
from rayflow.worker import children, preemption
from rayflow.worker.agent.memory import shares
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.agent.memory.oom import OomKills
from rayflow.worker.folders import Identity, NodeFolder, WorkerFolder
from rayflow.worker.journal import JournalState, raise_fencing_token, read_journal
from rayflow.worker.reporting.output import publish_log, recorded_secrets
from rayflow.worker.trash import empty_trash_of, throw_away
from rayflow.worker.working_folders import remove_ended_gangs

# With more than this part of its memory in use, or no room, a node gets no workers beyond its cores.
SHORT_OF_MEMORY = 0.85
TICK_SECONDS = 0.5
LAST_MOMENT_SECONDS = 5


class NodeAgent:
    """Answers the scheduler's requests from the workers' journals, and stops and ends workers."""

    def __init__(self, config: NodeConfig, node_id: str, exit_of: Callable[[int], str | None]) -> None:
        """`exit_of` says how the process with a pid ended, which only its parent can know."""
        adopt_environment(config.environment)
        self.node = NodeFolder(config, node_id)
        self._storage = Storage(config.storage_url)
        self._exit_of = exit_of
        self._started = Identity.of_this_process().started
        self._memory = NodeMemory()
        self._oom_kills = OomKills(self._memory)

    def tick(self) -> None:
        """Note which workers show signs of life. To be called every `TICK_SECONDS`."""
        self._oom_kills.is_recent()
        for folder in self.node.all_workers():
            with suppress(FileNotFoundError):
                if folder.has_processes():
                    os.utime(folder.liveness_lock)

    def answer(self, payload: bytes) -> bytes:
        request = msgspec.msgpack.decode(payload, type=AgentRequest)
        self._release([self.node.worker(worker_id) for worker_id in request.release])
        statuses = [self._inspect(query) for query in request.queries]
        workers = {one.id: one.read_term() for one in self.node.all_workers()} if request.list_workers else {}
        level = self._memory.level()
        is_short_of_memory = level.room <= 0 or level.used > SHORT_OF_MEMORY * level.total
        packages = {name: is_installed(name) for name in request.packages}
        is_draining = self.node.draining.exists()
        return msgspec.msgpack.encode(AgentReply(statuses, workers, is_short_of_memory, packages, is_draining))

    def release_all(self) -> None:
        """End every worker. The attempts that are running get a moment for `on_kill`."""
        busy = []
        for folder in self.node.all_workers():
            if (
                (identity := folder.read_identity())
                and (process := identity.live_process())
                and read_journal(folder).running
            ):
                busy.append(folder)
                process.terminate()
        deadline = time.monotonic() + LAST_MOMENT_SECONDS
        while time.monotonic() < deadline and any(read_journal(folder).running for folder in busy):
            time.sleep(0.02)
        self._release(self.node.all_workers())
        empty_trash_of(self.node)

    def _release(self, folders: list[WorkerFolder]) -> None:
        """End workers, and wait until their attempts' processes are gone, since their GPUs then go to others."""
        for folder in folders:
            if (identity := folder.read_identity()) and (process := identity.live_process()):
                children.kill_all([process])
            if identity and (journaled := read_journal(folder)).running:
                children.kill_orphans(journaled.processes(), str(folder.path))
        deadline = time.monotonic() + LAST_MOMENT_SECONDS
        for folder in folders:
            while folder.has_processes() and time.monotonic() < deadline:
                time.sleep(0.002)
            throw_away(self.node, folder.path)
        if folders:
            remove_ended_gangs(self.node)

    def _inspect(self, query: WorkerQuery) -> WorkerStatus:
        folder, wanted = self.node.worker(query.worker), query.attempt_ids
        identity = folder.read_identity()
        if identity is None:
            return WorkerStatus(query.worker, is_alive=False)
        process = identity.live_process()
        if process and query.kill:
            children.kill_all([process])
        status = WorkerStatus(query.worker, is_alive=process is not None)
        if query.notice:
            preemption.give_notice(folder, query.notice)
        status.notice, status.saves = preemption.read_notice(folder), preemption.read_saves(folder)
        journaled = read_journal(folder)
        if process:
            with suppress(psutil.Error):
                _observe(folder, [process, *journaled.processes()], status)
        if journaled.running:
            status.suspicion = shares.suspicion_of(folder, journaled.running.attempt_id)
        status.journal_size = journaled.size
        must_revoke = query.revoke or bool(query.stop or query.notice) or process is None
        if not wanted or (status.journal_size == query.known_size and not must_revoke):
            return status

        if must_revoke or (journaled.running and journaled.running.attempt_id in wanted):
            raise_fencing_token(folder, max(wanted))
            journaled = read_journal(folder)
            started = {*journaled.finished, journaled.running and journaled.running.attempt_id}
            # A journal is not synced, so after a restart of the machine it cannot prove that nothing started.
            if process or not identity.is_from_an_earlier_boot:
                status.revoked = [attempt_id for attempt_id in wanted if attempt_id not in started]
        status.journal_size = journaled.size
        status.outcomes = [journaled.outcome(attempt_id) for attempt_id in wanted if attempt_id in journaled.finished]
        running = journaled.running if journaled.running and journaled.running.attempt_id in wanted else None
        if process is None:
            children.kill_orphans(journaled.processes(), str(folder.path))
            status.exit = self._exit_of(identity.pid)
            status.predates_agent = identity.is_from_an_earlier_boot or identity.started < self._started
            status.was_out_of_memory = self._oom_kills.is_recent() and "SIGKILL" in (status.exit or "SIGKILL")
            if running and (holding := shares.recorded_holding(folder, running.attempt_id)):
                status.memory_reason = holding.death_reason()
            status.interrupted = self._outcome_of_death(folder, journaled) if running else None
        elif running:
            status.progress = running
            if journaled.rendered_at:
                status.timed_seconds = max(time.time() - journaled.rendered_at, 0)
            if running.attempt_id in query.stop:
                status.was_signalled = True
                folder.cut_short.touch()
                _tell_to_stop([process, *journaled.processes()])
        return status

    def _outcome_of_death(self, folder: WorkerFolder, journaled: JournalState) -> Outcome:
        outcome = journaled.outcome_if_died()
        # Nobody may have asked for days, and those are not the attempt's.
        outcome.ended_at = datetime.fromtimestamp(folder.last_sign_of_life(), UTC)
        outcome.log = publish_log(folder, outcome.attempt_id, recorded_secrets(folder), self._storage)
        return outcome


def _observe(folder: WorkerFolder, processes: list[psutil.Process], status: WorkerStatus) -> None:
    """Fill in what the processes show. The last of them is the one that runs the attempt's code."""
    states = [process.status() for process in processes]
    status.is_stopped = not {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}.isdisjoint(states)
    status.is_sleeping = states[-1] == psutil.STATUS_SLEEPING
    status.usage = Usage(processes[-1].memory_info().rss, sum(processes[-1].cpu_times()[:4]))
    status.quiet_seconds = time.time() - max(folder.output.stat().st_mtime, folder.journal.stat().st_mtime)


def _tell_to_stop(processes: list[psutil.Process]) -> None:
    """Send SIGTERM to the worker, which passes it on to the attempt."""
    with suppress(psutil.Error):
        processes[0].terminate()
        for process in processes:
            process.resume()
