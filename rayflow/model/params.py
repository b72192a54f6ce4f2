"""Checking a run's conf against a DAG's params, for the SDK and for whoever triggers a run."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rayflow.model.dag_spec import ParamSpec
from rayflow.model.errors import InvalidError
from rayflow.model.masking import redact
from rayflow.model.masking.restoring import has_mask

# A param's name, its schema and a value.
Check = tuple[str, Mapping[str, Any], Any]
LONGEST_PROBLEM = 1000


def is_password(schema: Mapping[str, Any]) -> bool:
    return schema.get("format") == "password"


def name_for_masking(params: Mapping[str, ParamSpec], name: str) -> str:
    """The name that decides whether a param is masked. One with the format `password` always is."""
    return "password" if name in params and is_password(params[name].schema) else name


def check_param(name: str, schema: Mapping[str, Any], value: Any) -> None:
    if not schema:
        return
    # Slow to import, and most DAGs have no schema.
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        # The empty registry keeps a remote $ref from being fetched.
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(), registry=Registry())
    except jsonschema.ValidationError as error:
        # The message quotes the value.
        is_secret = redact(value, "password" if is_password(schema) else name) != value
        problem = f"it breaks its schema's {error.validator!r}" if is_secret else error.message
        if len(problem) > LONGEST_PROBLEM:
            problem = f"{problem[: LONGEST_PROBLEM // 2]} … {problem[-LONGEST_PROBLEM // 2 :]}"
        raise InvalidError(f"Invalid value for param {name!r}: {problem}") from None
    except RecursionError:
        raise InvalidError(f"Param {name!r} has a schema that refers to itself without end") from None
    except (jsonschema.SchemaError, Unresolvable, re.error) as error:
        raise InvalidError(f"Param {name!r} has an invalid schema: {str(error).splitlines()[0]}") from None


def check_all(checks: Iterable[Check]) -> None:
    for check in checks:
        check_param(*check)


def values_to_check(params: Mapping[str, ParamSpec], conf: Mapping[str, Any]) -> Iterator[Check]:
    for name, param in params.items():
        if name not in conf and not param.has_default:
            raise InvalidError(f"Param {name!r} has no default, so the run's conf must give it")
        if param.schema and (name in conf or not has_mask(param.default)):
            yield name, param.schema, conf.get(name, param.default)
