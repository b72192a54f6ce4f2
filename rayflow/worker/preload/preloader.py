"""Importing libraries into a template, only as far as its forks cannot be told from fresh interpreters.

A fork shares with its siblings whatever an import left open, drew at random or read from the environment, and lacks
the threads that it started. What can be renewed in each fork is. Any other such library is refused, and attempts
import it themselves.
"""

import importlib
import os
import sys
import weakref
from contextlib import suppress

from rayflow.worker.messages import Import
from rayflow.worker.preload.vetting import Vetting, version_of


class UnfitToFork(Exception):
    """An import has done something that forks must not share. Its text says what."""


class Preloader:
    def __init__(self, varying: tuple[str, ...]) -> None:
        self._environment = dict(os.environ)
        self._authors_variables: set[str] = set()
        self._vetting = Vetting(varying)
        self._modules_before = set(sys.modules)
        # Those that its imports have brought in.
        self.packages: set[str] = set()

    def load(self, step: Import) -> None:
        """Import a library. After `UnfitToFork`, this process is of no use as a template."""
        for name, value in step.variables:
            self._authors_variables.add(name)
            _set_variable(name, value)
        try:
            with self._vetting.of_import():
                importlib.import_module(step.module)
        except BaseException as error:
            self._vetting.findings.append(f"raised {error!r}")
        if self._vetting.findings:
            raise UnfitToFork(self._vetting.findings[0])

    def finish(self) -> None:
        self.packages = {name.partition(".")[0] for name in sys.modules.keys() - self._modules_before}
        # The DAG file sets its variables itself.
        for name in self._authors_variables:
            _set_variable(name, self._environment.get(name))
        # At exit PyTorch unregisters its operators, in memory only, which takes longer than all else in a fork.
        for finalizer, entry in weakref.finalize._registry.items():  # type: ignore[attr-defined]
            if getattr(entry.func, "__module__", None) == "torch.library":
                finalizer.atexit = False

    def changed_files(self) -> list[str]:
        """The files in which a library would find something else if it were imported now."""
        return [path for path, version in self._vetting.consulted.items() if version_of(path) != version]

    def would_read_working_folder(self) -> bool:
        """Whether the present folder has a file that a library looked for in its own, such as `matplotlibrc`."""
        return any(map(version_of, self._vetting.sought))

    def renew(self) -> None:
        """Give a fork its own of what it would share with its siblings. Python reseeds `random` by itself."""
        for library in filter(None, map(sys.modules.get, ("multiprocessing", "multiprocess"))):
            library.current_process().authkey = os.urandom(32)
        for generator in self._vetting.generators:
            generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        for descriptor, (path, position) in self._vetting.files.items():
            with suppress(OSError):
                own = os.open(path, os.O_RDONLY)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
