"""Filtering and sorting trials by their params and metrics."""

import json
import operator
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from rayflow.model.api.experiments import DETAILS, IDENTITY, METRICS, PARAMS, Trial
from rayflow.model.errors import InvalidError

MOST_CONDITIONS = 20
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_QUOTED = r""""[^"]*"|'[^']*'"""
_WORD = re.compile(rf"(?:{_QUOTED}|\S)+")
_CONDITION = re.compile(rf"({_QUOTED}|[^<>=!~]+)\s*(<=|>=|==|!=|[<>=~])\s*([^<>=!~\s].*)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}

Test = Callable[[Trial], bool]


def column_named(name: str, columns: Collection[str]) -> str:
    """Return the column that a name stands for. `params.` and `metrics.` may be left out."""
    for column in (name, METRICS + name, PARAMS + name):
        if column in columns or column in (*IDENTITY, *DETAILS):
            return column
    alike = get_close_matches(name, [column.partition(".")[2] or column for column in columns][:2000], 1)
    raise InvalidError(f"No trial has {name!r}" + "".join(f". Did you mean {one!r}?" for one in alike))


def parse(text: str, columns: Collection[str]) -> list[Test]:
    """Read conditions such as `loss < 0.3 and optimizer = adam`. A text with no operator is searched for."""
    parts: list[list[str]] = [[]]
    for word in _WORD.findall(text):
        if word.lower() == "and":
            parts.append([])
        else:
            parts[-1].append(word)
    if len(parts) > MOST_CONDITIONS:
        raise InvalidError(f"A filter can have {MOST_CONDITIONS} conditions, not {len(parts)}")
    return [_test(" ".join(words), columns) for words in parts if words]


def _test(text: str, columns: Collection[str]) -> Test:
    if not (found := _CONDITION.fullmatch(text)):
        if re.search("[<>=~]", text) and not re.fullmatch(_QUOTED, text):
            raise InvalidError(
                f"{text!r} is not a condition such as loss < 0.3. Compare with =, !=, <, <=, >, >= or ~."
            )
        sought = _unquoted(text).casefold()
        return lambda trial: sought in _searched(trial)
    column, sign, given = column_named(_unquoted(found[1].strip()), columns), found[2], found[3]
    wanted, spelling = _value(given), _unquoted(given)
    if sign == "~":
        return lambda trial: spelling.casefold() in as_text(trial.get(column)).casefold()
    if sign in ORDERINGS:
        kinds = (str,) if isinstance(wanted, str) else (int, float)
        if wanted is None or (column.startswith(METRICS) and isinstance(wanted, str)):
            raise InvalidError(f"{column} is compared with a number, not with {given!r}")
        return lambda trial: isinstance(value := trial.get(column), kinds) and ORDERINGS[sign](value, wanted)
    return lambda trial: _equals(trial.get(column), wanted, spelling) is (sign != "!=")


def _equals(value: Any, wanted: Any, spelling: str) -> bool:
    """Whether a value is the one wanted or, if it is a list such as the tags, has it."""
    if isinstance(value, list):
        is_spelled = as_text(value).replace(" ", "") == spelling.replace(" ", "")
        return is_spelled or any(_equals(item, wanted, spelling) for item in value)
    return bool(value == (spelling if isinstance(value, str) else wanted))


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _CONSTANTS.get(text.lower(), _unquoted(text))


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _searched(trial: Trial) -> str:
    values = (trial.run_id, trial.task_id, trial.label, trial.user, trial.state, *trial.tags, *trial.params.values())
    return "\n".join(map(as_text, values)).casefold()


def as_text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def sorted_by(trials: list[Trial], order_by: Sequence[str], columns: Collection[str]) -> list[Trial]:
    """Sort by columns, downwards for one with `-` before it. Trials that lack a value come last either way."""
    for name in reversed(order_by):
        column = column_named(name.removeprefix("-"), columns)
        pairs = [(trial.get(column), trial) for trial in trials]
        present = [(sort_key(value), trial) for value, trial in pairs if value is not None]
        present.sort(key=operator.itemgetter(0), reverse=name.startswith("-"))
        trials = [trial for _, trial in present] + [trial for value, trial in pairs if value is None]
    return trials


def sort_key(value: Any) -> tuple[int, Any]:
    if isinstance(value, list):
        return 2, list(map(sort_key, value))
    return (0, value) if isinstance(value, int | float) else (1, as_text(value))
