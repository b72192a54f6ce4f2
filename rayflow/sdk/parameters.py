"""A function's parameters. A plain function's code object is far cheaper to read than its signature."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, TypeGuard


class Parameters(NamedTuple):
    # Those that may be passed by position come first.
    names: tuple[str, ...]
    positional: int
    # Whether there is a `**kwargs`.
    takes_all: bool


def _is_plain(function: object) -> TypeGuard[FunctionType]:
    return type(function) is FunctionType and not function.__dict__


def parameters_of(function: Callable[..., Any]) -> Parameters:
    if _is_plain(function):
        code = function.__code__
        own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return Parameters(own, code.co_argcount, bool(code.co_flags & inspect.CO_VARKEYWORDS))
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return Parameters((), 0, False)
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = (*positional, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY))
    return Parameters(names, len(positional), any(p.kind is p.VAR_KEYWORD for p in parameters))


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    if not _is_plain(function):
        return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.default is not p.empty}
    names, positional, _ = parameters_of(function)
    defaults = function.__defaults__ or ()
    by_position = dict(zip(names[positional - len(defaults) : positional], defaults, strict=True))
    return by_position | (function.__kwdefaults__ or {})


def wants_checkpoint(function: Callable[..., Any], airflow_version: int | None) -> bool:
    """Return whether a function's `checkpoint` parameter is for Rayflow's.

    A function that gives the name a default of its own, such as a model's name, means something else by it.
    """
    default = inspect.signature(function).parameters["checkpoint"].default
    return default is inspect.Parameter.empty or (default is None and airflow_version is None)


def by_name(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of a call. Those that `*args` takes are a tuple under its name."""
    # Not by a subclass's own methods, which for a run's conf would count it as read.
    keywords = dict(dict.items(kwargs)) if isinstance(kwargs, dict) else dict(kwargs)
    if not args:
        return keywords
    names, positional, _ = parameters_of(function)
    named = dict(zip(names[:positional], args, strict=False))
    if len(args) > positional:
        parameters = inspect.signature(function).parameters.values()
        named[next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")] = tuple(args[positional:])
    return named | keywords
