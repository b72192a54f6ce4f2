"""The modules under `airflow`. Whoever loads DAG code puts the finder in force for as long as that code runs."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rayflow.compat.missing import advice_on, explain_module, is_provider
from rayflow.compat.names import NAMES


class AirflowModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        names = NAMES[self.__name__]
        if name in names:
            module, attribute = names[name]
            ours = sys.modules.get(module) or import_module(module)
            value = getattr(ours, attribute)
            # One that its module works out on request may differ the next time.
            if attribute in vars(ours):
                setattr(self, name, value)
            return value
        if name == "__all__":
            return [name for name in names if not name.startswith("_")]
        full_name = f"{self.__name__}.{name}"
        if full_name in NAMES:
            return import_module(full_name)
        if not name.startswith("_") and (advice := advice_on(full_name)):
            # Python would replace the message of an AttributeError with its own.
            raise ImportError(f"Cannot import {full_name}: {advice}")
        raise AttributeError(f"Rayflow has no {full_name}")


class AirflowLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return AirflowModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def find_airflow_module(name: str, path: Sequence[str] | None) -> ModuleSpec:
    """Find a module under `airflow`, or raise, since an Airflow that happens to be installed must never be imported."""
    if name in NAMES:
        spec = ModuleSpec(name, AirflowLoader(), is_package=True)
        if is_provider(name):
            folders = (Path(entry, *name.split(".")) for entry in sys.path)
            spec.submodule_search_locations = [str(folder) for folder in folders if folder.is_dir()]
        return spec
    if is_provider(name) and (installed := PathFinder.find_spec(name, path)):
        return installed
    raise ModuleNotFoundError(explain_module(name), name=name)
