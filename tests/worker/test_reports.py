"""An attempt's reports have a bound in bytes, whatever its task does."""

import json
import threading
from datetime import UTC, datetime

import msgspec

from rayflow.model.envelopes import Envelope
from rayflow.model.errors import RayflowError
from rayflow.model.protocol.work import Metric, Pushed
from rayflow.storage.files import Storage
from rayflow.storage.spills import unspilled
from rayflow.worker.reporting.metrics import MetricBuffer
from rayflow.worker.reporting.pushed import PushedValues

NOW = datetime.now(UTC)


def log_points(send, count, on_each=lambda step: None):
    buffer = MetricBuffer(send, lambda _: {}, False)
    for step in range(count):
        buffer.add(Metric("loss", -1, 0.5, NOW))
        on_each(step)
    return buffer.close()


def test_an_outcome_carries_few_points_and_none_is_lost():
    sent = []
    carried = log_points(sent.extend, 12_345)
    assert len(carried) <= 500
    assert {point.step for point in (*sent, *carried)} == set(range(12_345))


def test_a_task_waits_when_it_is_far_ahead_of_the_server():
    sent, leads, is_far_ahead = [], [], threading.Event()

    def send(batch):
        is_far_ahead.wait()
        threading.Event().wait(0 if sent else 0.2)
        sent.extend(batch)

    def note(step):
        leads.append(step + 1 - len(sent))
        if step == 49_999:
            is_far_ahead.set()

    log_points(send, 60_000, note)
    assert max(leads) == 50_000


def test_a_task_goes_on_when_the_server_never_takes_its_points():
    def refuse(batch):
        raise RayflowError("The API server is down")

    assert len(log_points(refuse, 51_000)) == 500


def test_reports_carry_few_keys_and_bytes_and_all_that_the_scheduler_needs(tmp_path):
    sent, storage = [], Storage(str(tmp_path))
    values = PushedValues(storage, ["needed"], lambda: sent.extend)
    texts = {f"mid{n}": json.dumps(str(n) * 20_000) for n in range(9)} | {str(n): "1" for n in range(2000)}
    for key, text in (texts := texts | {"needed": "[1]"}).items():
        values.add(Pushed(key, text))
    values.flush()
    values.close()
    assert len(msgspec.msgpack.encode(list(values.carried.values()))) < 32 << 10
    assert "needed" in values.carried
    assert {one.key: unspilled(storage, one.data) for one in (*values.carried.values(), *sent)} == texts


def test_a_value_that_is_sealed_later_leaves_no_plain_file(tmp_path):
    values = PushedValues(Storage(str(tmp_path)), (), list)
    values.add(Pushed("k", json.dumps(["hunter22", "x" * 50_000])))
    values.add(Pushed("k", Envelope(sealed=b"opaque").around(json.dumps(["***", "x" * 50_000]))))
    assert [b"hunter22" in file.read_bytes() for file in tmp_path.glob("values/*/*")] == [False]
