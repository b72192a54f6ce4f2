"""Checking a request's body against the signature of the method of `TaskRequests` that it calls."""

from inspect import signature
from typing import Any, get_type_hints

import msgspec

from rayflow.model.errors import InvalidError
from rayflow.operations.checks.text import check_text
from rayflow.operations.lookups import missing
from rayflow.operations.task_requests import TaskRequests


def _arguments_of(name: str) -> type[msgspec.Struct]:
    hints = get_type_hints(getattr(TaskRequests, name), include_extras=True)
    _, *arguments = signature(getattr(TaskRequests, name)).parameters.values()
    defaults = {one.name: msgspec.NODEFAULT if one.default is one.empty else one.default for one in arguments}
    return msgspec.defstruct(name, [(argument, hints[argument], default) for argument, default in defaults.items()])


ARGUMENTS = {name: _arguments_of(name) for name, one in vars(TaskRequests).items() if name[0] != "_" and callable(one)}


def parse_arguments(method: str, body: dict[str, Any]) -> msgspec.Struct:
    try:
        arguments = msgspec.convert(body, ARGUMENTS.get(method) or missing("method", method))
    except msgspec.ValidationError as error:
        raise InvalidError(f"Invalid argument to {method}: {error}") from None
    _check_names(body)
    return arguments


def _check_names(arguments: dict[str, Any]) -> None:
    """Refuse any text that cannot be stored, except in what is stored encoded."""
    for name, given in arguments.items():
        if name in ("value", "conf", "secrets"):
            continue
        items = given if isinstance(given, list) else [given]
        for item in items:
            if isinstance(item, dict):
                _check_names(item)
            elif isinstance(item, str):
                check_text(f"The {name}", item)
