import json
import math
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import IntEnum
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import attrs
import numpy as np
import pendulum
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayflow.sdk.values.encoding import TAG, EncodedItems, decode, encode


@dataclass(frozen=True, slots=True)
class Point:
    x: int
    when: date


@dataclass
class Tally:
    count: int

    def __post_init__(self):
        self.lock = threading.Lock()

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        self.__init__(**state)


@dataclass(slots=True)
class Unfinished:
    later: int = field(init=False, repr=False, compare=False)


@dataclass
class Box:
    item: object


@attrs.frozen
class Crate:
    item: object


class Attributes(dict):
    __getattr__ = dict.__getitem__

    def __setstate__(self, state):
        """Pickle looks for it."""


class Name(str):
    pass


class Level(IntEnum):
    LOW = 1


Pair = namedtuple("Pair", "left right")


class Order(pydantic.BaseModel):
    total: Decimal


@pytest.mark.parametrize(
    "value",
    [
        (1, ("a", [2.5])),
        {1, 2},
        frozenset({(1, 2)}),
        {1: "int key", (2, 3): None},
        {TAG: "tuple", "value": [1]},
        b"\x00\xff",
        Decimal("1.50"),
        [math.nan, math.inf],
        date(2024, 2, 29),
        time(6, 30),
        datetime(2024, 1, 1),
        datetime(2024, 1, 1, tzinfo=UTC),
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        pendulum.datetime(2024, 3, 1, tz="Asia/Tokyo"),
        timedelta(days=-1, microseconds=3),
        [np.float32(1.5), np.int64(7), np.bool_(True), np.float64("nan")],
        np.arange(6).reshape(2, 3),
        Point(1, date(2024, 1, 1)),
        Order(total=Decimal("9.9")),
        OrderedDict(b=1, a=2),
        "nul \0 and lone \udc80",
        {"\ud83d\ude00": "\ud83d\ude00"},
        Tally(3),
        Unfinished(),
        Attributes(a=1),
        pendulum.duration(years=-1, months=1, days=-3, microseconds=5),
        Crate(pendulum.duration(months=1)),
        pendulum.interval(pendulum.datetime(2024, 1, 31), pendulum.datetime(2024, 3, 1)),
        pendulum.DateTime.max.replace(tzinfo=pendulum.timezone("America/Lima")),
        datetime(2024, 1, 1, fold=1),
        datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=1), "CET")),
        time(2, 30, fold=1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_went_in(value):
    text = encode(value)
    assert text.isascii() and "\0" not in text
    json.loads(text, parse_constant=pytest.fail)
    assert (type(decode(text)), repr(decode(text))) == (type(value), repr(value))


@settings(max_examples=60, deadline=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text().filter(lambda key: key != TAG), inner),
        max_leaves=8,
    )
)
def test_plain_json_is_stored_as_itself(value):
    assert json.loads(encode(value)) == value == decode(encode(value))


ZONES = ["UTC", "Europe/Oslo", "America/Lima"]
ANY_TEXT = st.text(st.characters(exclude_categories=()) | st.sampled_from("\ud83d\ude00\0"), max_size=4)
ZONE_INFOS = st.sampled_from([None, UTC, timezone(timedelta(hours=1), "CET"), *map(ZoneInfo, ZONES)])
FEW = st.integers(-40, 40)
KEYS = st.one_of(
    st.sampled_from([None, True, TAG, "value", "tuple", Level.LOW, -0.0, math.inf, 2**12_000]),
    st.integers() | st.floats(allow_nan=False) | st.decimals(allow_nan=False) | st.fractions() | st.uuids(),
    ANY_TEXT | ANY_TEXT.map(Name) | st.binary(max_size=4),
    st.dates() | st.timedeltas() | st.times(timezones=ZONE_INFOS) | st.datetimes(timezones=ZONE_INFOS),
    st.builds(pendulum.duration, years=FEW, months=FEW, days=FEW, seconds=FEW),
    st.builds(
        pendulum.datetime,
        *map(st.just, (2024, 10, 27, 2)),
        tz=st.sampled_from([*ZONES, 2, None]),
        fold=st.integers(0, 1),
    ),
    FEW.map(np.int8) | FEW.map(np.float32) | st.dates().map(np.datetime64),
)


