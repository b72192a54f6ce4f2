"""Digests of values and of the author's code, which are the same in every process and change when their meaning may."""

import hashlib
import marshal
import mmap
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path, PurePath
from pickle import PickleBuffer
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Self

from rayflow.sdk import code_analysis
from rayflow.sdk.cache.state import object_state, outside_files, packages
from rayflow.sdk.cache.state.loaded_modules import LoadedModules, members_used
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.definitions.edges import Linkable
from rayflow.sdk.files.data import Data
from rayflow.sdk.values.item_identity import ADDRESS
from rayflow.stable_names import stable_name

SCALARS = frozenset({type(None), bool, int, float, complex, type(...)})
KNOWN_BY_REPR = frozenset({range, Decimal, date, time, timedelta})
# They say where a class is written, or hold state that Python fills in as it goes.
CLASS_NOISE = {"__dict__", "__weakref__", "__firstlineno__", "_abc_impl", "__slotnames__"}
# Pydantic derives these from a model's fields, and puts addresses in them.
CLASS_NOISE |= {f"__pydantic_{name}__" for name in ("core_schema", "validator", "serializer", "parent_namespace")}
CLASS_NOISE |= {"__signature__", "__pydantic_setattr_handlers__"}
# A longer list of plain values is hashed in one piece.
LONGEST_WALKED, DEEPEST_PLAIN = 200, 6
PLAIN, CONTAINERS = SCALARS | {str}, frozenset({list, tuple, dict})
LONGEST_TEXT, MOST_TEXTS = 100_000, 2000
# Each function that another refers to takes several frames.
RECURSION_LIMIT = 6000


class Uncacheable(Exception):
    """Something that a result may depend on cannot be compared. The text says what."""

    is_placed = False

    def within(self, place: str) -> "Uncacheable":
        """Return the error with the innermost name that leads to the value."""
        placed = self if self.is_placed else Uncacheable(f"{self} in {place}")
        placed.is_placed = True
        return placed


