"""Which Airflow release a DAG folder was written for, as far as its files show without being run."""

import ast
import re
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rayflow.bundles.discovery import find_dag_files
from rayflow.model.bundles import AirflowVersion, BundleOptions
from rayflow.settings import Core

# Modules and names that the one release lacks, so that it cannot load a file that imports them.
ONLY_IN_3 = (
    "airflow.sdk.*",
    "airflow.timetables.assets.*",
    "airflow.task.trigger_rule.*",
    "airflow.task.weight_rule.*",
)
ONLY_IN_2 = (
    *("airflow.contrib.*", "airflow.operators.*_operator.*", "airflow.hooks.*_hook.*", "airflow.sensors.*_sensor.*"),
    *("airflow.operators.dummy.*", "airflow.operators.subdag.*", "airflow.www.*", "airflow.utils.dates.days_ago."),
    "airflow.utils.decorators.apply_defaults.",
)
DAG_ARGUMENTS_ONLY_IN_2 = frozenset({"schedule_interval", "timetable", "concurrency", "orientation", "fail_stop"})
# Airflow 2 can have this provider installed, and Airflow 3 loads a file with such a template, but both are rare.
STANDARD_PROVIDER = "airflow.providers.standard."
TEMPLATE_OF_2 = re.compile(r"\{\{\s*((?:next_|prev_)?execution_date|(?:next|prev|yesterday|tomorrow)_ds(?:_nodash)?)\b")
HOW_TO_DECIDE = (
    "Set [core] airflow_version (RAYFLOW__CORE__AIRFLOW_VERSION) or the bundle's airflow_version to 2 or 3, "
    "or run rayflow db import-airflow"
)


class Sign(NamedTuple):
    version: AirflowVersion
    # The other release could not load the file.
    is_certain: bool
    what: str


class Evidence(NamedTuple):
    version: AirflowVersion | None
    # What shows the version, or why nothing does. It is empty if no file mentions Airflow.
    why: str

    def as_options(self) -> BundleOptions:
        undecided = f"{self.why}. {HOW_TO_DECIDE}" if self.why and not self.version else None
        return BundleOptions(self.version, undecided=undecided)


def evidence_in(dag_folder: Path, core: Core) -> Evidence:
    """Weigh the signs in a folder's Python files and its plugins, leaving out what `.airflowignore` does."""
    found: dict[bool, dict[AirflowVersion, str]] = {True: {}, False: {}}
    uses_airflow = False
    every_file = replace(core, dag_discovery_safe_mode=False, airflow_version=None)
    for folder in filter(Path.is_dir, (dag_folder, dag_folder.parent / "plugins")):
        for file in find_dag_files(folder, every_file).files:
            source = (folder / file).read_bytes()
            # A file that makes its DAGs through a library may have the word only in a comment.
            if b"airflow" in source.lower():
                uses_airflow = True
                for sign in _signs_in(source):
                    found[sign.is_certain].setdefault(sign.version, f"{folder.name}/{file} {sign.what}")
    match sorted((found[True] or found[False]).items()):
        case [(version, why)]:
            return Evidence(version, why)
        case [(_, of_2), (_, of_3)]:
            return Evidence(None, f"Its files are for both: {of_2}, as in Airflow 2, and {of_3}, as in Airflow 3")
    return Evidence(None, "No file shows which it was written for" if uses_airflow else "")


def options_for(dag_folder: Path, core: Core) -> BundleOptions:
    """Return how a folder is read where no installation has decided it."""
    return BundleOptions(core.airflow_version) if core.airflow_version else evidence_in(dag_folder, core).as_options()


@lru_cache(maxsize=4096)
def _signs_in(source: bytes) -> tuple[Sign, ...]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ()
    if not any(name.startswith("airflow.") for node in ast.walk(tree) for name in _imported_by(node)):
        return ()
    return tuple(sign for node in _unconditional(tree) for sign in _signs_of(node))


def _unconditional(tree: ast.Module) -> Iterator[ast.AST]:
    """Walk a file, past what is under `if` or `try`, since that is how a file is written for both releases."""
    nodes: list[ast.AST] = [tree]
    while nodes:
        yield (node := nodes.pop())
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (is_docstring or isinstance(node, ast.If | ast.IfExp | ast.Try | ast.Match)):
            nodes += reversed(list(ast.iter_child_nodes(node)))


def _imported_by(node: ast.AST) -> list[str]:
    """Return the names that a statement imports, each with a final dot."""
    if isinstance(node, ast.Import):
        return [f"{alias.name}." for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}." for alias in node.names]
    return []


def _signs_of(node: ast.AST) -> Iterator[Sign]:
    for name in _imported_by(node):
        what = f"imports {name.removesuffix('.')}"
        if any(fnmatchcase(name, pattern) for pattern in ONLY_IN_3):
            yield Sign(3, True, what)
        elif any(fnmatchcase(name, pattern) for pattern in ONLY_IN_2):
            yield Sign(2, True, what)
        elif name.startswith(STANDARD_PROVIDER):
            yield Sign(3, False, what)
    if isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) in ("DAG", "dag"):
        for keyword in node.keywords:
            if keyword.arg in DAG_ARGUMENTS_ONLY_IN_2:
                yield Sign(2, True, f"gives a DAG {keyword.arg}")
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and (used := TEMPLATE_OF_2.search(node.value)):
        yield Sign(2, False, f"has a template with {used[1]}")
