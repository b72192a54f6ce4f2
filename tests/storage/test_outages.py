"""Each request of each operation is spoiled in turn."""

import errno
import itertools
import os
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from rayflow import Dir, File
from rayflow.model.errors import UnavailableError
from rayflow.model.protocol.work import Order, RunInfo
from rayflow.model.states import RunType
from rayflow.sdk.files.local_copies import LocalCopies
from rayflow.sdk.ml.checkpoints import Checkpoint
from rayflow.storage import logs, streams
from rayflow.storage.files import Storage
from rayflow.storage.node_cache import NodeCache
from tests.faulty_proxy import CUT, DROPPED

TEXT = b"0123456789"


@pytest.fixture
def checkpoint(storage, tmp_path):
    nothing = dict.fromkeys(
        ("show_progress", "curve_end", "continue_curves", "note_checkpoint", "preemption_notice"), lambda *_: None
    )
    runtime = SimpleNamespace(storage=storage, scratch_folder=lambda: tmp_path, **nothing)
    run = RunInfo(1, "d", "r", RunType.MANUAL, datetime.now(UTC))
    return Checkpoint(runtime, run, Order(1, -1, 1, 0), "t", 1, lambda: None)


def with_each_request_spoiled(proxy, fault, operation):
    """Yield what the operation gives, once with no fault and then with the fault at each of its requests."""
    proxy.spoil()
    yield operation()
    for position in range(len(proxy.exchanges)):
        proxy.spoil([None] * position + [fault])
        yield operation()
    proxy.spoil()


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, DROPPED, CUT])
def test_every_operation_waits_out_a_fault(storage, proxy, fault, monkeypatch):
    monkeypatch.setattr(streams, "READ_AHEAD_BYTES", 6)

    def read_in_pieces():
        with storage.open("a/one") as file:
            return file.read(5) + file.read(5)

    operations = {
        lambda: storage.write("a/one", [TEXT]): None,
        read_in_pieces: TEXT,
        lambda: (*storage.sizes("a"), *storage.files_under("a")): ("one", "a/one"),
        lambda: storage.remove("a/one"): None,
        lambda: storage.exists("a/one"): False,
    }
    for operation, expected in operations.items():
        assert set(with_each_request_spoiled(proxy, fault, operation)) == {expected}


def test_a_folder_checkpoint_of_several_parts_is_saved_and_loaded_through_faults(proxy, checkpoint, tmp_path):
    (folder := tmp_path / "state").mkdir()
    (folder / "weights").write_bytes(weights := os.urandom(2**20) * 9)

    def save_and_load():
        checkpoint.save(folder)
        return (checkpoint.load() / "weights").read_bytes() == weights

    assert all(with_each_request_spoiled(proxy, 500, save_and_load))


def test_a_whole_log_is_written_again_from_its_start(storage, proxy):
    proxy.spoil([500, 502])
    logs.write_whole(storage, 7, lambda: iter([b"one\n", b"two\n"]))
    assert logs.read_log(storage, 7, 0, 99) == b"one\ntwo\n"


def test_a_tasks_files_are_fetched_and_streamed_through_faults(storage, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr("rayflow.sdk.files.downloads.running", ["an attempt"])
    storage.write("data/one", [TEXT])
    numbers = itertools.count()

    def fetch_and_stream():
        (top := tmp_path / str(next(numbers))).mkdir()
        Dir(f"{storage.url}/data")._remote().copy_to(top / "copy", LocalCopies(top, NodeCache(top, 2**20)))
        with File(f"{storage.url}/data/one").open("rb") as file:
            return (top / "copy/one").read_bytes(), file.read()

    assert set(with_each_request_spoiled(proxy, 504, fetch_and_stream)) == {(TEXT, TEXT)}


def test_an_outage_that_lasts_is_the_same_error_on_every_store(storage, proxy):
    proxy.spoil(itertools.repeat(503))
    with pytest.raises(UnavailableError, match=storage.url):
        Storage(storage.url, outage_seconds=0.01).read("one")


@pytest.mark.parametrize("status", [400, 403, 501])
def test_a_refusal_is_not_waited_out_even_while_a_task_handles_a_timeout(storage, proxy, status):
    storage.write("one", [TEXT])
    proxy.spoil([status])
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(Exception) as raised:  # Each store has its own.
            storage.read("one")
    assert not isinstance(raised.value, UnavailableError) and len(proxy.exchanges) == 1


@pytest.mark.parametrize("store", ["folder"], indirect=True)
@pytest.mark.parametrize("call", ["fsync", "preadv", "scandir", "stat"])
@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO, errno.ENOTCONN])
def test_a_mounted_folder_is_waited_for(storage, checkpoint, tmp_path, monkeypatch, call, number):
    (folder := tmp_path / "state").mkdir()
    (folder / "weights").write_bytes(TEXT)
    storage.write("one", [TEXT])
    real, faults = getattr(os, call), [OSError(number, "The mount is down")] * 2

    def failing(target, *arguments, **options):
        if faults and (isinstance(target, int) or str(target).startswith(storage.url)):
            raise faults.pop()
        return real(target, *arguments, **options)

    monkeypatch.setattr(os, call, failing)
    assert storage.exists("one")
    checkpoint.save(folder)
    assert (checkpoint.load() / "weights").read_bytes() == TEXT and not faults