class Fingerprint:
    """Computes digests of values and code.

    Each object is digested once, so a later digest takes it as it was when it was first met.
    """

    def __init__(
        self, project: Project, loaded: LoadedModules, scratch: str, substitutes: Mapping[type, object]
    ) -> None:
        """A value of a type in `substitutes` counts as what that maps to, or is refused if that is an error."""
        self._project, self._loaded, self._substitutes = project, loaded, substitutes
        self._scratch = f"{scratch}/"
        # The digests of the author's globals, by a name for people, with each before those that refer to it.
        self.globals: dict[str, bytes] = {}
        # The first texts that were met, any of which may have a path that compiled code goes on to open.
        self.texts: dict[str, None] = {}
        self.has_met_c_library = False
        # The URLs of each `File` and `Dir` that was met.
        self.urls: set[str] = set()
        # The objects are kept, so that no id is used again.
        self._known: dict[tuple[int, bool], tuple[bytes, object]] = {}
        self._modules: dict[tuple[str, code_analysis.Mentions | None], bytes] = {}
        self._depth = 0
        # A path that code refers to counts by its name, since what the task opens is recorded. An argument is data.
        self._is_in_code = False
        self._budget = outside_files.HashBudget()

    def branch(self) -> Self:
        """Return a copy that goes on from here without changing this one."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._known, other._modules, other.globals, other.texts = dict(self._known), dict(self._modules), {}, {}
        return other

    def of(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            return self._digest(value)
        return self._guarded(self._digest, value, is_in_code=False)

    def of_code(self, code: CodeType, namespace: Mapping[str, Any]) -> bytes:
        """Digest code, with the globals that it refers to."""
        return self._guarded(self._code_in, code, namespace, is_in_code=True)

    def of_member(self, module: str, name: str) -> bytes:
        return self._guarded(self._global, self._loaded.namespaces[module], name, None, is_in_code=True)

    def _guarded(self, digest: Any, *arguments: Any, is_in_code: bool) -> bytes:
        limit, self._is_in_code = sys.getrecursionlimit(), is_in_code
        sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
        try:
            return bytes(digest(*arguments))
        except Uncacheable:
            raise
        except outside_files.TooManyFiles as error:
            raise Uncacheable(str(error)) from None
        except Exception as error:  # The author's objects may raise anything as they are looked at.
            raise Uncacheable(f"{type(error).__name__} was raised by looking at a value") from error
        finally:
            sys.setrecursionlimit(limit)

    def _all(self, label: str, values: Iterable[Any]) -> bytes:
        return _hash(label, *[self._digest(value) for value in values])

    def _digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind in SCALARS:
            return _hash("scalar", marshal.dumps(value, 2))
        if kind in KNOWN_BY_REPR:
            return _hash("repr", repr(value))
        if kind in (bytes, bytearray, PickleBuffer):
            return _hash(kind.__name__, value.raw() if kind is PickleBuffer else value)
        if substitute := self._substitutes.get(kind):
            if isinstance(substitute, Uncacheable):
                raise Uncacheable(f"{substitute}, through the {kind.__name__}")
            return self._all("stand-in", [substitute])
        if (key := (id(value), self._is_in_code)) not in self._known:
            # For an object that contains itself.
            self._known[key] = _hash("cycle", str(self._depth)), value
            self._depth += 1
            try:
                self._known[key] = self._object(value), value
            except BaseException:
                del self._known[key]
                raise
            finally:
                self._depth -= 1
        return self._known[key][0]

    def _object(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            return self._sequence(kind.__name__, value)
        if kind is dict:
            return _hash("dict", self._sequence("keys", list(value)), self._sequence("values", list(value.values())))
        if kind in (set, frozenset):
            return self._set(value)
        if issubclass(kind, PurePath):
            return self._path(value)
        if kind is CodeType:
            return self._code(value)
        if issubclass(kind, type | FunctionType | BuiltinFunctionType | ModuleType):
            was_in_code, self._is_in_code = self._is_in_code, True
            try:
                return self._definition(value)
            finally:
                self._is_in_code = was_in_code
        if name := object_state.library_name(value):
            return _library(*name)
        self.has_met_c_library |= object_state.is_foreign(value)
        if issubclass(kind, Data):
            self.urls.add(value.url)
        if (parts := self._mapped_file(value) or object_state.parts_of(value)) is None:
            raise Uncacheable(f"it cannot compare the {kind.__module__}.{kind.__qualname__}")
        return self._all("object", [object_state.class_of(value), *parts])

    def _mapped_file(self, value: Any) -> list[Any] | None:
        """Have an array that maps a large file outside the project count as that file does, without reading it."""
        numpy = sys.modules.get("numpy")
        if not (numpy and type(value) is numpy.memmap and value.mode == "r" and value.filename):
            return None
        file, whole = str(value.filename), value
        while type(whole.base) is numpy.memmap:
            whole = whole.base
        is_outside = self._project.name_of(file) is None and not file.startswith(self._scratch)
        is_large = (outside_files.size_of_file(file) or 0) > outside_files.LARGEST_HASHED
        if not (is_outside and is_large and type(whole.base) is mmap.mmap):
            return None
        start = whole.offset + value.ctypes.data - whole.ctypes.data
        return [file, outside_files.version(file), start, value.dtype, value.shape, value.strides]

    def _sequence(self, label: str, values: list[Any] | tuple[Any, ...]) -> bytes:
        if len(values) > LONGEST_WALKED and (texts := _texts_if_plain(values)) is not None:
            # Version 2 does not tell equal objects from identical ones.
            data = marshal.dumps(values, 2)
            if not any(os.fsencode(place) in data for place in (self._scratch, *self._project.spellings)):
                for text in texts:
                    self._text(text)
                return _hash(label, data)
        return self._all(label, values)

    def _set(self, values: Iterable[Any]) -> bytes:
        # Where the items refer to each other, their digests depend on which of them is met first.
        ordered = sorted(values, key=lambda value: ADDRESS.sub("", repr(value)))
        return _hash("set", *sorted([self._digest(value) for value in ordered]))

    def _text(self, text: str) -> bytes:
        if self._scratch in text:
            # A file that another task returned, whose path a template has put into a command.
            text = self._with_contents(text)
        elif len(text) < LONGEST_TEXT and len(self.texts) < MOST_TEXTS:
            self.texts[text] = None
        return _hash("text", self._project.relocate(text))

    def _with_contents(self, text: str) -> str:
        """Replace each path of a received copy in the text with a digest of its contents.

        Each copy lies in a folder of its own, wherever this attempt put it. A path into it can lead to all of it.
        """
        holder = re.escape(self._scratch) + r"(inputs-\w+/)?[\w.-]*"
        return re.sub(holder, lambda found: outside_files.tree(found[0], None), text)

    def _path(self, path: PurePath) -> bytes:
        place = os.path.abspath(path)  # noqa: PTH100
        if place.startswith(self._scratch):
            return _hash("received", self._with_contents(place))
        name = self._text(str(path))
        if self._is_in_code or not isinstance(path, Path) or getattr(path, "protocol", None):
            return _hash("path", name)
        if (within := self._project.name_of(place)) is not None:
            return _hash("path", name, self._project.tree_state(within))
        return _hash("path", name, outside_files.tree(place, self._budget))

    def _definition(self, value: Any) -> bytes:
        if isinstance(value, ModuleType):
            return self._module(value, None)
        if name := object_state.library_name(value):
            return _library(*name)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, BuiltinFunctionType):
            return self._all("built-in", [value.__name__, value.__self__])
        return self._function(value)

    def _class(self, cls: type) -> bytes:
        members = {name: member for name, member in sorted(vars(cls).items()) if name not in CLASS_NOISE}
        if is_dataclass(cls) and re.fullmatch(rf"{re.escape(cls.__name__)}\((\*, )?\w+: .*\)", cls.__doc__ or ""):
            # It was made from the fields, which count already, and has the addresses of their defaults.
            members["__doc__"] = None
        # The order of a model's fields or an enum's members is in their own tables.
        return self._all("class", [cls.__qualname__, type(cls), cls.__bases__, members])

    def _function(self, function: FunctionType) -> bytes:
        if compiled := vars(function).get("_torchdynamo_orig_callable"):
            # The rest is the state of PyTorch's compiler.
            return self._all("compiled", [compiled])
        code = function.__code__
        cells = object_state.cell_contents(function)
        defaults = [function.__defaults__, function.__kwdefaults__, vars(function)]
        if not code_analysis.is_own(function):
            # What a library's decorator returned. Its own code is known by the library's version.
            made_by = _library(function.__globals__.get("__name__") or "", code.co_qualname)
            return _hash("wrapper", made_by, self._all("state", [*cells, *defaults]))
        described = [function.__name__, function.__doc__, function.__annotations__]
        own = self._all("function", [*cells, *defaults, *described])
        return _hash("function", own, self._code_in(code, self._loaded.as_found(function.__globals__)))

    def _code(self, code: CodeType) -> bytes:
        shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
        names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        return _hash("code", code.co_code, code.co_exceptiontable, ascii((shape, names)), self._digest(code.co_consts))

    def _code_in(self, code: CodeType, namespace: Mapping[str, Any]) -> bytes:
        used = code_analysis.mentions(code)
        parts = [self._digest(code)]
        parts += [self._global(namespace, name, used) for name in used.globals if name in namespace]
        # Code that works out a name as it runs may mean any.
        if {"globals", "eval", "exec"}.intersection(used.globals):
            parts.append(self._members(namespace, None))
        if {"sys", "modules"} <= used.names or "__subclasses__" in used.names:
            parts += [self._members(other, None) for other in self._loaded.of_project()]
        return _hash("code in", *parts)

    def _global(self, namespace: Mapping[str, Any], name: str, used: code_analysis.Mentions | None) -> bytes:
        value, label = namespace[name], self._loaded.label(namespace, name)
        if issubclass(type(value), ModuleType):
            return _hash(name, self._module(value, None if used is None or name in used.wholes else used))
        try:
            digest = self._digest(value)
        except Uncacheable as error:
            raise error.within(label) from None
        self.globals[label] = digest
        return _hash(name, digest)

    def _module(self, module: ModuleType, used: code_analysis.Mentions | None) -> bytes:
        """Digest a library's version or, for the author's module, the members that are used (all, for None)."""
        if not code_analysis.is_own(module):
            return _library(module.__name__, "")
        if (visit := (module.__name__, used)) not in self._modules:
            # For modules that import each other.
            self._modules[visit] = name = _hash("module", module.__name__)
            try:
                self._modules[visit] = _hash(name, self._members(self._loaded.as_found(vars(module)), used))
            except BaseException:
                del self._modules[visit]
                raise
        return self._modules[visit]

    def _members(self, namespace: Mapping[str, Any], used: code_analysis.Mentions | None) -> bytes:
        names = members_used(namespace, used)
        if used is None:
            # A DAG file's tasks and their outputs are among its globals, and would tie a result to its run.
            names = [name for name in names if not issubclass(type(namespace[name]), Linkable)]
        return _hash("members", *[self._global(namespace, name, used) for name in names])


def _texts_if_plain(values: Iterable[Any]) -> list[str] | None:
    """Return the first texts in lists, tuples and dicts of plain values. None if they have anything else."""
    level, texts = list(values), list[str]()
    for depth in range(DEEPEST_PLAIN):
        if not (kinds := set(map(type, level))) <= PLAIN | CONTAINERS:
            return None
        if str in kinds:
            found = (one for one in level if type(one) is str)
            # The folder of the first stands for a flat list of paths, which leaves room for the texts of the code.
            texts += islice(found, MOST_TEXTS) if depth else [next(found).rpartition("/")[0]]
        if kinds <= PLAIN:
            return texts
        inner = {id(one): one for one in level if type(one) in CONTAINERS}.values()
        level = [*chain.from_iterable(inner), *chain.from_iterable(one.values() for one in inner if type(one) is dict)]
    return None


def _hash(*parts: str | bytes | bytearray | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.digest()


def _library(module: str, name: str) -> bytes:
    return _hash("library", *stable_name(module, name), packages.version_of(module.partition(".")[0]))
