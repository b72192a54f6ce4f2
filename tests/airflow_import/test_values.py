import json
import pickle
import uuid
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pendulum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayflow.airflow_import.values import read_object, read_xcom
from rayflow.sdk.values.encoding import decode

SHARED = ["twice"]
PLAIN = {
    "numbers": [1, -(2**70), 2.5, True, None],
    "texts": ("é", "x" * 300, b"\0", ()),
    "sets": [{1}, frozenset("a")],
    "shared": [SHARED, SHARED],
    "dates": [date(2024, 2, 29), datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 7, 1, tzinfo=ZoneInfo("Asia/Tokyo"))],
    "others": [timedelta(1, 2), Decimal("1.10"), OrderedDict(a=1), pendulum.datetime(2024, 7, 1, tz="Europe/Paris")],
    ("a", 1): {"__rayflow__": "pickle", "value": "AAAA"},
}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_plain_data_in_a_pickle_arrives_equal(protocol):
    found = read_xcom(memoryview(pickle.dumps(PLAIN, protocol)))
    assert (decode(found.text), found.length, found.is_whole) == (PLAIN, len(PLAIN), True)


def test_pickled_object_is_never_built_and_says_so_to_whoever_reads_it(tmp_path):
    stored = pickle.dumps({"size": 3, "trap": Trap(tmp_path / "sprung")})
    assert read_object(stored) == ({"size": 3, "trap": "<a pickled pathlib.Path.touch>"}, False)
    found = read_xcom(stored)
    assert not found.is_whole
    with pytest.raises(TypeError, match="unpickles nothing"):
        decode(found.text)
    assert not (tmp_path / "sprung").exists()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, len(pickle.dumps(PLAIN)) - 1), st.binary(max_size=3))
def test_damaged_pickle_still_gives_json(at, damage):
    stored = pickle.dumps(PLAIN)
    stored = stored[:at] + damage + stored[at + 1 :]
    json.loads(read_xcom(stored).text), json.dumps(read_object(stored)[0], allow_nan=False)


@pytest.mark.parametrize(
    ("stored", "value"),
    [
        (7, 7),
        (b"x\x9c\xff", b"x\x9c\xff"),
        (b"s3://lake/a", b"s3://lake/a"),
        (b'"caf\\u00e9"', "café"),
        ("[Infinity]", [float("inf")]),
        ('{"\\u005f_rayflow__": "path", "value": "/"}', {"__rayflow__": "path", "value": "/"}),
        ('{"__type": "tuple", "__var": [1]}', (1,)),
        (f'{{"__classname__": "uuid.UUID", "__version__": 1, "__data__": "{"0" * 32}"}}', uuid.UUID(int=0)),
        (
            '{"__classname__": "pendulum.datetime.DateTime", "__version__": 1, '
            '"__data__": {"timestamp": 0, "tz": "Asia/Tokyo"}}',
            pendulum.datetime(1970, 1, 1, 9, tz="Asia/Tokyo"),
        ),
    ],
)
def test_json_arrives_as_airflow_would_read_it(stored, value):
    found = decode(read_xcom(stored).text)
    assert (found, type(found)) == (value, type(value))


def test_class_that_airflow_could_not_have_stored_is_not_called():
    stored = '{"__classname__": "subprocess.Popen", "__version__": 1, "__data__": {"args": ["true"]}}'
    with pytest.raises(TypeError, match="does not know how to build"):
        decode(read_xcom(stored).text)
