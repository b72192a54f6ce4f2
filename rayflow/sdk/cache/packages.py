"""The versions of installed packages."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from rayflow.sdk import reach

UNVERSIONED = frozenset({*sys.stdlib_module_names, "rayflow", "airflow", ""})


@cache
def installed() -> Mapping[str, str]:
    """Versions by distribution, from the names of their folders, which is far quicker than reading their metadata."""
    found: dict[str, str] = {}
    for folder in map(Path, sys.path):
        if folder.is_absolute() and not reach.is_own_file(f"{folder}/") and folder.is_dir():
            for entry in os.listdir(folder):  # noqa: PTH208
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    found.setdefault(name.lower(), version)
    return found


@cache
def version_of(package: str) -> str:
    """Given the name that it is imported by. Empty if no distribution provides it."""
    if package in UNVERSIONED:
        return ""
    if version := installed().get(package.lower()):
        return version
    return ",".join(sorted(version for version, packages in _provided().values() if package in packages))


@cache
def _provided() -> Mapping[str, tuple[str, set[str]]]:
    """Each distribution's version and top-level names."""
    found = {}
    for distribution in metadata.distributions():
        # Its folder's name is all that is needed of its metadata, which is slow to parse.
        folder = Path(str(getattr(distribution, "_path", "")))
        if not reach.is_own_file(str(folder)):
            listed = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
            tops = {line.partition("/")[0] for line in listed.splitlines()}
            found[folder.name] = folder.stem, {top.partition(".")[0] for top in tops}
    return found
