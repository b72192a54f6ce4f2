"""Triggers that block their event loop are parted from those of other DAGs."""

import shutil
import uuid
from queue import SimpleQueue

import pytest

from rayflow.model.deferral import TriggerSpec
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.triggerer.messages import Job, Waiter
from rayflow.triggerer.runner_pool import RunnerPool
from rayflow.worker.folders import scratch_folder
from tests.deployment import eventually

TRIGGER = """
import asyncio, os, time
from pathlib import Path
from rayflow import BaseTrigger

class Polls(BaseTrigger):
    def __init__(self, name, seconds):
        self.name, self.seconds = name, seconds

    async def run(self):
        Path(__file__).with_name(f"{self.name}-{os.getpid()}").touch()
        while True:
            time.sleep(self.seconds)
            await asyncio.sleep(0.01)
        yield
"""


@pytest.mark.slow
def test_short_blocks_add_up_until_the_dag_that_makes_them_has_a_runner_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "polling.py").write_text(TRIGGER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    inbox, config = SimpleQueue(), NodeConfig(uuid.uuid4().hex[:12], str(tmp_path), "")
    pool = RunnerPool(config, lambda team: "", inbox.put)
    monkeypatch.setattr(pool, "code_of", lambda job: "")
    for key, (name, seconds) in enumerate([("polite", 0), ("rude", 0.2)], 1):
        trigger = TriggerSpec("polling.Polls", f'{{"name": "{name}", "seconds": {seconds}}}')
        pool.start(Job(key, trigger, "", Waiter(name, "task", "run", -1, 1), name))

    def are_apart():
        pool.unblock(threshold=600)
        pool.flush()
        polite, rude = ({file.name.split("-")[1] for file in tmp_path.glob(f"{name}-*")} for name in ("polite", "rude"))
        return polite - rude and rude - polite

    try:
        eventually(are_apart)
    finally:
        pool.close()
        shutil.rmtree(scratch_folder(config.name), ignore_errors=True)
