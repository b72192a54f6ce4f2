"""What grows on a node has a bound."""

import shutil
import uuid

import msgspec
import pytest

from rayflow.executors.ray import log_files
from rayflow.model.masking import Masker
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.model.protocol.work import Pushed
from rayflow.settings import settings
from rayflow.storage import logs
from rayflow.storage.files import Storage
from rayflow.worker.agent.log_shipping import LogShipper
from rayflow.worker.folders import NodeFolder
from rayflow.worker.journal import Entry, Journal, read_journal
from rayflow.worker.reporting import output

MIB = 2**20


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setenv("RAYFLOW__CORE__MAX_LOG_MIB", "1")
    settings.cache_clear()
    yield (node := NodeFolder(NodeConfig(uuid.uuid4().hex[:12], "", ""), "node"))
    shutil.rmtree(node.root)
    settings.cache_clear()


@pytest.fixture
def worker(node):
    """The folder of one that runs the attempt 1."""
    (folder := node.worker("worker")).path.mkdir()
    Journal(folder).try_start(1, 0)
    return folder


def test_a_log_without_end_takes_bounded_room_and_keeps_both_its_ends(node, worker, tmp_path):
    storage, capture = Storage(str(tmp_path)), output.Capture(worker)
    shipper = LogShipper(node, storage)
    capture.write("first\n")
    for _ in range(20):
        capture.write("a password: tiger-lily\n" * 40_000)
        output.trim_outputs(node)
        shipper.ship()
    capture.write("last\n")
    assert worker.output.stat().st_blocks * 512 < 1.1 * MIB
    assert logs.read_log(storage, 1, 0, 2 * MIB).endswith(b"Its end follows when the attempt has ended.\n")
    assert capture.publish(1, Masker(["tiger-lily"]), storage) is None
    lines = logs.read_log(storage, 1, 0, 20 * MIB).decode().splitlines()
    (notice,) = set(lines[1:-1]) - {"a password: ***"}
    assert (lines[0], lines[-1]) == ("first", "last") and "max_log_mib" in notice and len(lines) < 50_000


def test_a_task_that_pushes_without_end_does_not_grow_its_journal(worker):
    journal = Journal(worker)
    for number in range(3000):
        journal.append(Entry.PUSHED, 1, msgspec.msgpack.encode(Pushed("progress", f"{number:1000}")))
    reading = read_journal(worker)
    assert reading.size < 1.1 * MIB and len(reading.running.values) == 1


def test_rays_logs_of_our_ended_workers_are_removed_but_for_the_latest(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "KEPT_WORKERS", 2)
    (tmp_path / "events").mkdir()
    # No process has a pid above 2**22.
    for pid, actor in [(1, "RayflowWorker"), (2**23, "Theirs"), *((2**23 + n, "RayflowWorker") for n in range(1, 6))]:
        (tmp_path / f"worker-{pid:056}-01000000-{pid}.out").write_text(f":job_id:01000000\n:actor_name:{actor}\n")
        (tmp_path / f"python-core-worker-{pid:056}_{pid}.log").touch()
        (tmp_path / f"events/event_CORE_WORKER_{pid}.log").touch()
    log_files.remove_old_logs(tmp_path)
    left = {int(file.stem.rpartition("_")[2]) for file in tmp_path.rglob("*.log")}
    assert left == {1, 2**23, 2**23 + 4, 2**23 + 5} and len(list(tmp_path.glob("*.out"))) == 4
