"""Text that came from whoever triggered the run, and which of it an attempt has read, itself or through other tasks."""

import base64
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rayflow.model.value_tags import STORED_PATH, TAG
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.params import Param
from rayflow.sdk.definitions.templating import strings_in
from rayflow.sdk.runtime import TaskRuntime
from rayflow.sdk.values.encoding import inlined
from rayflow.storage import packs
from rayflow.storage.files import Storage

# What text these hold cannot be told from their JSON.
OPAQUE_KINDS = ("bytes", "pickle", "stored", STORED_PATH)
LARGEST_SEARCHED = 2**20


class TriggerText(NamedTuple):
    name: str
    # None when it could be any.
    text: str | None
    # For such a one, the bytes that it came as, unless there were too many to look through.
    raw: str | None = None


class TriggerInput:
    """Tracks which trigger input one attempt has read."""

    task: Task | None = None

    def __init__(self, dag: DAG, runtime: TaskRuntime, read_conf: Callable[[], str], given_run_id: str | None) -> None:
        """`given_run_id` is the run's id if whoever triggered the run may have chosen it."""
        self._dag, self._runtime, self._read_conf, self._given_run_id = dag, runtime, read_conf, given_run_id
        self.keys_read: set[str] = set()
        # The JSON of each untrusted value that it was given, with the input that this was made from.
        self.received: dict[str, str] = {}
        self.is_watching = False

    def declared(self) -> dict[str, Param]:
        declared = self._dag.params.declared
        return declared | dict(self.task._own_params) if self.task and self.task._own_params else declared

    def watched(self, values: dict[str, Any]) -> dict[str, Any]:
        """Wrap `conf` or `params` so that the keys which the task reads are noted.

        `conf` or `params`, for the task. Only a DAG that runs commands has a use for knowing which keys are read.
        """
        if not self._given:
            return values
        if not any(task.runs_shell for task in self._dag.task_dict.values()):
            self.read_everything()
            return values
        self.is_watching = True
        return WatchedDict(values, self.keys_read)

    def read_everything(self) -> None:
        self.keys_read.update(self._given)

    def note_answer(self, answer: str) -> None:
        """Note the fields of a person's answer as trigger input.

        A person's choice is among the author's options, but what they type into a field is their own.
        """
        fields = json.loads(answer).get("params_input")
        if isinstance(fields, dict) and any(strings_in(list(fields.values()))):
            self.received[json.dumps(list(fields.values()))] = "a field of an answer"

    def origin(self) -> str | None:
        """Name the trigger input that the attempt has read, if any, which makes all that it produces untrusted."""
        for key in sorted(self.keys_read):
            # A lone number or flag carries no text.
            if isinstance(self._given.get(key), str | list | dict) or (key in self._given and not key.isidentifier()):
                return f"conf[{key!a:.100}]"
        return next(iter(self.received.values()), None)

    def texts(self) -> Iterator[TriggerText]:
        if self._given_run_id is not None:
            yield TriggerText("run_id", self._given_run_id)
        if self.keys_read:
            declared = self.declared()
            for key, value in self._given.items():
                if key in self.keys_read:
                    for text in strings_in(value if key in declared else [key, value]):
                        yield TriggerText(f"conf[{key!r}]", text)
        for whole, origin in list(self.received.items()):
            value = json.loads(inlined(whole, self._runtime.storage), object_hook=_untagged)
            yield from _texts_in(f"a value made from {origin}", value, self._runtime.storage)

    @cached_property
    def _given(self) -> dict[str, Any]:
        """The conf without the params that are as the author wrote them, which a trigger form sends too."""
        declared, conf = self.declared(), json.loads(self._read_conf())
        return {key: value for key, value in conf.items() if not (key in declared and declared[key].foresees(value))}


@dataclass
class _Opaque:
    flat: dict[str, Any]

    def raw(self, storage: Storage) -> str | None:
        kind, value = self.flat[TAG], self.flat["value"]
        if kind == STORED_PATH and (path := packs.StoredPath(**value)).bytes <= LARGEST_SEARCHED:
            names = (entry.path.encode(errors="replace") for entry in packs.read_entries(storage, path))
            data = b"".join([path.name.encode(), *names, *packs.pieces(storage, path, path.contents_start, path.bytes)])
        elif kind == "stored" and self.flat.get("bytes", math.inf) <= LARGEST_SEARCHED:
            data = storage.read(value)
        elif kind in ("bytes", "pickle"):
            data = base64.b64decode(value)
        else:
            return None
        return data.decode("latin-1")


def _untagged(flat: dict[str, Any]) -> Any:
    if TAG not in flat:
        return flat
    # A pickle has its files beside it.
    return [_Opaque(flat), flat.get("files")] if flat[TAG] in OPAQUE_KINDS else flat.get("value")


def _texts_in(name: str, value: Any, storage: Storage) -> Iterator[TriggerText]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(name, item, storage)
    elif isinstance(value, str):
        yield TriggerText(name, value)
    elif isinstance(value, _Opaque):
        yield TriggerText(name, None, value.raw(storage))


class WatchedDict(dict[str, Any]):
    """Notes the keys that are read. Reading it as a whole reads them all."""

    def __init__(self, values: Any = (), keys_read: set[str] | None = None) -> None:
        super().__init__(values)
        self._keys_read = set() if keys_read is None else keys_read

    def __getitem__(self, key: str) -> Any:
        self._keys_read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._keys_read.add(key)
        return super().get(key, default)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _reading_everything(name: str) -> Any:
    def method(self: WatchedDict, *args: Any) -> Any:
        self._keys_read.update(dict.keys(self))
        return getattr(dict, name)(self, *args)

    return method


for _name in (
    *("__iter__", "__reversed__", "__repr__", "__or__", "__ror__"),
    *("keys", "values", "items", "copy", "pop", "popitem", "setdefault"),
):
    setattr(WatchedDict, _name, _reading_everything(_name))


def unwatched(value: Any, depth: int = 4) -> Any:
    """Return the value with plain dicts for `conf` and `params`, which as a subclass would be stored as a pickle."""
    kind = type(value)
    if kind is WatchedDict:
        return dict(value)
    if not depth or kind not in (dict, list, tuple):
        return value
    before = list(value.values()) if kind is dict else value
    after = [unwatched(item, depth - 1) for item in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if kind is dict else kind(after)
