"""Plugins: classes in the bundle's `plugins` folder, whose macros templates reach as `macros.<plugin>.<macro>`."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rayflow.sdk.definitions import definition_context
from rayflow.sdk.runtime import running


class AirflowPlugin:
    name: str | None = None
    macros: Sequence[Callable[..., Any]] = ()


def import_paths() -> tuple[str, ...]:
    """Return the folders of the bundle whose code is running: that of its DAGs first, and its root last."""
    if definition_context.loading:
        return definition_context.loading.import_paths
    return running[-1].dag.import_paths if running else ()


def plugin_macros(name: str) -> SimpleNamespace | None:
    for folder in map(Path, import_paths()[1:-1]):
        for file in sorted(folder.rglob("*.py")):
            source = file.read_bytes()
            if b"AirflowPlugin" in source and b"macros" in source:
                dotted = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                for plugin in vars(import_module(dotted.replace("__init__", folder.name))).values():
                    if isinstance(plugin, type) and issubclass(plugin, AirflowPlugin) and plugin.name == name:
                        return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros})
    return None
