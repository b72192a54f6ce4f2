"""Checking values against params' schemas in a shared process, where neither may be trusted to be quick."""

from collections.abc import Mapping
from typing import Any

import msgspec

from rayflow.model import params
from rayflow.model.dag_spec import ParamSpec
from rayflow.operations.checks import sandbox

SECONDS, SECONDS_PER_MIB, MOST_SECONDS = 0.75, 1, 5
# These take time in proportion to the size of schema and value, and so need no child process while that is small.
_PLAIN_KEYWORDS = frozenset(
    {"type", "enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
    | {"minItems", "maxItems", "title", "description", "description_md", "section", "values_display", "examples"}
)
SMALL_BYTES = 8 << 10


def check_conf(specs: Mapping[str, ParamSpec], conf: Mapping[str, Any]) -> None:
    _check_all(list(params.values_to_check(specs, conf)))


def check_param(name: str, schema: Mapping[str, Any], value: Any) -> None:
    _check_all([(name, schema, value)])


def _check_all(checks: list[params.Check]) -> None:
    size = len(msgspec.json.encode(checks))
    doubtful = [name for name, schema, _ in checks if size > SMALL_BYTES or not _PLAIN_KEYWORDS.issuperset(schema)]
    if not doubtful:
        params.check_all(checks)
        return
    names = f"{', '.join(map(repr, doubtful)):.200}"
    what = f"Checking the value of param {names} against its schema, which may have a pattern that backtracks,"
    sandbox.call(what, min(SECONDS + SECONDS_PER_MIB * size / 2**20, MOST_SECONDS), params.check_all, checks)
