"""Reading the plain data in a pickle without unpickling it, as Airflow 2 keeps every conf and may keep XComs.

Its instructions are only listed and followed here. Nothing that it names is imported or called: a few classes of the
standard library are recognized by name, and any other object is known by the name of its class alone.
"""

import pickletools
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from rayflow.sdk.values.airflow_objects import PICKLED, AirflowObject


def _named(path: str) -> AirflowObject:
    """Stand in for a class or a function that the pickle refers to, or for what that would have made."""
    return AirflowObject(path, PICKLED)


def _fixed_zone(seconds: int, *_: object) -> timezone:
    return timezone(timedelta(seconds=seconds))


_KNOWN: dict[str, Callable[..., Any]] = {
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (set, frozenset)},
    **{f"datetime.{kind.__name__}": kind for kind in (date, datetime, time, timedelta, timezone)},
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
    "decimal.Decimal": Decimal,
    "pendulum.date.Date": date,
    "pendulum.datetime.DateTime": datetime,
    "pendulum.tz.timezone.FixedTimezone": _fixed_zone,
    # A zone is made by a method of its class, which the pickle looks up.
    "builtins.getattr": lambda owner, name: _named(f"{owner.class_name}.{name}"),
    "pendulum.tz.timezone.Timezone._unpickle": lambda key, _: ZoneInfo(key),
    "zoneinfo.ZoneInfo._unpickle": lambda key, _: ZoneInfo(key),
    "pytz._UTC": lambda: UTC,
}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_SET": set,
    "EMPTY_TUPLE": tuple,
}
# Those that push their own argument end in one of these.
_LITERALS = (
    "INT",
    "INT1",
    "INT2",
    "LONG",
    "LONG1",
    "LONG4",
    "FLOAT",
    "STRING",
    "UNICODE",
    "UNICODE8",
    "BYTES",
    "BYTES8",
)


def is_pickle(stored: bytes | memoryview) -> bool:
    """Airflow's pickles begin with their protocol, by a byte that no JSON begins with."""
    return bytes(stored[:1]) == b"\x80"


def read_pickle(stored: bytes) -> Any:
    reader = _Reader()
    try:
        for instruction, argument, _ in pickletools.genops(stored):
            reader.follow(instruction.name, argument)
        return reader.stack.pop()
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return _named("value")


class _Reader:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def follow(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "POP" | "POP_MARK":
                self._take(1 if name == "POP" else None)
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(None if name == "TUPLE" else int(name[-1]))))
            case "FROZENSET":
                stack.append(frozenset(self._take(None)))
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                self._add(self._take({"APPEND": 1, "SETITEM": 2}.get(name)))
            case "GLOBAL":
                stack.append(_named(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(_named(".".join(self._take(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *_ = self._take(3 if name == "NEWOBJ_EX" else 2)
                stack.append(_made(maker.class_name, arguments))
            case "BUILD":
                stack.pop()
            case "BYTEARRAY8":
                stack.append(bytes(argument))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name]())
            case _ if name.endswith(_LITERALS):
                stack.append(argument)
            case _:
                raise ValueError(f"{name} is not an instruction for data")

    def _take(self, count: int | None) -> list[Any]:
        """Take so many items off the stack or, for None, those since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _add(self, items: list[Any]) -> None:
        match self.stack[-1]:
            case list() as target:
                target.extend(items)
            case set() as target:
                target.update(items)
            case dict() as target:
                target.update(zip(items[::2], items[1::2], strict=True))


def _made(path: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return _KNOWN[path](*arguments)
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, OSError):
        return _named(path)
