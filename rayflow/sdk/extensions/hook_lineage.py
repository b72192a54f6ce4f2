"""What providers' hooks report that they read and write, for listeners such as OpenLineage's."""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from rayflow.sdk.definitions.assets import Asset
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.providers import ProvidersManager
from rayflow.sdk.runtime import running

# Of each kind. A task may touch any number of objects.
MOST_ASSETS, MOST_EXTRAS = 100, 200


@dataclass
class AssetLineageInfo:
    asset: Asset
    # The hook that reported it, and how often.
    context: Any
    count: int = 0


@dataclass
class ExtraLineageInfo:
    key: str
    value: Any
    context: Any
    count: int = 0


@dataclass
class HookLineage:
    inputs: list[AssetLineageInfo] = field(default_factory=list)
    outputs: list[AssetLineageInfo] = field(default_factory=list)
    extra: list[ExtraLineageInfo] = field(default_factory=list)


class HookLineageCollector(LoggingMixin):
    """Collects for one attempt, and only if that has listeners."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[object, AssetLineageInfo] = {}
        self._outputs: dict[object, AssetLineageInfo] = {}
        self._extra: dict[object, ExtraLineageInfo] = {}

    def create_asset(
        self,
        *,
        scheme: str | None = None,
        uri: str | None = None,
        name: str | None = None,
        group: str | None = None,
        asset_kwargs: dict[str, Any] | None = None,
        asset_extra: dict[str, Any] | None = None,
    ) -> Asset | None:
        """Make an asset from its URI or name, or else by the provider's factory for the scheme."""
        if uri or name:
            return Asset(name, uri, group=group, extra=asset_extra)
        factory = ProvidersManager().asset_factories.get(scheme or "")
        return factory(**(asset_kwargs or {}), extra=asset_extra) if factory else None

    def add_input_asset(self, context: Any, **described: Any) -> None:
        self._add_asset(self._inputs, context, described)

    def add_output_asset(self, context: Any, **described: Any) -> None:
        self._add_asset(self._outputs, context, described)

    def _add_asset(self, found: dict[object, AssetLineageInfo], context: Any, described: dict[str, Any]) -> None:
        if not _is_wanted() or len(found) >= MOST_ASSETS:
            return
        try:
            asset = self.create_asset(**described)
        except Exception as error:  # Lineage never fails a task.
            self.log.debug("What a hook has reported is no asset: %s", error)
            return
        if asset:
            found.setdefault((asset.uri, _text(asset.extra), id(context)), AssetLineageInfo(asset, context)).count += 1

    def add_extra(self, context: Any, key: str, value: Any) -> None:
        if _is_wanted() and key and value and len(self._extra) < MOST_EXTRAS:
            self._extra.setdefault((key, _text(value), id(context)), ExtraLineageInfo(key, value, context)).count += 1

    @property
    def collected_assets(self) -> HookLineage:
        return HookLineage([*self._inputs.values()], [*self._outputs.values()], [*self._extra.values()])

    @property
    def has_collected(self) -> bool:
        return bool(self._inputs or self._outputs or self._extra)


def _text(value: Any) -> str:
    return json.dumps(value, default=str, skipkeys=True)


def _is_wanted() -> bool:
    return bool(running and running[-1].dag._extensions.listens_to_tasks)


@cache
def get_hook_lineage_collector() -> HookLineageCollector:
    return HookLineageCollector()


def forget_lineage() -> None:
    """Start afresh, in a process that runs one attempt after another."""
    get_hook_lineage_collector.cache_clear()


class HookLineageReader(LoggingMixin):
    def retrieve_hook_lineage(self) -> HookLineage:
        return get_hook_lineage_collector().collected_assets


def normalized_scheme(uri: str) -> str:
    return urlsplit(uri).scheme.lower()
