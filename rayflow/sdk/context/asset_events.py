"""The events of assets, as a task reads and writes them."""

import json
import logging
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from msgspec.structs import asdict, replace

from rayflow.model import assets as model
from rayflow.model.envelopes import shown
from rayflow.model.protocol.task_queries import EventFilter, SeenEvent
from rayflow.model.states import RunType
from rayflow.sdk import timezone
from rayflow.sdk.context.dag_run import DagRun
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.context.value_sealer import current_sealer
from rayflow.sdk.definitions.assets import (
    Asset,
    AssetAlias,
    AssetKey,
    AssetRef,
    asset_keys,
    extra_as_json,
    from_spec,
    specs_of,
)
from rayflow.sdk.placeholders import TemplateContext
from rayflow.sdk.runtime import TaskRuntime

log = logging.getLogger("rayflow.task")

Value = TypeVar("Value")


@dataclass
class Metadata:
    """What a task yields to give the event of one of its outlets an extra, or to add an asset to an alias."""

    asset: AssetKey | str
    extra: dict[str, Any] = field(default_factory=dict)
    alias: AssetAlias | str | None = None


class AssetEvent:
    def __init__(self, seen: SeenEvent) -> None:
        self.id, self._stored_extra = seen.id, seen.extra
        self.asset = self.dataset = from_spec(seen.asset)
        self.uri = self.asset.uri
        self.timestamp = timezone.coerce_datetime(seen.at)
        self.source_aliases = [AssetAlias(name) for name in seen.aliases]
        self.source_dag_id, self.source_run_id = seen.source.dag_id, seen.source.run_id
        self.source_task_id, self.source_map_index = seen.source.task_id, seen.source.map_index
        self.source_task_instance = SimpleNamespace(**asdict(seen.source)) if seen.source.task_id else None
        self.source_dag_run = None
        if seen.source_run:
            fields = asdict(seen.source_run).items()
            run = {name: timezone.coerce_datetime(one) if isinstance(one, datetime) else one for name, one in fields}
            self.source_dag_run = SimpleNamespace(execution_date=run["logical_date"], **run)

    @cached_property
    def extra(self) -> Any:
        """Unseal the extra. It may be trigger input, which counts only against a task that reads it."""
        sealer = current_sealer()
        return json.loads(sealer.unseal(self._stored_extra) if sealer else shown(self._stored_extra))

    def __getstate__(self) -> dict[str, Any]:
        """Include the unsealed extra, since whoever unpickles the event may be in no attempt."""
        return vars(self) | {"extra": self.extra}

    def __repr__(self) -> str:
        return f"AssetEvent({self.asset.name!r}, extra={self.extra!r}, timestamp={self.timestamp.isoformat()})"


def find_among(known: Sequence[AssetKey], key: Any) -> AssetKey | None:
    """Return the known asset, reference or alias that a key stands for.

    Text is a name or a URI, as in Airflow 2, and a reference matches the asset that it stands for.
    """
    if isinstance(key, str):
        spellings: list[AssetKey] = [Asset.ref(name=key), Asset.ref(uri=key), AssetAlias(key)]
        return next(filter(None, (find_among(known, spelling) for spelling in spellings)), None)
    if not isinstance(key, AssetKey):
        raise TypeError(f"The key must be an asset, a reference to one or an alias, not {key!r:.80}")
    wanted = _keys_of(key)
    if key in known:
        return known[known.index(key)]
    is_asset = isinstance(key, Asset)
    return next((one for one in known if wanted & _keys_of(one) and not (is_asset and isinstance(one, Asset))), None)


def _keys_of(one: AssetKey) -> set[str]:
    return {f"name:{one.name}", f"uri:{one.uri}"} if isinstance(one, Asset) else {one.to_spec().key}


class ByAsset(Mapping[Any, Value]):
    """A mapping by asset, with methods for templates, which cannot make an `Asset`."""

    def for_asset(self, *, name: str | None = None, uri: str | None = None) -> Value:
        return self[Asset(name, uri) if name and uri else Asset.ref(name=name, uri=uri)]

    def for_asset_alias(self, *, name: str) -> Value:
        return self[AssetAlias(name)]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class TriggeringEvents(ByAsset[list[AssetEvent]]):
    """The events that started the run: by asset and alias or, as in Airflow 2, by URI."""

    def __init__(self, run: DagRun, *, by_uri: bool = False) -> None:
        self._run, self._by_uri = run, by_uri

    @cached_property
    def _events(self) -> dict[AssetKey, list[AssetEvent]]:
        found: dict[AssetKey, list[AssetEvent]] = defaultdict(list)
        if self._run.run_type == RunType.ASSET_TRIGGERED:
            for event in map(AssetEvent, self._run.runtime.triggering_events(self._run.id)):
                found[event.asset].append(event)
                if not self._by_uri:
                    for alias in event.source_aliases:
                        found[alias].append(event)
        return found

    def __getitem__(self, key: Any) -> list[AssetEvent]:
        return self._events[found] if (found := find_among([*self._events], key)) else []

    def __contains__(self, key: object) -> bool:
        return bool(self[key])

    def __iter__(self) -> Iterator[Any]:
        return (key.uri if self._by_uri and isinstance(key, Asset) else key for key in self._events)

    def __repr__(self) -> str:
        return repr(dict(self))


