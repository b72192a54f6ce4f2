"""The proof that loading a DAG file gives the same result every time and does nothing else, so one load serves all.

It checks the lines that one load executed. If those use nothing that varies, every load executes the same ones.
"""

import ast
import builtins
import collections
import copy
import csv
import dataclasses
import enum
import functools
import glob
import itertools
import json
import logging
import os
import sys
import textwrap
import tomllib
import typing
import zoneinfo
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import pendulum

from rayflow.bundles.layout import loads_a_pickle
from rayflow.bundles.loading.pickled_dag import REFERENCES
from rayflow.operators import decorators
from rayflow.sdk import timezone
from rayflow.sdk.bytecode import Operation, operations
from rayflow.sdk.code_analysis import is_own, is_own_file
from rayflow.sdk.definitions import edges, task_group, xcom_arg
from rayflow.sdk.definitions.assets import BaseAsset
from rayflow.sdk.definitions.dag import DAG, DagDecorator
from rayflow.sdk.definitions.params import Param
from rayflow.sdk.secrets.variables import Variable
from rayflow.timetables import Timetable
from rayflow.worker.proof import allowed
from rayflow.worker.proof.bytecode import NAME_LOADS, Imported, Unproved, import_at, matches

OPERATIONS = (
    allowed.OPERATIONS
    | allowed.MUTATING_OPERATIONS
    | allowed.words("""
        DELETE_NAME IMPORT_FROM IMPORT_NAME IMPORT_STAR LOAD_BUILD_CLASS LOAD_LOCALS SETUP_ANNOTATIONS STORE_DEREF
        STORE_GLOBAL STORE_NAME
    """)
)
DEFINING_ATTRIBUTES = allowed.words("""
    __init__ add_task add_tasks as_setup as_teardown bash branch concat dag_id expand expand_kwargs external_python
    get_task leaves map operator output override param partial python roots run_if sensor set_downstream set_upstream
    short_circuit skip_if task task_id tasks virtualenv zip
    absolute name parent parents resolve stem suffix
""")
ATTRIBUTES = allowed.READING_ATTRIBUTES | allowed.MUTATING_ATTRIBUTES | DEFINING_ATTRIBUTES
ASSIGNABLE = allowed.words("doc doc_md pool priority_weight retries trigger_rule")
# On a `Path` these touch the disk.
FILE_OPERATIONS = allowed.words("copy group replace")
SPECIAL_NAMES = allowed.words("__annotations__ __class__ __doc__ __file__ __name__")
CALLABLES = [
    *allowed.CALLABLES,
    *allowed.members(builtins, "classmethod object property staticmethod super"),
    *allowed.members(itertools, "chain combinations pairwise product"),
    *allowed.members(pendulum, "date datetime duration timezone"),
    *allowed.members(edges, "Label chain chain_linear cross_downstream"),
    *allowed.members(decorators, "setup task teardown"),
    *allowed.members(typing, "Any Dict List Literal NamedTuple Optional Tuple TypedDict Union"),
    *(task_group.task_group, xcom_arg.literal, timezone.datetime, logging.getLogger, os.path.abspath, Path),
    *(dataclasses.dataclass, dataclasses.field, collections.namedtuple, enum.Enum, enum.StrEnum, enum.IntEnum),
    *(functools.partial, textwrap.dedent, zoneinfo.ZoneInfo),
]
# How a load reads its config.
FILE_READING = allowed.words("""
    exists glob is_dir is_file iterdir joinpath open read read_bytes read_text readlines rglob with_name with_suffix
""")
READERS = [
    *(open, print, json.load, tomllib.load, tomllib.loads, csv.reader, csv.DictReader, copy.deepcopy, Variable.get),
    *(glob.glob, os.listdir, os.path.exists, os.path.isdir, os.path.isfile, os.path.realpath),
]
DEFINITIONS = (DAG, DagDecorator, edges.Linkable, BaseAsset, Param, Timetable, decorators.TaskFunction, enum.Enum)
# What a key may be computed with. Each leaves one value on the stack, and takes as many as its function says.
KEY_OPERATIONS: dict[str, Callable[[Any], int]] = {
    **dict.fromkeys((*NAME_LOADS, "LOAD_CONST"), lambda _: 0),
    **dict.fromkeys(("FORMAT_SIMPLE", "LOAD_ATTR"), lambda _: 1),
    **dict.fromkeys(("BINARY_OP", "BINARY_SUBSCR", "FORMAT_WITH_SPEC"), lambda _: 2),
    "BUILD_STRING": int,
    "FORMAT_VALUE": lambda conversion_and_spec: 1 + conversion_and_spec[1],
}
# A submitted DAG's pickle may name these besides the standard library.
PICKLED_PACKAGES = frozenset({"cloudpickle", "msgspec", "pendulum", "rayflow"})


