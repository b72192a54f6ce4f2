"""Assets: the data that tasks update and that DAGs are scheduled on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal
from urllib.parse import parse_qsl, urlencode, urlsplit

from rayflow.model import assets as model
from rayflow.sdk.triggers import BaseTrigger, pack_trigger
from rayflow.sdk.unsupported import refuse_unsupported

LONGEST_NAME = 1500
LARGEST_EXTRA = 2**20


def _checked(what: str, text: Any) -> str:
    # In bytes, which is what the database's indexes limit.
    if not (isinstance(text, str) and text.strip() and text.isprintable() and len(text.encode()) <= LONGEST_NAME):
        raise ValueError(f"{what} must be printable text of 1 to {LONGEST_NAME} bytes, not {text!r:.80}")
    return str.__str__(text)


def normalize_uri(uri: str) -> str:
    """Normalize a URI as Airflow does, so that two spellings of one address are the same. A password is left out."""
    parts = urlsplit(uri)
    if not parts.scheme or parts.scheme.startswith("x-"):
        return uri
    host = parts.netloc.rpartition("@")[2] if parts.password else parts.netloc
    query = urlencode(sorted(parse_qsl(parts.query)))
    return parts._replace(netloc=host, path=parts.path.rstrip("/") or "/", query=query, fragment="").geturl()


def extra_as_json(owner: object, extra: Any) -> str:
    try:
        if not isinstance(extra, dict):
            raise TypeError(f"it is a {type(extra).__name__}")
        text = json.dumps(extra, allow_nan=False, ensure_ascii=False).encode().decode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"The extra of {owner!r} must be a dict that JSON can hold: {error}") from None
    if len(text) > LARGEST_EXTRA:
        raise ValueError(f"The extra of {owner!r} has {len(text):,} characters, and the limit is {LARGEST_EXTRA:,}")
    return text


class BaseAsset:
    """An asset, or a condition on assets, that a DAG can be scheduled on.

    `a & b` is met once both have been updated, and `a | b` once either has.
    """

    def __and__(self, other: "BaseAsset") -> "AssetAll":
        return AssetAll(self, other)

    def __or__(self, other: "BaseAsset") -> "AssetAny":
        return AssetAny(self, other)

    def to_spec(self) -> model.AssetCondition:
        raise NotImplementedError


@dataclass
class AssetWatcher:
    """Makes each event of a trigger an event of the asset, while a DAG that is scheduled on the asset is unpaused."""

    name: str
    trigger: BaseTrigger


@dataclass
class AssetAccessControl:
    """Which teams may update an asset. As in an Airflow that has no teams, it does nothing."""

    producer_teams: Iterable[str] = ()
    consumer_teams: Iterable[str] | None = None
    allow_global: bool = True


class Asset(BaseAsset):
    asset_type: ClassVar[str] = "asset"

    def __init__(
        self,
        name: str | None = None,
        uri: str | None = None,
        *,
        group: str | None = None,
        extra: dict[str, Any] | None = None,
        watchers: Iterable[AssetWatcher] | None = None,
        access_control: AssetAccessControl | None = None,
    ) -> None:
        if name is None and uri is None:
            raise TypeError("An asset needs a name or a uri")
        self.name = _checked("An asset's name", str(uri) if name is None else name)
        given = _checked("An asset's uri", name if uri is None else str(uri))
        self.uri = _checked("An asset's uri, once escaped,", normalize_uri(given))
        self.group = _checked("An asset's group", group or self.asset_type)
        self.extra = extra or {}
        self.watchers = list(watchers or ())
        self.access_control = access_control
        refuse_unsupported(f"Asset {self.name!r}", {"access_control": access_control})

    @staticmethod
    def ref(*, name: str | None = None, uri: str | None = None) -> "AssetRef":
        """Stands for an asset that is defined elsewhere."""
        if (name is None) == (uri is None):
            raise TypeError("Asset.ref takes either a name or a uri")
        return AssetUriRef(uri) if uri else AssetNameRef(name or "")

    @property
    def normalized_uri(self) -> str:
        return self.uri

    def to_spec(self, *, with_watchers: bool = True) -> model.AssetSpec:
        watchers = self.watchers if with_watchers else ()
        triggers = {watcher.name: pack_trigger(watcher.trigger, with_secrets=False) for watcher in watchers}
        if len(triggers) < len(watchers):
            raise ValueError(f"Two watchers of {self!r} have the same name")
        return model.AssetSpec(self.name, self.uri, self.group, json.loads(extra_as_json(self, self.extra)), triggers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Asset) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Asset(name={self.name!r}, uri={self.uri!r})"

    def __fspath__(self) -> str:
        return self.uri


def from_spec(spec: model.AssetSpec) -> Asset:
    return Asset(spec.name, spec.uri, group=spec.group, extra=spec.extra)


class Dataset(Asset):
    """Airflow 2's name for an asset, which is known by its URI and takes `extra` second."""

    asset_type = "dataset"

    def __init__(self, uri: str | None = None, extra: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(uri=uri and normalize_uri(str(uri)), extra=extra, **kwargs)


class Model(Asset):
    asset_type = "model"


class AssetRef(BaseAsset):
    def to_spec(self) -> model.AssetRef:
        raise NotImplementedError


@dataclass(frozen=True)
class AssetNameRef(AssetRef):
    name: str

    def to_spec(self) -> model.AssetRef:
        return model.AssetRef("name", _checked("An asset's name", self.name))


@dataclass(frozen=True)
class AssetUriRef(AssetRef):
    uri: str

    def to_spec(self) -> model.AssetRef:
        return model.AssetRef("uri", normalize_uri(_checked("An asset's uri", self.uri)))


@dataclass(frozen=True)
class AssetAlias(BaseAsset):
    """A name for whichever assets a task adds to it while it runs."""

    name: str
    group: str = field(default="asset", compare=False)

    def to_spec(self) -> model.AssetRef:
        return model.AssetRef("alias", _checked("An alias's name", self.name))


AssetKey = Asset | AssetRef | AssetAlias


class AssetCondition(BaseAsset):
    needs: ClassVar[Literal["all", "any"]]

    def __init__(self, *objects: BaseAsset) -> None:
        if not objects or not all(isinstance(part, BaseAsset) for part in objects):
            raise TypeError(f"A condition is made of one or more assets, not of {list(objects)!r:.200}")
        # Flat, so that a long chain of `&` is not as deep as it is long.
        self.objects: list[BaseAsset] = [
            inner for part in objects for inner in (part.objects if isinstance(part, type(self)) else [part])
        ]

    def to_spec(self) -> model.AssetCondition:
        parts = tuple(part.to_spec() for part in self.objects)
        return parts[0] if len(parts) == 1 else model.AssetGroup(self.needs, parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.objects))})"