class PastEvents(Sequence[AssetEvent]):
    """All the events of one inlet, oldest first. They are fetched when they are first read."""

    def __init__(self, runtime: TaskRuntime, wanted: EventFilter) -> None:
        self._runtime, self._wanted = runtime, wanted

    def after(self, after: datetime | str) -> Self:
        return self._narrowed(after=timezone.as_moment(after))

    def before(self, before: datetime | str) -> Self:
        return self._narrowed(before=timezone.as_moment(before))

    def ascending(self, ascending: bool = True) -> Self:
        return self._narrowed(ascending=ascending)

    def limit(self, limit: int) -> Self:
        return self._narrowed(limit=max(limit, 0))

    def _narrowed(self, **changes: Any) -> Self:
        self._wanted = replace(self._wanted, **changes)
        vars(self).pop("_events", None)
        return self

    @cached_property
    def _events(self) -> list[AssetEvent]:
        return list(map(AssetEvent, self._runtime.asset_events(self._wanted)))

    def __getitem__(self, index: Any) -> Any:
        # The latest event is what most tasks want, and it must not cost the whole history.
        if index == -1 and self._wanted.limit is None and "_events" not in vars(self):
            return PastEvents(self._runtime, replace(self._wanted, ascending=not self._wanted.ascending, limit=1))[0]
        return self._events[index]

    def __len__(self) -> int:
        return len(self._events)

    def __repr__(self) -> str:
        return repr(self._events)


class InletEvents(ByAsset[PastEvents]):
    def __init__(self, ti: TaskInstance) -> None:
        self._runtime, self._inlets = ti.dag_run.runtime, ti.task.inlets

    def __getitem__(self, key: Any) -> PastEvents:
        inlet = self._inlets[key] if isinstance(key, int) else find_among(asset_keys(self._inlets), key)
        if inlet is None:
            raise KeyError(f"{key!r} is not one of the task's inlets")
        ref = model.AssetRef("name", inlet.name) if isinstance(inlet, Asset) else inlet.to_spec()
        return PastEvents(self._runtime, EventFilter(ref))

    def __iter__(self) -> Iterator[AssetKey]:
        return iter(asset_keys(self._inlets))


@dataclass
class OutletEvent:
    key: AssetKey
    extra: dict[str, Any] = field(default_factory=dict)
    added: list[tuple[Asset | AssetRef, dict[str, Any]]] = field(default_factory=list)

    def add(self, asset: Asset | AssetRef | str, extra: dict[str, Any] | None = None) -> None:
        """Give an asset an event, through this alias."""
        if not isinstance(self.key, AssetAlias):
            raise TypeError(f"Assets are added to an alias, and {self.key!r} is not one")
        if not isinstance(asset, Asset | AssetRef | str):
            raise TypeError(f"Only an asset can be added to an alias, not {asset!r:.80}")
        self.added.append((Asset(asset) if isinstance(asset, str) else asset, extra or {}))


class OutletEvents(ByAsset[OutletEvent]):
    """The events that the task's success will record."""

    def __init__(self, ti: TaskInstance) -> None:
        self._ti = ti
        self._events: dict[AssetKey, OutletEvent] = {}

    def __getitem__(self, key: Any) -> OutletEvent:
        outlet = find_among(asset_keys(self._ti.task.outlets), key) or (Asset(key) if isinstance(key, str) else key)
        return self._events.setdefault(outlet, OutletEvent(outlet))

    def __iter__(self) -> Iterator[AssetKey]:
        return iter(dict.fromkeys([*asset_keys(self._ti.task.outlets), *self._events]))

    def updates(self) -> tuple[model.AssetUpdate, ...]:
        outlets = dict.fromkeys(asset_keys(self._ti.task.outlets))
        for stray in self._events.keys() - outlets.keys():
            log.warning("%r is not one of the task's outlets, so it gets no event", stray)
        # The same asset with the same extra is one event, through however many aliases it came.
        updates: dict[tuple[str, str], model.AssetUpdate] = {}
        for outlet in outlets:
            event = self._events.get(outlet) or OutletEvent(outlet)
            via = (outlet.name,) if isinstance(outlet, AssetAlias) else ()
            for asset, extra in event.added if isinstance(outlet, AssetAlias) else [(outlet, event.extra)]:
                (spec,), text = specs_of([asset]), extra_as_json(asset, extra)
                earlier = updates.get((spec.key, text))
                updates[spec.key, text] = model.AssetUpdate(spec, text, (*(earlier.aliases if earlier else ()), *via))
        return tuple(updates.values())


def take_metadata(generator: Generator[Any, Any, Any], context: TemplateContext) -> Any:
    """Run a task's function that yields, and return what it returns."""
    events = context["outlet_events"]
    while True:
        try:
            item = next(generator)
        except StopIteration as end:
            return end.value
        if not isinstance(item, Metadata):
            log.warning("A task yields only Metadata, so this is ignored: %.80r", item)
        elif item.alias is None:
            events[item.asset].extra.update(item.extra)
        else:
            events[AssetAlias(item.alias) if isinstance(item.alias, str) else item.alias].add(item.asset, item.extra)
            if find_among(asset_keys(context["ti"].task.outlets), item.asset):
                events[item.asset].extra.update(item.extra)
