"""Telling installed libraries, which a template may hold, from all other code."""

import importlib.util
import os
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from rayflow.sdk.code_analysis import PACKAGE_FOLDER

# As the interpreter started, since a DAG file may add folders of its own.
PACKAGE_FOLDERS = tuple(
    folder
    for folder in dict.fromkeys([*sys.path, *site.getsitepackages()])
    if folder.endswith(("site-packages", "dist-packages")) and Path(folder).is_dir()
)
_INSTALLED = (*(f"{folder}/" for folder in PACKAGE_FOLDERS), PACKAGE_FOLDER)
_STANDARD = f"{sysconfig.get_path('stdlib')}/"


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_library(module: str) -> bool:
    """Whether importing it now would give an installed package. Airflow's names need a DAG file's scope."""
    package = package_of(module)
    if package in sys.stdlib_module_names or package == "airflow" or not package.isidentifier():
        return False
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return bool(places) and all(f"{place}/".startswith(_INSTALLED) for place in places)


def leading_libraries(modules: Iterable[str]) -> list[str]:
    """The libraries among these imports, as far as the first that runs the author's code."""
    found = []
    for module in modules:
        if package_of(module) in ("rayflow", "airflow") or package_of(module) in sys.stdlib_module_names:
            continue
        if not is_library(module):
            break
        found.append(module)
    return list(dict.fromkeys(found))


def shadows_a_library(folder: str) -> bool:
    """Whether this entry of `sys.path` has a module that it gives in place of an installed one."""
    entries = list(map(str, sys.path))
    later = [other for other in PACKAGE_FOLDERS if other in entries[entries.index(folder) :]]
    names = (module.name for module in pkgutil.iter_modules([folder]))
    return any(PathFinder.find_spec(name, later) for name in names)


def file_of(module: str) -> str | None:
    """A loaded module's file, found without waking a module that loads itself on first use."""
    try:
        file = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) and file.startswith("/") else None


def is_installed_file(file: str) -> bool:
    return file.startswith((*_INSTALLED, _STANDARD))


def is_python_or_rayflow(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER) or (file.startswith(_STANDARD) and not file.startswith(_INSTALLED))


def installation_stamp() -> tuple[int, ...]:
    """A value that changes when a package is installed, upgraded or removed."""
    return tuple(os.stat(folder).st_mtime_ns for folder in PACKAGE_FOLDERS)  # noqa: PTH116
