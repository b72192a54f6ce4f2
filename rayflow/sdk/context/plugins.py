"""Plugins: classes in the bundle's `plugins` folder, or named by the `airflow.plugins` entry points of packages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from rayflow.sdk.definitions import definition_context
from rayflow.sdk.exceptions import AirflowPluginException
from rayflow.sdk.runtime import running

PLUGINS, POLICIES = "airflow.plugins", "airflow.policy"


class AirflowPlugin:
    name: str | None = None
    macros: Sequence[Callable[..., Any]] = ()
    listeners: Sequence[Any] = ()
    hook_lineage_readers: Sequence[Any] = ()
    _is_loaded = False

    @classmethod
    def validate(cls) -> None:
        if not cls.name:
            raise AirflowPluginException(f"The plugin {cls.__name__} has no name")

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Called once in each process that uses the plugin."""


def import_paths() -> tuple[str, ...]:
    """Return the folders of the bundle whose code is running: that of its DAGs first, and its root last."""
    if definition_context.loading:
        return definition_context.loading.import_paths
    return running[-1].dag.import_paths if running else ()


@cache
def installed_targets() -> dict[str, tuple[str, ...]]:
    """Return what the entry points of plugins and of policies name, by group."""
    from importlib.metadata import entry_points

    everything = entry_points()
    return {
        group: tuple(sorted(f"{entry.module} {entry.attr or ''}".strip() for entry in everything.select(group=group)))
        for group in (PLUGINS, POLICIES)
    }


def load_target(target: str) -> Any:
    """Import a module or, if a name follows after a space, that member of it."""
    module, _, member = target.partition(" ")
    return reduce(getattr, filter(None, member.split(".")), import_module(module))


def load_plugins(target: str) -> list[type[AirflowPlugin]]:
    """Return the plugin that a target names, or those of its module."""
    found = load_target(target)
    members = vars(found).values() if isinstance(found, ModuleType) else [found]
    classes = (one for one in members if isinstance(one, type) and issubclass(one, AirflowPlugin))
    # One with no name is a base of others.
    return [_loaded(plugin) for plugin in classes if plugin.name]


def _loaded(plugin: type[AirflowPlugin]) -> type[AirflowPlugin]:
    if "_is_loaded" not in vars(plugin):
        plugin.on_load()
        plugin._is_loaded = True
    return plugin


def plugin_macros(name: str) -> SimpleNamespace | None:
    """Return what templates reach as `macros.<plugin>`."""
    found = next((plugin for plugin in _plugins_with_macros() if plugin.name == name), None)
    return SimpleNamespace(**{macro.__name__: macro for macro in found.macros}) if found else None


def _plugins_with_macros() -> Iterator[type[AirflowPlugin]]:
    for folder in map(Path, import_paths()[1:-1]):
        for file in sorted(folder.rglob("*.py")):
            source = file.read_bytes()
            if b"AirflowPlugin" in source and b"macros" in source:
                dotted = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                yield from load_plugins(dotted.replace("__init__", folder.name))
    for target in installed_targets()[PLUGINS]:
        # Most are for Airflow's web server, and `dags check` says so.
        with suppress(ImportError):
            yield from load_plugins(target)
