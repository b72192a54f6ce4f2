"""What an object is made of, so that equal ones can be told from different ones."""

import _ctypes
import copyreg
import ctypes
import gc
import io
import logging
import os
import ssl
import struct
import sys
import threading
import weakref
from collections.abc import Iterator, MappingView
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache
from pickle import PickleBuffer
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from rayflow.sdk import code_analysis
from rayflow.sdk.context.trigger_input import WatchedDict
from rayflow.sdk.files.data import Data
from rayflow.sdk.values.reductions import lossless_reduction

# These cannot be pickled, or not alike in two processes, and hold nothing that a result is computed from.
STATELESS = (type(threading.Lock()), type(threading.RLock()), ssl.SSLContext, logging.Handler, type(os.environ))
# The flags of a class that is written in C, whose instances may have state outside their attributes.
IMMUTABLE, HEAP = 1 << 8, 1 << 9
MEMOIZED = type(cache(abs))
# Their functions are methods of one generator, which each process seeds anew.
GLOBAL_GENERATORS = ("random", "numpy.random")


def library_name(value: Any) -> tuple[str, str] | None:
    """Return the module and the name under which Python or an installed package has it, if one does."""
    kind = type(value)
    if kind is MethodType or kind is BuiltinFunctionType:
        for library in GLOBAL_GENERATORS:
            if any(one is value for one in getattr(sys.modules.get(library), "__dict__", {}).values()):
                return library, value.__name__
    if kind is BuiltinFunctionType:
        is_method = value.__self__ is not None and not isinstance(value.__self__, ModuleType)
        return None if is_method else (value.__module__ or "", value.__qualname__)
    if not (issubclass(kind, type | FunctionType) or (callable(value) and not code_analysis.is_own(kind))):
        return None
    if issubclass(kind, type) and is_native(value):
        return value.__module__, value.__qualname__
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str) and module in sys.modules):
        return None
    found: Any = sys.modules[module]
    if code_analysis.is_own(found) or module == "__main__" or (kind is FunctionType and code_analysis.is_own(value)):
        return None
    for part in name.split("."):
        found = getattr(found, part, None)
    # A class that an extension module makes need not be among its names.
    is_extension = issubclass(kind, type) and (_has_hidden_state(value) or "pybind11" in kind.__module__)
    return (module, name) if found is value or (is_extension and module not in sys.stdlib_module_names) else None


def is_native(cls: type) -> bool:
    return bool(cls.__flags__ & IMMUTABLE or not cls.__flags__ & HEAP)


def is_foreign(value: Any) -> bool:
    """Return whether it is a C library, or one of its functions, that `ctypes` has loaded."""
    return issubclass(type(value), (ctypes.CDLL, _ctypes.CFuncPtr))


def version_of(data: Data) -> str:
    """Return the data's version. It is empty if there is nothing there, as for a file that the task is to write."""
    try:
        return data.version()
    except FileNotFoundError:
        return ""


def cell_contents(function: FunctionType) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has not been assigned yet.
            found.append(cell.cell_contents)
    return found


def class_of(value: Any) -> type | None:
    """Return the value's class, or None for a Ray actor, whose class Ray derives anew from one among its parts."""
    return None if "__ray_metadata__" in getattr(value, "__dict__", ()) else type(value)


def parts_of(value: Any) -> list[Any] | None:
    """Return what the object is made of, or None if it has hidden state, as an open file or a generator does."""
    for describe in (_of_python, _of_wrappers, _of_arrays):
        if (parts := describe(value)) is not None:
            return parts
    kind = type(value)
    if not code_analysis.is_own(kind) and (parts := _reduced(value)) is not None:
        return parts
    # The author's own way to pickle it may leave something out, and a library's client may refuse to be pickled.
    slots = [member for base in kind.__mro__ for member in vars(base).values() if type(member) is MemberDescriptorType]
    visible: list[Any] = [dict(sorted(getattr(value, "__dict__", {}).items()))]
    visible += [getattr(value, slot.__name__, None) for slot in slots]
    if not any(map(_has_hidden_state, kind.__mro__[:-1])):
        return visible
    native = _reduced(value)
    return None if native is None else [*visible, *native]


def _has_hidden_state(cls: type) -> bool:
    """Return whether it is written in C, and not just a mark such as `Generic`."""
    is_compiled = is_native(cls) or type(vars(cls).get("__new__")) is BuiltinFunctionType
    return is_compiled and cls.__basicsize__ > object.__basicsize__


