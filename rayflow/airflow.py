"""Gives `airflow` Rayflow's meaning in a process that Rayflow did not start: a test suite, a script or a notebook.

Import this module first, or run a script or a module through it: `python -m rayflow.airflow my_dag.py`.
pytest loads it by itself, as a plugin.
"""

import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

USAGE = "usage: python -m rayflow.airflow FILE [ARGUMENT ...], or python -m rayflow.airflow -m MODULE [ARGUMENT ...]"


class _OnFirstImport:
    """Waits for `airflow` to be imported, so that a process that never does pays nothing."""

    def __init__(self, script: Path | None = None) -> None:
        self.script = script

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "airflow":
            return None
        from rayflow.bundles.loading.local_folders import adopt_process

        sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != type(self).__name__]
        adopt_process(self.script)
        return find_spec(name)


def _main(arguments: list[str]) -> None:
    if arguments[:1] == ["-m"] and arguments[1:]:
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments and (script := Path(arguments[0])).is_file():
        _finder.script, sys.argv, sys.path[0] = script, arguments, str(script.absolute().parent)
        runpy.run_path(str(script.absolute()), run_name="__main__")
    else:
        sys.exit(f"There is no file {arguments[0]}" if arguments and arguments[0][0] != "-" else USAGE)


_finder = _OnFirstImport()
if "airflow" not in sys.modules:
    sys.meta_path.insert(0, _finder)
elif not type(sys.modules["airflow"]).__module__.startswith("rayflow."):
    raise ImportError(
        "Airflow itself has been imported already, so its code would run in place of Rayflow's. "
        "Import rayflow.airflow first or, to test with Airflow, run pytest with -p no:rayflow"
    )

if __name__ == "__main__":
    _main(sys.argv[1:])
