"""The versions of installed packages."""

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from rayflow.sdk import code_analysis
from rayflow.sdk.cache.state.outside_files import status_of

UNVERSIONED = frozenset({*sys.stdlib_module_names, "rayflow", "airflow", ""})
# As the process began, since libraries such as Ray add folders of their own as they load.
FOLDERS = [folder for folder in sys.path if folder.startswith("/") and not code_analysis.is_own_file(f"{folder}/")]


_listed_at: list[int] | None = None


def refresh() -> None:
    """List the installed packages, again if any has come or gone since this process last did."""
    global _listed_at
    if (changed_at := [status.st_mtime_ns for status in map(status_of, FOLDERS) if status]) != _listed_at:
        _listed_at = changed_at
        for remembered in (installed, version_of, _provided):
            remembered.cache_clear()
        installed()


@cache
def installed() -> Mapping[str, str]:
    """Return versions by distribution, from the names of their folders, which is far quicker than reading their
    metadata.
    """
    found: dict[str, str] = {}
    for folder in filter(Path.is_dir, map(Path, FOLDERS)):
        for entry in folder.glob("*.dist-info"):
            name, _, version = entry.stem.partition("-")
            found.setdefault(name.lower(), version)
    return found


@cache
def version_of(package: str) -> str:
    """Return a package's version, by its import name. It is empty if no distribution provides it."""
    if package in UNVERSIONED:
        return ""
    if version := installed().get(package.lower()):
        return version
    return ",".join(sorted(distribution for distribution, packages in _provided().items() if package in packages))


@cache
def _provided() -> Mapping[str, set[str]]:
    """Return the top-level names of each distribution, by its folder's name. `importlib.metadata` takes far longer."""
    found = {}
    for folder in filter(Path.is_dir, map(Path, FOLDERS)):
        for entry in folder.glob("*.*-info"):
            listed = next(filter(Path.is_file, (entry / "top_level.txt", entry / "RECORD")), None)
            lines = listed.read_text(errors="replace").splitlines() if listed else ()
            found[entry.stem] = {top.partition(".")[0] for top in {line.partition("/")[0] for line in lines}}
    return found
