"""The top-level statements of the author's modules that may change how a library behaves, such as `seed(7)`.

What loading a module leaves in the author's own globals counts by value, for the tasks that refer to it. What it
leaves inside a library cannot be seen, so these statements count for every task.
"""

import ast
import builtins
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from rayflow.sdk import code_analysis

# Calling these, or assigning to what they have, changes no result.
QUIET = re.compile(
    r"(rayflow|airflow|logging|loguru|warnings|atexit|pprint|pathlib|sys\.std(out|err)|os\.(makedirs|mkdir)"
    r"|time\.sleep|builtins(?!\.(setattr|delattr|exec|eval)$))(\.|$)"
)
# A call whose value is thrown away is made for its effect. So are these, whatever is done with theirs.
CONFIGURING = re.compile(r"seed|rand|regist|patch|dotenv|configure|^(set|use|init|enable|disable|chdir|exec|pop$)")
# The body of a function under one of these runs as the file loads.
BUILDERS = frozenset({"dag", "task_group"})

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Effect(NamedTuple):
    code: CodeType
    # Those of the top-level statement that it is in.
    lines: range


class LoadEffects:
    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        # By the identity of its definition. One that is being examined counts as having no effect so far.
        self._acts: dict[int, bool] = {}

    def of_module(self, namespace: Mapping[str, Any]) -> Iterator[Effect]:
        source = self._source(namespace)
        for statement in source.tree.body:
            first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
            lines = range(first, (statement.end_lineno or first) + 1)
            for node in self._acting([statement], source):
                yield Effect(compile(ast.unparse(node), "<effect>", "exec", dont_inherit=True), lines)

    def _source(self, namespace: Mapping[str, Any]) -> "_Source":
        if (file := namespace["__file__"]) not in self._sources:
            self._sources[file] = _Source(file, namespace)
        return self._sources[file]

    def _acting(self, block: list[ast.stmt], source: "_Source") -> Iterator[ast.AST]:
        """Yield the statements of a block that have an effect, and the conditions that decide whether they run."""
        for statement in block:
            if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
                yield from self._acting(statement.orelse, source)
            elif isinstance(statement, Function):
                names = {_last_name(decorator) for decorator in statement.decorator_list}
                is_building = bool(names & BUILDERS) and self._function_acts(statement, source)
                if is_building or self._is_decorated_for_effect(statement, source):
                    yield statement
            elif isinstance(statement, ast.ClassDef) and self._is_decorated_for_effect(statement, source):
                yield statement
            elif blocks := _blocks_of(statement):
                within = [node for inner in blocks for node in self._acting(inner, source)]
                for header in _headers_of(statement):
                    if (within and not isinstance(statement, ast.With)) or self._calls_for_effect(header, source):
                        yield header
                yield from within
            elif self._statement_acts(statement, source):
                yield statement

    def _statement_acts(self, statement: ast.stmt, source: "_Source") -> bool:
        discarded = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(discarded, ast.Call) and source.library_name(discarded.func):
            return True
        for node in ast.walk(statement):
            is_assigned = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
            if is_assigned and source.library_name(node):
                return True
        return self._calls_for_effect(statement, source)

    def _is_decorated_for_effect(self, definition: Function | ast.ClassDef, source: "_Source") -> bool:
        return any(
            self._callee_acts(decorator, source) or self._calls_for_effect(decorator, source)
            for decorator in definition.decorator_list
        )

    def _calls_for_effect(self, tree: ast.AST, source: "_Source") -> bool:
        return any(self._callee_acts(node.func, source) for node in ast.walk(tree) if isinstance(node, ast.Call))

    def _callee_acts(self, callee: ast.expr, source: "_Source") -> bool:
        if name := source.library_name(callee):
            return bool(CONFIGURING.search(name.rpartition(".")[2]))
        value = source.resolve(callee)
        if isinstance(value, type):
            methods = (inspect.getattr_static(value, name, None) for name in ("__init__", "__post_init__"))
            return any(map(self._value_acts, methods))
        if value is not None:
            return self._value_acts(value)
        # A local function, or a method of a local object.
        return any(self._function_acts(one, source) for one in source.functions.get(_last_name(callee), ()))

    def _value_acts(self, value: Any) -> bool:
        function = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
        if type(function).__module__.startswith("rayflow.") or not callable(function):
            return False
        function = inspect.unwrap(function)
        if not (isinstance(function, FunctionType) and code_analysis.is_own(function)):
            return False
        if function.__code__.co_filename != function.__globals__.get("__file__"):
            return False  # It was generated, as a dataclass's methods are.
        source = self._source(function.__globals__)
        return any(self._function_acts(one, source) for one in source.functions.get(function.__code__.co_name, ()))

    def _function_acts(self, function: Function, source: "_Source") -> bool:
        if id(function) not in self._acts:
            self._acts[id(function)] = False
            self._acts[id(function)] = any(self._acting(function.body, source))
        return self._acts[id(function)]


