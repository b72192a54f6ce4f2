"""Hooks on what Python code opens, looks for, imports and starts. Nothing is hooked until a task is recorded."""

import _posixsubprocess
import builtins
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

Handlers = Mapping[str, Callable[..., None]]

# Python raises no audit event for these, so they are wrapped. Each is reported under the name at its end.
UNAUDITED = (
    (os, "stat", "stat"),
    (os, "lstat", "stat"),
    (os, "access", "stat"),
    (type(os.environ), "__getitem__", "getenv"),
    (type(os.environ), "__iter__", "environ"),
    (builtins, "__import__", "__import__"),
    (import_module("importlib._bootstrap"), "_gcd_import", "import_module"),
    (_posixsubprocess, "fork_exec", "fork_exec"),
)
# `shutil` and others look in these to learn what a function can do.
CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)

_handlers: Handlers = {}
_thread = threading.local()


@contextmanager
def hooked(handlers: Handlers) -> Iterator[None]:
    """Report events to these handlers.

    Each handler is given the arguments of its event. Whatever one raises goes to that of the event `error`.
    """
    global _handlers
    _add_audit_hook()
    outer = _handlers
    with ExitStack() as stack:
        # A task may run `dag.test()`, within which these are wrapped already.
        if not outer:
            for holder, name, event in UNAUDITED:
                stack.enter_context(_wrapped(holder, name, event))
        _handlers = handlers
        try:
            yield
        finally:
            _handlers = outer


@contextmanager
def paused() -> Iterator[None]:
    """Report nothing of what this thread does."""
    before, _thread.is_handling = getattr(_thread, "is_handling", False), True
    try:
        yield
    finally:
        _thread.is_handling = before


def report(event: str, arguments: tuple[Any, ...]) -> None:
    # What a handler itself opens is not the task's doing.
    if event not in (handlers := _handlers) or getattr(_thread, "is_handling", False):
        return
    _thread.is_handling = True
    try:
        handlers[event](*arguments)
    except Exception as error:
        handlers["error"](error)
    finally:
        _thread.is_handling = False


@cache
def _add_audit_hook() -> None:
    """Add the audit hook, only once, since it cannot be removed."""
    sys.addaudithook(report)


@contextmanager
def _wrapped(holder: Any, name: str, event: str) -> Iterator[None]:
    """Report each call of a function as an event. A library may keep the wrapper, so it goes on working afterwards."""
    original = getattr(holder, name)

    @wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        # PyTorch's compiler follows every call in the code that it is given, and could not follow this one.
        if not ("torch._dynamo.eval_frame" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()):
            report(event, (arguments, options))
        return original(*arguments, **options)

    if isinstance(holder, ModuleType):
        wrapper.__module__ = holder.__name__  # Where pickle will look for it.

    capabilities = [functions for functions in CAPABILITIES if original in functions]
    for functions in capabilities:
        functions.add(wrapper)
    setattr(holder, name, wrapper)
    try:
        yield
    finally:
        if getattr(holder, name) is wrapper:
            setattr(holder, name, original)
        for functions in capabilities:
            functions.discard(wrapper)
