"""The leader's side of the node agents: asking them, noticing when one is silent, and having them end workers."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from functools import partial

import msgspec

from rayflow.core.cluster.workers import NodeKey, NodeState
from rayflow.executors import Executor
from rayflow.model.protocol.cluster import AgentReply, AgentRequest
from rayflow.scheduler.events import AgentAnswered, AgentCall, Failure, Inbox, WorkersEnded

log = logging.getLogger(__name__)

SWEEP_SECONDS = 30
SILENT_SECONDS = 10
UNNEEDED_SECONDS = 10
SWEEPS = 4


class NodeAgents:
    """Makes every request to a node agent, and keeps track of which nodes have workers to release."""

    def __init__(
        self, executors: Mapping[str, Executor], nodes: Mapping[NodeKey, NodeState], term: int, inbox: Inbox
    ) -> None:
        self._executors = executors
        self._nodes = nodes
        self._term = term
        self._inbox = inbox
        self._to_release: dict[NodeKey, list[str]] = defaultdict(list)
        # How many releases each node has yet to confirm.
        self._releasing = Counter[NodeKey]()
        self._began = time.monotonic()
        self._next_sweep = 0.0
        # Not on the nodes that join later. Each sweep starts an agent, and so keeps an idle node for longer.
        for node in nodes.values():
            node.sweeps_left = SWEEPS

    def ask(self, call: AgentCall, request: AgentRequest) -> bool:
        """Send a request, whose answer comes as `AgentAnswered`. False if the node is gone."""
        if (node := self._nodes.get(call.node)) is None:
            return False
        node.agent_needed_at = time.monotonic()
        node.asked_at = node.asked_at or node.agent_needed_at
        answer = self._executors[call.node.executor].ask_agent(call.node.node_id, msgspec.msgpack.encode(request))
        self._inbox.post_when_done(answer, partial(AgentAnswered, call))
        return True

    def ask_for_packages(self, key: NodeKey, names: list[str]) -> None:
        """Ask whether a node has these packages. The answer goes to its `packages`."""
        if not (node := self._nodes[key]).is_asked_for_packages:
            node.is_asked_for_packages = self.ask(AgentCall(key, "packages"), AgentRequest(packages=names))

    def on_answer(self, event: AgentAnswered, now: float) -> AgentReply | None:
        """Note what an answer says of its node. None if there is no answer, or no such node any more."""
        key = event.call.node
        if event.call.purpose == "release":
            self._releasing -= Counter({key: 1})
        if (node := self._nodes.get(key)) is None:
            return None
        node.asked_at = None
        if event.call.purpose == "packages":
            node.is_asked_for_packages = False
        if isinstance(event.result, Failure):
            if not node.is_silent:
                log.warning("The node agent of %s does not answer: %s", node.info.name, event.result.error)
            node.is_silent = True
            return None
        reply = msgspec.msgpack.decode(event.result, type=AgentReply)
        node.is_silent, node.is_short_of_memory = False, reply.is_short_of_memory
        node.has_notice |= reply.is_draining
        node.packages |= {name: (is_there, now) for name, is_there in reply.packages.items()}
        if reply.workers:
            self._release_orphans(key, node, reply.workers)
        return reply

    def release_later(self, key: NodeKey, worker_id: str) -> None:
        """Note a worker to end after the commit, since its journal is the only other copy of its reports."""
        self._to_release[key].append(worker_id)

    def release(self, with_reports: Container[str]) -> None:
        """End the workers that were noted, but for those whose reports are still to be committed."""
        noted, self._to_release = self._to_release, defaultdict(list)
        for key, worker_ids in noted.items():
            ending = []
            for worker_id in worker_ids:
                if worker_id in with_reports:
                    self.release_later(key, worker_id)
                else:
                    ending.append(worker_id)
            if ending:
                self._end_in_executor(key, ending)

    def on_workers_ended(self, event: WorkersEnded) -> None:
        if not self.ask(AgentCall(event.node, "release"), AgentRequest(release=event.worker_ids)):
            self._releasing -= Counter({event.node: 1})

    def is_releasing(self, key: NodeKey) -> bool:
        """Whether the processes of a worker that was ended may still be on the node."""
        return key in self._releasing or key in self._to_release

    def check(self, now: float) -> None:
        """Mark the agents that are silent, try those again, and end those that nothing needs."""
        for key, node in self._nodes.items():
            if node.asked_at and now - node.asked_at > SILENT_SECONDS:
                node.is_silent = True
            elif node.is_silent and not node.asked_at:
                self.ask(AgentCall(key, "ping"), AgentRequest())
            is_needed = node.workers or node.asked_at
            if node.agent_needed_at and not is_needed and now - node.agent_needed_at > UNNEEDED_SECONDS:
                node.agent_needed_at = None
                self._executors[key.executor].end_agent(key.node_id)

    def sweep(self, now: float) -> None:
        """Look for the workers that earlier leaders have left, often at first and then rarely."""
        if now < self._next_sweep:
            return
        self._next_sweep = now + min(now - self._began + 2, SWEEP_SECONDS)
        for key, node in self._nodes.items():
            if node.workers or (node.sweeps_left > 0 and (node.info.cpus or node.info.gpus or node.info.is_removable)):
                node.sweeps_left -= 1
                self.ask(AgentCall(key, "sweep"), AgentRequest(list_workers=True))

    def _end_in_executor(self, key: NodeKey, worker_ids: list[str]) -> None:
        """End workers in the executor. Their agent goes second, or Ray would report each as having crashed."""
        endings = [self._executors[key.executor].end_worker(worker_id) for worker_id in worker_ids]
        self._releasing[key] += 1
        self._inbox.post_when_done(endings[-1], lambda _: WorkersEnded(key, worker_ids))

    def _release_orphans(self, key: NodeKey, node: NodeState, terms: Mapping[str, int]) -> None:
        adopted = {worker.id for worker in node.workers}
        for worker_id, term in terms.items():
            # Never a later leader's: this one may have been replaced without knowing it yet.
            if term < self._term and worker_id not in adopted:
                self.release_later(key, worker_id)
