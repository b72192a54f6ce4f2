"""The node agent's guard, with real processes in a stand-in for a container."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from datetime import timedelta

import pytest
import time_machine

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.model.states import Cause
from rayflow.worker.agent.memory import guard, shares
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.folders import Identity, NodeFolder
from rayflow.worker.journal import START, Entry, Journal
from tests.memory import Container

MIB = 2**20
SIZE = 200 * MIB
PROGRAM = "import sys\nheld = []\nfor line in sys.stdin: held.append(b'x' * int(line)); print(flush=True)"


class Attempt:
    """Its id is its pid."""

    def __init__(self, folder, process, request):
        self.folder, self.process = folder, process
        folder.create(1)
        folder.write_identity(Identity.of_this_process(request * MIB))
        Journal(folder).append(Entry.STARTED, process.pid, START.pack(time.time(), process.pid))

    def take(self, mib):
        print(mib * MIB, file=self.process.stdin, flush=True)
        self.process.stdout.readline()
        return self

    @property
    def suspicion(self):
        return shares.suspicion_of(self.folder, self.process.pid)


class Node:
    def __init__(self, root, stack):
        self._stack, self._container = stack, Container(root, SIZE)
        self._folder = NodeFolder(NodeConfig(uuid.uuid4().hex[:12], "", ""), "node")
        stack.callback(shutil.rmtree, self._folder.root)
        self._guard = guard.MemoryGuard(self._folder, NodeMemory(root))

    def start(self, request=0):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self._stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", PROGRAM], **pipes))
        return Attempt(self._folder.worker(str(process.pid)), process, request)

    def fill_to(self, part):
        self._container.fill_to(part)
        self._guard._next_record = 0
        self._guard.tick()


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_memory_usage_threshold", raising=False)
    with ExitStack() as stack:
        yield Node(tmp_path, stack)


@pytest.mark.parametrize("request_mib", [0, 50, 200], ids=["no request", "a small one", "the whole container"])
def test_an_attempt_that_fills_its_container_is_killed_below_the_limit_and_is_at_fault(node, request_mib):
    attempt = node.start(request_mib).take(140)
    node.fill_to(0.8)
    assert attempt.process.poll() is None
    node.fill_to(0.95)
    assert attempt.process.wait(5) == -9
    assert shares.recorded_holding(attempt.folder, attempt.process.pid).death_reason().cause is Cause.OUT_OF_MEMORY


def test_of_a_nearly_full_node_only_the_attempt_over_its_share_is_suspected_and_only_meanwhile(node):
    entitled, greedy = node.start(request=120).take(100), node.start(request=20).take(50)
    node.fill_to(0.85)
    assert (entitled.suspicion, greedy.suspicion) == (None, None)
    node.fill_to(0.9)
    assert (entitled.suspicion, greedy.suspicion.cause) == (None, Cause.OUT_OF_MEMORY)
    with time_machine.travel(timedelta(hours=1)):
        assert greedy.suspicion, "It died then, and a new node agent finds its files"
        greedy.folder.liveness_lock.touch()
        os.utime(greedy.folder.liveness_lock, (time.time(), time.time()))
        assert greedy.suspicion is None, "It has lived on"


def test_an_attempt_is_suspected_early_if_it_is_about_to_fill_the_node(node, monkeypatch):
    # However slow this machine is, all happens within one look.
    monkeypatch.setattr(guard, "RECORDING_SECONDS", 600)
    monkeypatch.setattr(guard, "FORESIGHT_SECONDS", 3600)
    steady, growing = node.start(request=70).take(60), node.start().take(5)
    node.fill_to(0.45)
    assert growing.suspicion is None
    growing.take(20)
    node.fill_to(0.55)
    assert steady.suspicion is None and "was growing" in growing.suspicion.error
