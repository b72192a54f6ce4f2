"""Where the code of a snapshot runs and imports from."""

import importlib.util
import os
import sys
from pathlib import Path

import msgspec

from rayflow.model.bundles import OPTIONS_FILE, BundleOptions

# How the DAG file of a pickled DAG starts.
LOADER = (
    "from rayflow.stable_names import load as _load\n\n"
    '_dag = _load("rayflow.bundles.parcels", "unpack")(globals())\n'  # stored name
)
# As release 0.1.0 wrote it. It is run as the one above.
OLD_LOADER = "from rayflow.bundles.parcels import unpack as _unpack\n\n_dag = _unpack(globals())\n"  # stored name


def loads_a_pickle(file: Path) -> bool:
    """Return whether it is the DAG file of a pickled DAG."""
    return file.read_text().startswith((LOADER, OLD_LOADER))


def read_options(root: Path) -> BundleOptions:
    try:
        return msgspec.json.decode((root / OPTIONS_FILE).read_bytes(), type=BundleOptions)
    except FileNotFoundError:
        return BundleOptions()


def hides(root: Path, options: BundleOptions, package: str) -> bool:
    """Return whether the snapshot has a module that is imported in place of an installed one of that name."""
    places = (f"{root}/{folder}/{package}" for folder in options.import_paths)
    return any(os.access(place + ending, os.F_OK) for place in places for ending in (".py", "/__init__.py"))


def is_installed(package: str) -> bool:
    """Return whether a package can be imported. It may have been installed since this process started."""
    importlib.invalidate_caches()
    return package in sys.modules or (package.isidentifier() and importlib.util.find_spec(package) is not None)
