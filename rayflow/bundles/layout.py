"""Where the code of a snapshot runs and imports from."""

import importlib.util
import os
import sys
from pathlib import Path

import msgspec

from rayflow.model.bundles import OPTIONS_FILE, BundleOptions


def read_options(root: Path) -> BundleOptions:
    try:
        return msgspec.json.decode((root / OPTIONS_FILE).read_bytes(), type=BundleOptions)
    except FileNotFoundError:
        return BundleOptions()


def hides(root: Path, options: BundleOptions, package: str) -> bool:
    """Whether the snapshot has a module that is imported in place of an installed one of that name."""
    places = (f"{root}/{folder}/{package}" for folder in options.import_paths)
    return any(os.access(place + ending, os.F_OK) for place in places for ending in (".py", "/__init__.py"))


def is_installed(package: str) -> bool:
    """It may have been installed since this process started."""
    importlib.invalidate_caches()
    return package in sys.modules or (package.isidentifier() and importlib.util.find_spec(package) is not None)