def collections_of(items):
    lists, dicts = st.lists(items, max_size=3), st.dictionaries(KEYS, items, max_size=3)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque)),
        *(dicts.map(kind) for kind in (dict, OrderedDict, Counter, lambda one: defaultdict(list, one))),
        *(items.map(kind) for kind in (Box, Crate, lambda one: Pair(one, one))),
        st.sets(KEYS, max_size=1) | st.frozensets(KEYS, max_size=1),
    )


def exactly(value):
    """What `==` compares, and what it overlooks: types, folds, zones, months and the sign of a zero."""
    if isinstance(value, dict):
        return type(value), [exactly(pair) for pair in value.items()]
    if isinstance(value, list | tuple | deque | set | frozenset):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, Box | Crate):
        return type(value), exactly(value.item)
    return type(value), repr(value), getattr(value, "fold", None)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.recursive(KEYS | st.just(math.nan), collections_of, max_leaves=6))
def test_whatever_people_return_arrives_the_same_whole_or_as_a_mapped_item(value):
    assert exactly(decode(encode(value))) == exactly(value)
    assert exactly(EncodedItems(encode([value]))[0]) == exactly(value)


def test_objects_that_refer_to_each_other_still_do():
    weights, box = np.zeros(2), Box(None)
    back = decode(encode({"model": SimpleNamespace(weights=weights), "optimizer": SimpleNamespace(of=[weights])}))
    assert back["optimizer"].of[0] is back["model"].weights
    first, second = decode(encode([box, box]))
    assert first is second
    children = [SimpleNamespace()]
    children[0].siblings = children
    back = decode(encode(children))
    assert back[0].siblings is back


def test_what_shares_only_constants_and_plain_data_stays_a_readable_list():
    options = {"depth": [3]}
    items = [options, options, np.zeros(2), np.zeros(2), Level.LOW, Level.LOW, Order(total=1), Order(total=2)]
    assert json.loads(encode(items))[:2] == [options, options]


@pytest.mark.slow
def test_a_deep_value_and_one_that_doubles_at_each_level_arrive():
    deep = doubling = ()
    for _ in range(300):
        deep = (deep,)
    for _ in range(40):
        doubling = [doubling, doubling]
    assert EncodedItems(encode([deep]))[0] == deep
    back = decode(encode(doubling))
    assert back[0] is back[1]


def test_a_pendulum_moment_from_the_first_release_decodes():
    back = decode(json.dumps({TAG: "pendulum", "value": ["2024-10-27T02:30:00+01:00", "Europe/Oslo"]}))
    assert (back.isoformat(), back.timezone_name) == ("2024-10-27T02:30:00+01:00", "Europe/Oslo")


def test_a_state_store_keeps_types(bundle):
    finished = bundle.test("""
        @task
        def keep(task_state_store):
            task_state_store.set("seen", {1: (date(2024, 1, 1), {2})})
            assert task_state_store.get("seen") == {1: (date(2024, 1, 1), {2})}
        keep()
    """)
    assert finished.state == "success"


@pytest.mark.slow
def test_frames_and_tensors_arrive_the_same():
    pd, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    frame = pd.DataFrame({"a": pd.Categorical(["x", None]), "b": pd.date_range("2024", periods=2, tz="Asia/Tokyo")})
    frames = encode([frame, frame[:1]])
    assert len(json.loads(frames)) == 2 and decode(frames)[0].equals(frame)
    named = torch.ones(2)
    named.unit = "m"
    for tensor in (torch.arange(6.0).reshape(2, 3)[1:, 1], torch.ones(2, 3, dtype=torch.bfloat16).T, named):
        back = decode(encode(tensor))
        assert torch.equal(back, tensor) and (back.dtype, vars(back)) == (tensor.dtype, vars(tensor))


def test_a_list_that_contains_itself_survives():
    loop = [1]
    loop.append(loop)
    back = decode(encode(loop))
    assert back[1] is back


def test_a_value_that_cannot_be_passed_on_names_its_type():
    with pytest.raises(TypeError, match="type generator cannot be stored"):
        encode(item for item in "ab")


def test_each_read_of_an_item_is_a_new_copy():
    items = EncodedItems(encode([{"seen": []}]))
    items[0]["seen"].append(1)
    assert items[0] == {"seen": []}


@pytest.mark.parametrize(
    ("value", "expected"),
    [({"a": (1,)}, [("a", (1,))]), ({2: 3}, [(2, 3)]), ((1, 2), [1, 2]), ({"b", "c", "a"}, ["a", "b", "c"])],
)
def test_dicts_tuples_and_sets_split_into_items(value, expected):
    items = EncodedItems(encode(value))
    assert [items[index] for index in range(len(items))] == expected