class AssetAll(AssetCondition):
    needs = "all"


class AssetAny(AssetCondition):
    needs = "any"


class AssetOrTimeSchedule:
    """A schedule that starts runs when the timetable says so, and also whenever the assets are updated."""

    def __init__(self, *, timetable: Any, assets: Any = None, datasets: Any = None) -> None:
        self.timetable = timetable
        wanted = datasets if assets is None else assets
        self.asset_condition = AssetAll(*wanted) if isinstance(wanted, list | tuple) else AssetAll(wanted)


class AssetTriggeredTimetable(AssetOrTimeSchedule):
    def __init__(self, assets: Any = None, datasets: Any = None) -> None:
        super().__init__(timetable=None, assets=assets, datasets=datasets)


def split_schedule(schedule: Any) -> tuple[Any, BaseAsset | None]:
    """Return what a DAG's `schedule` says about time, and about assets."""
    if isinstance(schedule, set | frozenset):
        schedule = sorted(schedule, key=repr)
    if isinstance(schedule, BaseAsset | list | tuple):
        schedule = AssetTriggeredTimetable(schedule)
    if isinstance(schedule, AssetOrTimeSchedule):
        return schedule.timetable, schedule.asset_condition
    return schedule, None


def specs_of(items: Iterable[Any]) -> tuple[model.AssetLike, ...]:
    """Return the specs of the assets among inlets or outlets. Lineage entities there mean nothing to the scheduler."""
    specs = (one.to_spec(with_watchers=False) if isinstance(one, Asset) else one.to_spec() for one in asset_keys(items))
    return tuple({spec.key: spec for spec in specs}.values())


def asset_keys(items: Iterable[Any]) -> list[AssetKey]:
    found: list[AssetKey] = []
    for one in items:
        if isinstance(one, AssetCondition):
            found += asset_keys(one.objects)
        elif isinstance(one, AssetKey):
            found.append(one)
    return found
