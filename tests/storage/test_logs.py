import itertools
import shutil
import sys
import uuid

import pytest

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.storage import logs
from rayflow.storage.files import Storage
from rayflow.worker.agent import log_shipping
from rayflow.worker.folders import NodeFolder
from rayflow.worker.journal import Journal
from rayflow.worker.reporting.output import Capture

LINE = b"epoch 1, step 1234: the loss is 0.123\n"


@pytest.mark.parametrize("published", [None, b"one\ntwo\nthree\n"])
def test_what_was_shipped_outlives_the_attempt_and_never_replaces_its_whole_log(storage, published, monkeypatch):
    monkeypatch.setattr(logs, "SEGMENT_BYTES", 3)
    growing = logs.GrowingLog(storage, 7)
    growing.append(b"one\n")
    growing.append(b"two\n")
    if published:
        logs.write_whole(storage, 7, lambda: [published])
    logs.retire_segments(storage, 7)
    assert logs.read_log(storage, 7, 0, 100) == (published or b"one\ntwo\n")
    assert len(storage.files_under("logs")) == 1


def test_a_growing_log_reads_as_a_file_would_wherever_its_segments_end(storage, monkeypatch):
    monkeypatch.setattr(logs, "SEGMENT_BYTES", 4)
    growing, text = logs.GrowingLog(storage, 7), b""
    for piece in (b"", b"ab", b"cd", b"e", b"fghijklmnop", b"qrstuvwxyz"):
        growing.append(piece)
        assert logs.read_log(storage, 7, len(text), sys.maxsize) == piece
        assert logs.log_size(storage, 7) == len(text := text + piece)
    for offset, limit in [(0, 99), (3, 2), (4, 4), (5, 14), (26, 5), (99, 5)]:
        assert logs.read_log(storage, 7, offset, limit) == text[offset:][:limit]


def test_the_logs_of_the_first_release_open_whole(storage):
    """One has ended. The other's node was lost, after its agent had restarted and shipped its beginning again."""
    text = b"one\ntwo\nthree\nfour\n"
    storage.write("logs/0/6.log", [text])
    for start, end in [(0, 14), (4, 8), (8, 10), (10, 12), (12, 16), (16, 19)]:
        storage.write(f"logs/running/7/{start:015}", [text[start:end]])
    for attempt_id in (6, 7):
        assert logs.log_size(storage, attempt_id) == len(text)
        assert [logs.read_log(storage, attempt_id, *one) for one in ((0, 99), (9, 8))] == [text, text[9:17]]
    logs.retire_segments(storage, 7)
    assert (logs.read_log(storage, 7, 0, 99), len(storage.files_under("logs"))) == (text, 2)


def test_following_a_day_old_log_costs_as_much_as_following_a_new_one(storage, proxy):
    def cost_of_a_line(lines_before):
        growing, size = logs.GrowingLog(storage, lines_before), lines_before * len(LINE)
        growing.append(LINE * lines_before)
        proxy.spoil()
        growing.append(LINE)
        written = len(proxy.exchanges)
        proxy.spoil()
        assert logs.read_log(storage, lines_before, size, 2**20) == LINE
        assert logs.read_log(storage, lines_before, size + len(LINE), 2**20) == b""
        assert not [one for one in proxy.exchanges if "prefix=" in one.path]
        assert sum(one.received for one in proxy.exchanges) < 4096
        polled = len(proxy.exchanges)
        proxy.spoil()
        assert logs.log_size(storage, lines_before) == size + len(LINE)
        assert len(proxy.exchanges) <= 4
        return written, polled

    assert cost_of_a_line(1) == cost_of_a_line(24 * 3600) == (1, 4)
    assert len(storage.files_under(f"logs/running/{24 * 3600}")) == 14


def test_a_piece_of_an_ended_log_is_one_request_for_that_piece(storage, proxy):
    logs.write_whole(storage, 7, lambda: [LINE * 50_000])
    proxy.spoil()
    assert logs.read_log(storage, 7, 1000 * len(LINE), len(LINE)) == LINE
    assert [one.received for one in proxy.exchanges] == [len(LINE)]


@pytest.fixture
def node():
    yield (node := NodeFolder(NodeConfig(uuid.uuid4().hex[:12], "", ""), "node"))
    shutil.rmtree(node.root)


def test_the_agent_ships_once_a_second_and_loses_nothing_to_an_outage(storage, proxy, node, monkeypatch):
    (folder := node.worker("worker")).path.mkdir()
    Journal(folder).try_start(7, 0)
    capture, shipper = Capture(folder), log_shipping.LogShipper(node, Storage(storage.url))
    proxy.spoil([None, 503])
    for number in range(9):
        monkeypatch.setattr(log_shipping, "monotonic", itertools.repeat(number / 2).__next__)
        capture.write(LINE.decode())
        shipper.ship()
    assert len(proxy.exchanges) == 5
    assert logs.read_log(storage, 7, 0, 2**20) == LINE * 9
