"""What the installed provider packages offer, as each describes itself through its entry point."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from rayflow.sdk.exceptions import AirflowConfigException
from rayflow.settings.airflow_defaults import Name, normalized

log = logging.getLogger("rayflow.task")

# Rayflow has its own of all that this one holds.
STANDARD = "apache-airflow-providers-standard"


class ProviderInfo(NamedTuple):
    version: str
    data: dict[str, Any]


class HookInfo(NamedTuple):
    hook_class_name: str
    package_name: str
    connection_type: str

    @property
    def connection_id_attribute_name(self) -> str:
        return str(import_string(self.hook_class_name).conn_name_attr)


class DialectInfo(NamedTuple):
    name: str
    dialect_class_name: str
    provider_name: str


def import_string(dotted_path: str) -> Any:
    module, _, name = dotted_path.rpartition(".")
    try:
        return getattr(import_module(module), name)
    except (AttributeError, ValueError) as error:
        raise ImportError(f"Cannot import {dotted_path!r}: {error}") from error


def has_airflow_names() -> bool:
    """Whether `airflow` is Rayflow's own here, as it is while a bundle's code runs. A real one is never imported."""
    spec = find_spec("airflow")
    return spec is not None and type(spec.loader).__module__.startswith("rayflow.")


def configured_class(section: str, key: str, path: str) -> type:
    """Import the class that a setting names."""
    try:
        found = import_string(path)
    except Exception as error:
        raise AirflowConfigException(f"[{section}] {key} names {path}, which cannot be imported: {error}") from error
    if not isinstance(found, type):
        raise AirflowConfigException(f"[{section}] {key} names {path}, which is not a class")
    return found


@cache
def installed() -> Mapping[str, ProviderInfo]:
    """Return the providers by package name. One that is broken does not keep the others from being used."""
    from importlib.metadata import entry_points

    found = {}
    for entry in entry_points(group="apache_airflow_provider"):
        if entry.dist and (package := entry.dist.name.replace("_", "-")) != STANDARD:
            try:
                found[package] = ProviderInfo(entry.dist.version, entry.load()())
            except Exception as error:
                log.warning("The provider package %s cannot be used: %s", package, error)
    return found


def _offers(kind: str) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((package, offer) for package, info in installed().items() for offer in info.data.get(kind, ()))


@cache
def described_settings() -> Mapping[Name, dict[str, Any]]:
    """Return each setting of the providers, with its `default` and whether it is `sensitive`."""
    return {
        normalized(section, key): option
        for info in installed().values()
        for section, described in info.data.get("config", {}).items()
        for key, option in described.get("options", {}).items()
    }


def task_decorator(name: str) -> Callable[..., Any] | None:
    paths = (offer["class-name"] for _, offer in _offers("task-decorators") if offer["name"] == name)
    return next(map(import_string, paths), None)


class _ByScheme(Mapping[str, Callable[..., Any]]):
    """The functions that providers have for assets. Each is imported when it is asked for."""

    def __init__(self, kind: str) -> None:
        offers = (offer for _, offer in _offers("asset-uris") if offer.get(kind))
        self._paths = {scheme: offer[kind] for offer in offers for scheme in offer["schemes"]}

    def __getitem__(self, scheme: str) -> Any:
        return import_string(self._paths[scheme])

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class ProvidersManager:
    """Tells providers about each other, as Airflow's class of this name does."""

    @property
    def providers(self) -> Mapping[str, ProviderInfo]:
        return installed()

    @property
    def hooks(self) -> dict[str, HookInfo]:
        """The hooks, by connection type."""
        offers = ((one["hook-class-name"], name, one["connection-type"]) for name, one in _offers("connection-types"))
        own = ("rayflow.operators.hooks.FSHook", STANDARD, "fs")
        return {hook.connection_type: hook for hook in map(HookInfo._make, (own, *offers))}

    @property
    def asset_factories(self) -> Mapping[str, Callable[..., Any]]:
        return _ByScheme("factory")

    @property
    def asset_to_openlineage_converters(self) -> Mapping[str, Callable[..., Any]]:
        return _ByScheme("to_openlineage_converter")

    @property
    def dialects(self) -> dict[str, DialectInfo]:
        offers = ((one["dialect-type"], one["dialect-class-name"], name) for name, one in _offers("dialects"))
        return {dialect.name: dialect for dialect in map(DialectInfo._make, offers)}
