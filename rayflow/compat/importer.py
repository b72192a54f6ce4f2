"""The modules under `airflow`. Whoever loads DAG code puts the finder in force for as long as that code runs."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rayflow.compat import interface
from rayflow.compat.missing import advice_on, explain_module, is_provider
from rayflow.compat.names import NAMES, ours_named
from rayflow.compat.unavailable import stand_in
from rayflow.sdk.providers import import_string


class AirflowModule(ModuleType):
    """Has each name that Airflow's module has: as Rayflow's own, as a provider's, or as a stand-in."""

    def __getattr__(self, name: str) -> Any:
        module = self.__name__
        if place := NAMES.get(module, {}).get(name):
            return self._ours(name, *place)
        if name == "__all__":
            return [name for name in NAMES.get(module) or self._recorded_names() if name[0] not in "_*"]
        path = f"{module}.{name}"
        if path in NAMES:
            return import_module(path)
        if name.startswith("_"):
            raise AttributeError(f"Rayflow has no {path}")
        recorded = self._recorded_names()
        moved = recorded.get(name)
        if name in recorded and not (moved and is_provider(moved)) and (place := ours_named(module, name)):
            return self._ours(name, *place)
        if moved and (is_provider(moved) or interface.has_name(moved)):
            return import_string(moved)
        if path in interface.recorded():
            return import_module(path)
        if name in recorded or interface.is_of_a_server(module):
            return vars(self).setdefault(name, stand_in(module, name))
        if new_module := recorded.get(interface.ANY_NAME):
            return getattr(import_module(new_module), name)
        if advice := advice_on(path):
            # Python would replace the message of an AttributeError with its own.
            raise ImportError(f"Cannot import {path}: {advice}")
        raise AttributeError(f"Rayflow has no {path}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing `airflow.decorators.task_group` must not hide the function of that name.
        if not (isinstance(value, AirflowModule) and name in NAMES.get(self.__name__, ())):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *NAMES.get(self.__name__, ())})

    def _recorded_names(self) -> dict[str, str | None]:
        return interface.recorded().get(self.__name__, {})

    def _ours(self, name: str, module: str, attribute: str) -> Any:
        ours = sys.modules.get(module) or import_module(module)
        value = getattr(ours, attribute)
        # One that its module works out on request may differ the next time.
        if attribute in vars(ours):
            setattr(self, name, value)
        return value


class AirflowLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return AirflowModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def find_airflow_module(name: str, path: Sequence[str] | None) -> ModuleSpec:
    """Find a module under `airflow`, or raise, since an Airflow that happens to be installed must never be imported."""
    if name in NAMES or (not is_provider(name) and interface.has_module(name)):
        spec = ModuleSpec(name, AirflowLoader(), is_package=True)
        if is_provider(name):
            folders = (Path(entry, *name.split(".")) for entry in sys.path)
            spec.submodule_search_locations = [str(folder) for folder in folders if folder.is_dir()]
        return spec
    if is_provider(name) and (installed := PathFinder.find_spec(name, path)):
        return installed
    raise ModuleNotFoundError(explain_module(name), name=name)