class LoadProof:
    def __init__(self, root: Path) -> None:
        self._root = f"{root}/"
        # By the identity of the code, since equal code may be in two modules.
        self._executed: dict[int, tuple[CodeType, dict[str, Any], set[int]]] = {}
        self._used_paths = self._used_file_operations = self._may_read = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the author's lines that are executed meanwhile."""
        is_authors = functools.cache(lambda file: is_own_file(file) and not file.startswith("<"))

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            code = frame.f_code
            if not is_authors(code.co_filename):
                return None
            lines = self._executed.setdefault(id(code), (code, frame.f_globals, set()))[2]

            def on_line(frame: FrameType, event: str, argument: object) -> Any:
                lines.add(frame.f_lineno)
                return on_line

            return on_line

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def why_unproved(self, *, may_read: bool = False) -> str | None:
        """Say why one load cannot serve all attempts. None if it can.

        `may_read` is for a load whose effects are proved, so that only its marks on the process are in question.
        """
        self._may_read = may_read
        try:
            self._check()
        except (Unproved, RecursionError) as reason:
            return str(reason)
        return None

    def names_used(self) -> tuple[list[Any], set[str]]:
        """The imported objects and the attributes and special names that the executed lines name. Raises `Unproved`."""
        named, attributes = list[Any](), set[str]()
        for code, imported, found, positions in self._bodies():
            for position in positions:
                name, argument = found[position][:2]
                if name == "LOAD_ATTR" or (name in (*NAME_LOADS, "STORE_NAME") and argument.startswith("__")):
                    attributes.add(argument)
                values = imported.values_of(argument) if name in NAME_LOADS else ()
                if values and not _is_in_annotation(code.co_filename, found[position]):
                    named += (allowed.last_member(value, found, position)[0] for value in values)
        return named, attributes

    def _bodies(self) -> list[tuple[CodeType, Imported, tuple[Operation, ...], list[int]]]:
        """Each piece of code that ran, with what its module imports, its operations and the executed positions."""
        imported: dict[int, Imported] = {}
        bodies = []
        for code, namespace, lines in self._executed.values():
            if not code.co_filename.startswith(self._root):
                raise Unproved(f"it runs {code.co_filename}, which is not in its snapshot")
            if REFERENCES in namespace and loads_a_pickle(Path(code.co_filename)):
                _check_pickle(namespace[REFERENCES])
                continue
            found = operations(code)
            positions = [at for at, operation in enumerate(found) if operation.line in lines or not operation.line]
            names = imported.setdefault(id(namespace), Imported(namespace))
            for position in positions:
                if found[position].name == "IMPORT_NAME":
                    names.add(import_at(found, position))
            bodies.append((code, names, found, positions))
        return bodies

    def _check(self) -> None:
        for code, names, found, positions in self._bodies():
            covered = -1
            for position in positions:
                try:
                    if position > covered:
                        covered = self._check_operation(names, found, position)
                except Unproved:
                    if not _is_in_annotation(code.co_filename, found[position]):
                        raise
        if self._used_paths and self._used_file_operations and not self._may_read:
            raise Unproved("it may change files")

    def _check_operation(self, imported: Imported, found: Sequence[Operation], position: int) -> int:
        """Check an operation, and return the position of the last one that this covers."""
        name, argument = found[position][:2]
        if name in NAME_LOADS:
            return self._check_name(imported, found, position)
        is_own_attribute = found[position - 1][:2] == ("LOAD_FAST", "self") and not found[position].is_jump_target
        if name in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            self._used_file_operations |= argument in FILE_OPERATIONS
            is_known = argument in ATTRIBUTES or allowed.is_plain_format(found, position)
            is_known |= self._may_read and argument in FILE_READING
            if not (is_known or (is_own_attribute and not argument.startswith("__"))):
                raise Unproved(f"it uses the attribute {argument}")
        elif name == "STORE_ATTR":
            if argument not in ASSIGNABLE and not is_own_attribute:
                raise Unproved(f"it assigns to the attribute {argument}")
        elif (name, argument) == ("STORE_NAME", "__del__"):
            raise Unproved("it defines __del__")
        elif name not in OPERATIONS:
            raise Unproved(f"it has the operation {name}")
        return position

    def _check_name(self, imported: Imported, found: Sequence[Operation], position: int) -> int:
        """Check the use of a name. One that is neither imported nor built in holds what checked code has computed."""
        operation, name = found[position][:2]
        values = imported.values_of(name)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME") and name not in SPECIAL_NAMES:
            if name.startswith("__"):
                raise Unproved(f"it uses {name}")
            # Generated DAGs are often published as `globals()[dag_id] = dag`.
            if name == "globals" and _is_only_stored_into(found, position):
                return position
            if name in vars(builtins):
                values.append(vars(builtins)[name])
        ends = [allowed.follow(value, found, position) for value in values]
        for value, _ in ends:
            self._used_paths |= value is Path
            if not (_is_steady(value) or (self._may_read and _only_reads(value))):
                raise Unproved(f"it uses {name}")
        return min((end for _, end in ends), default=position)