class _Source:
    """A module's text, and what the names in it stand for."""

    def __init__(self, file: str, namespace: Mapping[str, Any]) -> None:
        self.tree = ast.parse(Path(file).read_bytes() if file.endswith(".py") else "")
        self.functions: dict[str, list[Function]] = {}
        self._namespace = namespace
        # The full name of what each import binds, wherever in the file it is.
        self._imported: dict[str, str] = {}
        for node in _statements(self.tree.body):
            if isinstance(node, Function):
                self.functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    self._imported[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom) and not node.level:
                self._imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def library_name(self, node: ast.AST) -> str | None:
        """Return the dotted name of what the expression reaches within a library, unless that is a quiet one."""
        root, *attributes = _chain(node)
        imported = self._imported.get(root, "")
        package = sys.modules.get(imported.partition(".")[0])
        if package and not code_analysis.is_own(package):
            name = ".".join([imported, *attributes])
        else:
            value, rest = self._follow(root, attributes)
            if isinstance(value, ModuleType) and not code_analysis.is_own(value):
                name = ".".join([value.__name__, *rest])
            elif inspect.isroutine(value) and _is_of_library(value) and not rest:
                name = f"{value.__module__}.{value.__name__}"
            elif rest and not isinstance(value, ModuleType | type) and _is_of_library(type(value)):
                # The object may be the library's own state, as `decimal.getcontext()` is.
                name = ".".join([type(value).__module__, type(value).__name__, *rest])
            else:
                return None
        return None if QUIET.match(name) else name

    def resolve(self, node: ast.AST) -> Any:
        """Return the global, or the attribute of one, that the expression names. Otherwise None."""
        root, *attributes = _chain(node)
        value, rest = self._follow(root, attributes)
        return None if rest else value

    def _follow(self, root: str, attributes: list[str]) -> tuple[Any, list[str]]:
        """Follow attributes through the author's own objects, running no code. Return the value and those left over."""
        value = self._namespace.get(root, vars(builtins).get(root))
        if root not in self._namespace and root in self._imported:
            top, *inner = self._imported[root].split(".")
            value, attributes = sys.modules.get(top), [*inner, *attributes]
        for position, attribute in enumerate(attributes):
            if value is None or not code_analysis.is_own(
                value if isinstance(value, ModuleType | type) else type(value)
            ):
                return value, attributes[position:]
            value = inspect.getattr_static(value, attribute, None)
        return value, []


def _is_of_library(function: Any) -> bool:
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    return module is not None and not code_analysis.is_own(module)


def _chain(node: ast.AST) -> list[str]:
    """Return the names along an expression.

    `a.b(c)[d].e` gives a, b and e. The first is empty if the expression does not begin with a name.
    """
    if isinstance(node, ast.Attribute):
        return [*_chain(node.value), node.attr]
    if isinstance(node, ast.Call | ast.Subscript):
        return _chain(node.func if isinstance(node, ast.Call) else node.value)
    return [node.id if isinstance(node, ast.Name) else ""]


def _last_name(node: ast.AST) -> str:
    return _chain(node)[-1]


def _blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [block for one in clauses for name in ("body", "orelse", "finalbody") if (block := getattr(one, name, None))]


def _headers_of(statement: ast.stmt) -> list[ast.expr]:
    found = [getattr(statement, name) for name in ("test", "iter", "subject") if hasattr(statement, name)]
    return [*found, *(item.context_expr for item in getattr(statement, "items", ()))]


def _statements(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for inner in _blocks_of(statement):
            yield from _statements(inner)
