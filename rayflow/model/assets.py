"""Assets, the conditions on them that start runs, and their events."""

from collections.abc import Container, Iterator
from typing import Any, Literal

from msgspec import Struct

from rayflow.model.deferral import TriggerSpec
from rayflow.model.spec import Spec


class AssetSpec(Spec, frozen=True, tag="asset"):
    """An asset, which is known by its name."""

    name: str
    uri: str
    group: str = "asset"
    extra: dict[str, Any] = {}
    # By name. Each event of one of these triggers is an event of the asset.
    watchers: dict[str, TriggerSpec] = {}

    @property
    def key(self) -> str:
        return f"name:{self.name}"


class AssetRef(Spec, frozen=True, tag="ref"):
    by: Literal["name", "uri", "alias"]
    value: str

    @property
    def key(self) -> str:
        return f"{self.by}:{self.value}"


class AssetGroup(Spec, frozen=True, tag="group"):
    needs: Literal["all", "any"]
    parts: tuple["AssetCondition", ...]


AssetLike = AssetSpec | AssetRef
AssetCondition = AssetSpec | AssetRef | AssetGroup


def leaves_of(condition: AssetCondition) -> Iterator[AssetLike]:
    if isinstance(condition, AssetGroup):
        for part in condition.parts:
            yield from leaves_of(part)
    else:
        yield condition


def is_met(condition: AssetCondition, updated_keys: Container[str]) -> bool:
    if isinstance(condition, AssetGroup):
        return (all if condition.needs == "all" else any)(is_met(part, updated_keys) for part in condition.parts)
    return condition.key in updated_keys


class AssetUpdate(Struct, frozen=True):
    """An event to record. A reference here is by name or URI, and the aliases are those that it came through."""

    asset: AssetLike
    # A JSON object.
    extra: str = "{}"
    aliases: tuple[str, ...] = ()


class EventSource(Struct, frozen=True):
    """The task instance that made an event. All is unset for one that came from an asset watcher or over REST."""

    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int = -1
