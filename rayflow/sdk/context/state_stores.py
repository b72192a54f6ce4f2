"""Values that outlast an attempt: a task instance's, across its tries, and an asset's, across runs."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from rayflow.model.protocol.task_queries import StateOwner
from rayflow.sdk.context.asset_events import find_among
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.definitions.assets import AssetAlias, AssetUriRef, asset_keys
from rayflow.sdk.values.encoding import decode, encode

NEVER_EXPIRE = timedelta.max


class StateStore:
    """Keeps values by key for one owner: a task instance or an asset."""

    def __init__(self, ti: TaskInstance) -> None:
        self._ti, self._runtime, self._sealer = ti, ti.dag_run.runtime, ti.dag_run.sealer

    @property
    def _owner(self) -> StateOwner:
        raise NotImplementedError

    def get(self, key: str, default: Any = None) -> Any:
        text = self._runtime.get_state(self._owner, key)
        return default if text is None else decode(self._sealer.unseal(text))

    def set(self, key: str, value: Any, *, retention: timedelta | None = None) -> None:
        expires_at = None if retention is None or retention == NEVER_EXPIRE else datetime.now(UTC) + retention
        self._runtime.set_state(self._owner, key, self._sealer.seal(encode(value), key), expires_at)

    def delete(self, key: str) -> None:
        self._runtime.delete_state(self._owner, key)

    def clear(self) -> None:
        self._runtime.delete_state(self._owner, None)


def _in_a_thread(name: str) -> Any:
    async def method(self: StateStore, *args: Any, **kwargs: Any) -> Any:
        import asyncio

        return await asyncio.to_thread(getattr(self, name), *args, **kwargs)

    return method


for _name in ("get", "set", "delete", "clear"):
    setattr(StateStore, f"a{_name}", _in_a_thread(_name))


class TaskStateStore(StateStore):
    def __init__(self, ti: TaskInstance, run: int, item_key: Callable[[], str | None]) -> None:
        super().__init__(ti)
        self._run, self._item_key = run, item_key

    @property
    def _owner(self) -> StateOwner:
        return StateOwner(None, self._run, self._ti.task_id, self._ti.map_index, self._item_key())


class AssetStateStore(StateStore):
    def __init__(self, ti: TaskInstance, asset: str) -> None:
        super().__init__(ti)
        self._asset = asset

    @property
    def _owner(self) -> StateOwner:
        return StateOwner(self._asset)


class AssetStateStores(StateStore):
    """The stores of the task's inlets and outlets, by asset. With only one asset, it is also that asset's store."""

    def __getitem__(self, key: Any) -> StateStore:
        if (asset := find_among(self._assets(), key)) is None:
            raise KeyError(f"{key!r} is not an asset among the task's inlets and outlets")
        if isinstance(asset, AssetUriRef):
            found = self._runtime.find_asset(ref := asset.to_spec())
            return AssetStateStore(self._ti, found.name if found else ref.value)
        return AssetStateStore(self._ti, asset.name)  # type: ignore[union-attr]

    @property
    def _owner(self) -> StateOwner:
        if len(assets := self._assets()) != 1:
            raise ValueError(f"The task has {len(assets)} assets, so name one: asset_state_store[asset]")
        return self[assets[0]]._owner

    def _assets(self) -> list[Any]:
        task = self._ti.task
        return [one for one in dict.fromkeys(asset_keys(task.inlets + task.outlets)) if not isinstance(one, AssetAlias)]