def _of_python(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is object or issubclass(kind, STATELESS) or any(value is one for one in (sys.stdout, sys.stderr)):
        return []
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, property):
        return [value.fget, value.fset, value.fdel, value.__doc__]
    if issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    if issubclass(kind, Enum):
        return [value.name, value.value]
    if issubclass(kind, set | frozenset):
        return [set(value), getattr(value, "__dict__", None)]
    if kind is MappingProxyType:
        return [dict(value)]
    if kind is WatchedDict:
        return [dict(dict.items(value))]  # Digesting it is not the task's reading it.
    if issubclass(kind, MappingView):
        return [list(value)]
    if kind is MEMOIZED or kind.__name__ == "_lru_list_elem":
        # What it has remembered, such as a file that was read at import, is handed out without being read again.
        return [one for one in gc.get_referents(value) if not isinstance(one, type)]
    if issubclass(kind, logging.Logger):
        return [value.name]
    if kind in (GetSetDescriptorType, MemberDescriptorType):
        return [value.__name__]
    if issubclass(kind, weakref.ref):
        return [value()]
    if issubclass(kind, threading.local):
        return [vars(value)]
    if kind is ContextVar:
        return [value.name, *gc.get_referents(value), value.get(None)]
    if is_foreign(value):
        return [vars(value).get("_name") or vars(value).get("__name__")]
    if kind is struct.Struct:
        return [value.format]
    if kind is memoryview:
        return [value.format, value.shape, value.tobytes()]
    if issubclass(kind, io.IOBase) and (value.closed or not value.readable()):
        return [getattr(value, "name", None)]
    if issubclass(kind, Data):
        return [value.url, value.conn_id, version_of(value)]
    return None


def _of_wrappers(value: Any) -> list[Any] | None:
    """Return what libraries make of the author's functions and classes, without the ids that they give them."""
    kind = type(value)
    match kind.__module__.partition(".")[0], kind.__name__:
        case "pydantic", "Decorator":
            return [value.cls_var_name, value.func, value.info]
        case "ray", "RemoteFunction":
            return [value._function, value._default_options]
        case "torch", "ScriptFunction":
            return [value.inlined_graph.str(print_source_ranges=False)]
    if "__ray_metadata__" in getattr(value, "__dict__", ()):
        return [value.__ray_metadata__.modified_class.__ray_actor_class__, value._default_options]
    return None


def _of_arrays(value: Any) -> list[Any] | None:
    """Return the parts of an array, a frame or a tensor: its items, and not how they happen to lie in memory."""
    kind = type(value)
    numpy, pandas, torch = (sys.modules.get(name) for name in ("numpy", "pandas", "torch"))
    if numpy and kind in (numpy.ndarray, numpy.memmap):
        if value.dtype.hasobject:
            return [value.dtype, value.shape, value.ravel().tolist()]
        return [value.dtype, value.shape, PickleBuffer(numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8))]
    if pandas and kind is pandas.DataFrame:
        columns = [column.to_numpy() if _is_numpy(column, numpy) else column.array for _, column in value.items()]
        return [value.index, value.columns, value.attrs, *columns]
    if torch and kind is torch.Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
        # Not its device, since a probe has no GPU.
        flat = value.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
        # As a buffer, the copy is not held once it is digested.
        items = PickleBuffer(flat.view(torch.uint8).numpy()) if flat.numel() else None
        return [str(value.dtype), tuple(value.shape), value.requires_grad, items, value.grad if value.is_leaf else None]
    if torch and torch.is_storage(value):
        return [torch.empty(0, dtype=torch.uint8).set_(value.untyped().cpu())]
    return None


def _is_numpy(column: Any, numpy: Any) -> bool:
    return isinstance(column.dtype, numpy.dtype)


def _reduced(value: Any) -> list[Any] | None:
    """Return what a pickle would be made from. A pickle itself depends on the order of sets, and on which parts are
    shared.
    """
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reduce(value) if reduce else lossless_reduction(value) or value.__reduce_ex__(5)
    except Exception:  # Each library refuses in its own way.
        return None
    if isinstance(reduced, str):
        # Only a name, under which the author's module may have a library's wrapper of any function.
        attributes = getattr(value, "__dict__", {})
        return [reduced, attributes if "__wrapped__" in attributes else None]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