def _is_only_stored_into(found: Sequence[Operation], position: int) -> bool:
    """Whether what was loaded at `position` is used only as in `loaded()[key] = value`."""
    if not matches(found, position + 1, "CALL"):
        return False
    # How many values are on the stack above the call's result.
    height = 0
    for operation in found[position + 2 :]:
        if operation.is_jump_target or operation.name not in KEY_OPERATIONS:
            return operation.name == "STORE_SUBSCR" and height == 1 and not operation.is_jump_target
        taken = KEY_OPERATIONS[operation.name](operation.argument)
        if taken > height:
            break
        height += 1 - taken
    return False


def _only_reads(value: Any) -> bool:
    yaml = sys.modules.get("yaml")
    return allowed.is_among(value, [*READERS, *(allowed.members(yaml, "safe_load safe_load_all") if yaml else ())])


def _is_steady(value: Any) -> bool:
    """Whether it is the same in every process, and calling it does nothing but compute or define."""
    if allowed.is_among(value, CALLABLES):
        return True
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, DEFINITIONS) and kind.__module__.startswith("rayflow."):
        return True
    # What the author's own code does when it is called is watched.
    return allowed.is_plain(value) or is_own(value if isinstance(value, FunctionType) else kind)


def _check_pickle(modules: set[str]) -> None:
    for name in modules:
        package = name.partition(".")[0]
        if not (package in sys.stdlib_module_names or package in PICKLED_PACKAGES or is_own(sys.modules.get(name))):
            raise Unproved(f"its pickle refers to {name}")


def _is_in_annotation(file: str, operation: Operation) -> bool:
    place = (operation.line or 0, operation.column or 0)
    return any(start <= place < end for start, end in _annotations(file))


@functools.cache
def _annotations(file: str) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Where the file's annotations are, but for those that call something. Naming a type has no effect."""
    nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    annotations = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes]
    return [
        ((one.lineno, one.col_offset), (one.end_lineno, one.end_col_offset))
        for one in filter(None, annotations)
        if not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(one))
    ]
