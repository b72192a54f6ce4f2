"""All that proved code may use.

Code reaches an object only by a name, an import or an attribute. So if each named object is on these lists, and no
listed attribute of any of them leads to state, then neither does anything that the code computes from them.
"""

import builtins
import datetime
import json
import logging
import math
import os
import re
import string
import time
import zoneinfo
from collections.abc import Sequence
from enum import Enum
from types import BuiltinFunctionType, ModuleType
from typing import Any

import pendulum

from rayflow.sdk.bytecode import Operation
from rayflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException
from rayflow.sdk.ml.metrics import log_metric, log_metrics
from rayflow.sdk.ml.params import log_params
from rayflow.sdk.secrets.variables import Variable
from rayflow.worker.proof.bytecode import Unproved, constant_key, matches, member


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def members(holder: object, names: str) -> list[Any]:
    return [getattr(holder, name) for name in names.split()]


# They work on what is already on the stack or in local variables.
OPERATIONS = words("""
    BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE
    BUILD_STRING BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_KW CHECK_EXC_MATCH COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
    COPY_FREE_VARS DELETE_FAST DICT_MERGE DICT_UPDATE END_FOR FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER
    GET_ITER IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP
    LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST
    LOAD_FAST_AND_CLEAR LOAD_SPECIAL MAKE_CELL MAKE_FUNCTION MAP_ADD POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PUSH_EXC_INFO RAISE_VARARGS RERAISE RETURN_CONST RETURN_GENERATOR
    RETURN_VALUE SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STOPITERATION_ERROR STORE_FAST SWAP TO_BOOL UNARY_INVERT
    UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
""")
# These change a list, a dict or a set.
MUTATING_OPERATIONS = words("DELETE_SUBSCR INPLACE_OP STORE_SLICE STORE_SUBSCR")
MUTATING_ATTRIBUTES = words("add append clear discard extend insert pop popitem remove reverse setdefault sort update")
READING_ATTRIBUTES = words("""
    capitalize casefold center count decode encode endswith find hex index isalnum isalpha isdecimal isdigit islower
    isnumeric isspace isupper join ljust lower lstrip partition removeprefix removesuffix replace rfind rjust
    rpartition rsplit rstrip split splitlines startswith strip swapcase title upper zfill
    copy fromkeys get items keys values difference intersection isdisjoint issubset issuperset union
    bit_length is_integer
    date day days fromisoformat hour isoformat minute month second seconds strftime strptime total_seconds weekday year
    findall fullmatch group groupdict groups match search sub
""")

# Functions and classes of plain data, and calls whose whole effect is outside the process.
CALLABLES = [
    *members(builtins, "abs all any bin bool bytes chr dict divmod enumerate filter float format frozenset hex int"),
    *members(builtins, "isinstance iter len list map max min next ord pow range repr reversed round set slice"),
    *members(builtins, "sorted str sum tuple zip"),
    *(one for one in vars(builtins).values() if isinstance(one, type) and issubclass(one, Exception)),
    *(one for one in vars(math).values() if isinstance(one, BuiltinFunctionType)),
    *members(json, "dumps loads"),
    *members(re, "compile escape findall fullmatch match search split sub"),
    *members(datetime, "date datetime time timedelta timezone"),
    *(os.getenv, os.path.join, os.path.basename, os.path.dirname, os.path.splitext),
    *(AirflowException, AirflowFailException, AirflowSkipException),
]
# What they print or fetch differs from one time to the next, so they belong in tasks and not in a file's loading.
TASK_CALLABLES = [
    *(print, log_metric, log_metrics, log_params, Variable.get, time.sleep, time.time, pendulum.now),
    *members(logging, "debug error exception info warning"),
]
TASK_ATTRIBUTES = words("args debug error exception info now timestamp today warning")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, re.Pattern, re.RegexFlag})
TIMES = frozenset(
    {
        *members(datetime, "date datetime time timedelta timezone"),
        *members(pendulum, "Date DateTime Duration FixedTimezone Time Timezone"),
        zoneinfo.ZoneInfo,
    }
)


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_immutable, value))
    if kind in TIMES:
        return is_immutable(getattr(value, "tzinfo", None))
    return kind in SCALARS or (isinstance(value, Enum) and kind.__module__.startswith("rayflow."))


def is_plain(value: Any) -> bool:
    """Whether it is immutable data, or lists, dicts and sets of it. A cycle raises `RecursionError`."""
    if type(value) is dict:
        return all(map(is_immutable, value)) and all(map(is_plain, value.values()))
    return all(map(is_plain, value)) if type(value) in (list, tuple, set) else is_immutable(value)


def is_among(value: Any, known: Sequence[Any]) -> bool:
    return any(value is one for one in known)


def is_plain_format(found: Sequence[Operation], position: int) -> bool:
    """Whether the attribute at `position` is `format` of a constant. Other text's fields could lead anywhere."""
    text = found[position - 1]
    if found[position].argument != "format" or not matches(found, position, "LOAD_ATTR") or text.name != "LOAD_CONST":
        return False
    try:
        fields = list(string.Formatter().parse(text.argument))
    except (TypeError, ValueError):
        return False
    return not any("." in (name or "") or "{" in (spec or "") for _, name, spec, _ in fields)


def last_member(value: Any, found: Sequence[Operation], position: int) -> tuple[Any, int]:
    """Take the attributes that follow the name at `position`, as far as they are those of a namespace.

    Return what that leads to, and the position of its last operation.
    """
    while isinstance(value, ModuleType) or value is Variable or _is_namespace_class(value):
        if not matches(found, position + 1, "LOAD_ATTR"):
            break
        position += 1
        value = member(value, found[position].argument)
    return value, position


def follow(value: Any, found: Sequence[Operation], position: int) -> tuple[Any, int]:
    """As `last_member`, but a read of the environment gives text."""
    value, position = last_member(value, found, position)
    if value is os.environ:
        if constant_key(found, position) is not None:
            return "", position
        if matches(found, position + 1, "LOAD_ATTR") and found[position + 1].argument == "get":
            return os.getenv, position + 1
        raise Unproved("it may change the environment")
    return value, position


def _is_namespace_class(value: Any) -> bool:
    return value is datetime.timezone or (isinstance(value, type) and issubclass(value, Enum))
