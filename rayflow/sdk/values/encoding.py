"""Values that pass between tasks, as JSON text. What JSON cannot hold is tagged, and comes back as it went in."""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayflow.model.value_tags import STORED_PATH, STORED_PATH_MARK, TAG
from rayflow.sdk.files.data import Data, Dir, File
from rayflow.sdk.runtime import current_runtime, task_runtime
from rayflow.sdk.secrets.masking import hide_in_objects
from rayflow.sdk.values.item_identity import identity_of_encoded, identity_of_text
from rayflow.sdk.values.readable_forms import READERS, readable_form
from rayflow.settings import settings
from rayflow.storage.files import Storage
from rayflow.storage.spills import new_name

if TYPE_CHECKING:
    from rayflow.sdk.files.pack_writer import Pack
    from rayflow.sdk.values.pickles import Pickled
    from rayflow.sdk.values.stored_once import StoredOnce
    from rayflow.storage.packs import StoredPath

# Python refuses to convert much longer integers to and from decimal text.
LONGEST_INT_BITS = 10_000
# Anything bigger goes to storage.
LARGEST_PICKLE = 64 * 1024
LARGEST_TEXT = 2**20
# Whoever reads JSON recurses, and a value that contains itself has no end.
DEEPEST = 100
# JSON writes a collection out wherever it occurs, which can make a small value huge.
MOST_REPEATS = 500_000
# JSON would read the two back as one character.
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")

COLLECTIONS = (list, dict, tuple, set, frozenset)
PLAIN_KINDS = frozenset(
    {"bytes", "date", "datetime", "dict", "float", "frozenset", "pendulum", "set", "stored_json", "time", "timedelta"}
    | {"tuple", "zoned"}
)
# Whether this process has decoded anything else, whose loading or use may have run any code.
has_built_objects = False
# While an attempt's arguments are made: by id, each object that was decoded from a file or a pickle, with its JSON.
origins: dict[int, tuple[Any, dict[str, Any]]] | None = None

_target: ContextVar[Storage | None] = ContextVar("storage", default=None)
# While an attempt encodes a value: empty until its first path is met, and then with the pack for all of them.
_packs: ContextVar[list["Pack"] | None] = ContextVar("packs", default=None)
_once: ContextVar["StoredOnce | None"] = ContextVar("once", default=None)

# Escaping everything but ASCII keeps NULs and lone surrogates, which Postgres refuses, out of the text.
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: Any, *, by_item: bool = False, once: "StoredOnce | None" = None) -> str:
    """Encode a value as JSON text.

    During an attempt, whatever is big goes to storage, as do the attempt's files, and the text refers to it.
    """
    token = _once.set(once)
    try:
        return _encode(value, by_item)
    finally:
        _once.reset(token)


def _encode(value: Any, by_item: bool) -> str:
    text = encode_whole(value, _storage(), by_item=by_item)
    if len(text) <= LARGEST_TEXT or (storage := _storage()) is None:
        return text
    from rayflow.sdk.values import pickles

    chunks = [text.encode()]
    _write(storage, name := _name_for(chunks), chunks)
    facts = {"bytes": len(text)} | ({"has_files": True} if STORED_PATH_MARK in text else {})
    return _dumps(_tagged("stored_json", name) | pickles.outline(value) | facts)


def _name_for(chunks: Sequence[bytes | memoryview]) -> str:
    return once.name_for(chunks) if (once := _once.get()) else new_name()


def _write(storage: Storage, name: str, chunks: Sequence[bytes | memoryview]) -> None:
    if not (_once.get() and storage.exists(name)):
        storage.write(name, chunks)


def encode_parts(whole: Mapping[str, Any], parts: Mapping[str, str]) -> str:
    """Encode a dict whose items are encoded already, so that what is big is not stored a second time."""
    text = "{" + ",".join(f"{_dumps(key)}:{part}" for key, part in parts.items()) + "}"
    is_plain = type(whole) is dict and TAG not in whole and all(map(_is_text, whole))
    return text if is_plain and len(text) <= LARGEST_TEXT else encode(whole)


def encode_whole(value: Any, storage: Storage | None = None, *, by_item: bool = False) -> str:
    """Encode a value as JSON text of any length.

    With `by_item`, a collection's items share no objects, so that a mapped task can load just its own.
    """
    packs: list[Pack] = []
    token, packs_token = _target.set(storage), _packs.set(packs if storage else None)
    try:
        text = _dumps(_flatten_items(value) if by_item else _flatten(value))
    finally:
        _target.reset(token)
        _packs.reset(packs_token)
    for pack in packs:
        pack.write()
    return text


class Reference(str):
    """The text of what an XCom backend has had stored. To decode it gives the value that it stands for."""

    load: Callable[[], Any]

    @classmethod
    def of(cls, text: str, load: Callable[[], Any]) -> "Reference":
        reference = cls(text)
        reference.load = load
        return reference


def decode(text: str, storage: Storage | None = None) -> Any:
    if type(text) is Reference:
        return text.load()
    if TAG not in text:
        return json.loads(text)
    token = _target.set(storage or _target.get())
    try:
        return json.loads(text, object_hook=_untag)
    finally:
        _target.reset(token)


def is_stored_json(text: str) -> bool:
    return text.startswith(f'{{"{TAG}":"stored_json"')


def inlined(text: str, storage: Storage) -> str:
    """Return the same value, with its JSON in place of a reference to that."""
    return storage.read(json.loads(text)["value"]).decode() if is_stored_json(text) else text


def is_plain_collection(text: str) -> bool:
    """Return whether `EncodedItems` can split it without building anything."""
    return text.startswith(("[", f'{{"{TAG}":"tuple"')) or (text.startswith("{") and not text.startswith(f'{{"{TAG}"'))


def _storage() -> Storage | None:
    storage: Storage | None = _target.get() or getattr(current_runtime(), "storage", None)
    return storage


def _source() -> Storage:
    return _storage() or Storage(settings().storage_url)


class EncodedItems:
    """The items of an encoded collection, parsed once. Each read gives a new copy of one item."""

    def __init__(self, text: str) -> None:
        # Set if the items had to be encoded anew, which may give another text in each process.
        self._whole: str | None = None
        if type(text) is Reference:
            text = encode_whole(text.load(), by_item=True)
        flat = json.loads(text)
        if isinstance(flat, dict) and flat.get(TAG) == "stored_json":
            flat = json.loads(_source().read(flat["value"]))
        if isinstance(flat, dict) and flat.get(TAG) in ("tuple", "set", "frozenset"):
            flat = flat["value"]  # So that each instance loads only its own item.
        if isinstance(flat, dict) and flat.get(TAG) == "dict":
            self._items = [_tagged("tuple", pair) for pair in flat["value"]]
        elif isinstance(flat, dict) and TAG in flat:
            self._whole, files = text, list(map(_Unfetched, flat.get("files", ())))
            whole = _untag(flat | {"files": files}) if files else _rebuild(flat)
            self._items = [_flatten(item) for item in (whole.items() if isinstance(whole, dict) else _ordered(whole))]
        elif isinstance(flat, dict):
            self._items = [_tagged("tuple", list(pair)) for pair in flat.items()]
        else:
            self._items = flat

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return _rebuild(self._items[index])

    def identity(self, index: int) -> str:
        if self._whole is None:
            return identity_of_encoded(self._items, index)
        return f"at {index} of {identity_of_text([self._whole], 0)}"


class _Unfetched:
    """Stands for a file while the pickled collection that it is in is split."""

    def __init__(self, flat: dict[str, Any]) -> None:
        self.flat = flat


def _ordered(items: Any) -> Any:
    """Return the items in an order that is the same in every process.

    A set's own order differs between processes, and every worker must agree on which item has which index.
    """
    return sorted(items, key=encode_whole) if isinstance(items, set | frozenset) else items


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {TAG: kind, "value": value}


def _flatten(value: Any) -> Any:
    flattener = _Flattener()
    try:
        flat = flattener.flatten(value, 0)
    except _NotATree:
        flattener = _Flattener()
        flat = flattener.pickle(value, is_whole=True)
    for name, pickled in flattener.large_pickles.items():
        _write(_source(), name, pickled.chunks())
    return flat


def _flatten_items(value: Any) -> Any:
    return _collection_of(value, lambda item, _: _flatten(item), 0) if type(value) in COLLECTIONS else _flatten(value)


def _collection_of(value: Any, flatten: Callable[[Any, int], Any], depth: int) -> Any:
    kind = type(value)
    if kind is list:
        return [flatten(item, depth) for item in value]
    if kind is not dict:
        return _tagged(kind.__name__, [flatten(item, depth) for item in _ordered(value)])
    if TAG not in value and all(map(_is_text, value)):
        return {key: flatten(item, depth) for key, item in value.items()}
    return _tagged("dict", [[flatten(key, depth), flatten(item, depth)] for key, item in value.items()])


def _is_text(value: Any) -> bool:
    return type(value) is str and (value.isascii() or not _SURROGATE_PAIR.search(value))


class _NotATree(Exception):
    """The value's parts refer to each other, which only one pickle of the whole can keep."""


class _Flattener:
    """Turns one value into JSON's types.

    Plain data that occurs twice is written twice, so that it stays readable. An object that occurs twice stays one.
    """

    def __init__(self) -> None:
        # By their names in storage. They are written once it is certain that the value has this form.
        self.large_pickles: dict[str, Pickled] = {}
        # By id. They are held, so that no id is used again.
        self._collections: dict[int, Any] = {}
        self._objects: dict[int, Any] = {}
        self._repeats = 0

    def flatten(self, value: Any, depth: int) -> Any:
        # Exact types only: a subclass must come back as that subclass.
        kind = type(value)
        if kind is bool or value is None or (kind is str and (value.isascii() or _is_text(value))):
            return value
        if kind is int and value.bit_length() < LONGEST_INT_BITS:
            return value
        if kind is float:
            return value if math.isfinite(value) else _tagged("float", repr(value))
        if kind in COLLECTIONS:
            return self._collection(value, depth + 1)
        if file := _file(value):
            return file
        if form := readable_form(value):
            if form[0] == "dataclass" and not kind.__dataclass_params__.frozen:
                self._claim({id(value): value})
            return _tagged(form[0], self.flatten(form[1], depth))
        return self.pickle(value, is_whole=not depth)

    def _collection(self, value: Any, depth: int) -> Any:
        if (identity := id(value)) in self._collections:
            self._repeats += 1
        self._collections[identity] = value
        if depth > DEEPEST or self._repeats > MOST_REPEATS or identity in self._objects:
            raise _NotATree
        return _collection_of(value, self.flatten, depth)

    def _claim(self, objects: dict[int, Any]) -> None:
        if any(key in self._objects or key in self._collections for key in objects):
            raise _NotATree
        self._objects |= objects

    def pickle(self, value: Any, *, is_whole: bool) -> dict[str, Any]:
        from rayflow.sdk.values import pickles

        # Files stand beside the pickle, where those who may not unpickle can find them.
        pickled = pickles.Pickled(value, as_file=_file)
        objects = pickled.objects()
        if not is_whole:
            self._claim(pickled.mutable_among(objects))
        if _target.get():
            hide_in_objects(objects)
        facts = pickles.outline(value) | ({"files": pickled.files} if pickled.files else {})
        if pickled.size > LARGEST_PICKLE and _target.get():
            self.large_pickles[name := _name_for(pickled.chunks())] = pickled
            return _tagged("stored", name) | facts | {"bytes": pickled.size}
        return _tagged("pickle", base64.b64encode(b"".join(pickled.chunks())).decode()) | facts


def _file(value: Any) -> dict[str, Any] | None:
    """Encode a `Path`, a `File` or a `Dir`. A subclass comes back as itself unless it has to be stored."""
    if type(value) is _Unfetched:
        return value.flat
    if isinstance(value, Path):
        found = _stored_if_own(value)
        if not isinstance(found, Path):
            return _tagged(STORED_PATH, found._asdict())
        return _tagged("path", str(found)) if type(found) is type(Path()) else None
    if isinstance(value, Data):
        place = _file(path) if (path := value._path_to_store()) else None
        if (place and place[TAG] == STORED_PATH) or type(value) in (File, Dir):
            facts = {"conn_id": value.conn_id} if value.conn_id else {}
            return _tagged("dir" if value.is_folder else "file", place or _flatten(value.url)) | facts
    return None


def _stored_if_own(path: Path) -> "StoredPath | Path":
    packs, storage = _packs.get(), _target.get()
    if packs is None or storage is None:
        return path
    if not packs:
        from rayflow.sdk.files.pack_writer import Pack

        packs.append(Pack(task_runtime(), storage))
    return packs[0].add(path)


def _unpickled(data: str, files: Sequence[Any] = ()) -> Any:
    from rayflow.sdk.values import pickles

    return pickles.unpickle(io.BytesIO(base64.b64decode(data)), files.__getitem__)


def _stored(name: str, files: Sequence[Any] = ()) -> Any:
    from rayflow.sdk.values import pickles

    with _source().open(name) as file:
        return pickles.unpickle(file, files.__getitem__)


def _received(stored: dict[str, Any]) -> Path:
    from rayflow.sdk.files.pack_reader import receive
    from rayflow.storage.packs import StoredPath

    return receive(StoredPath(**stored), _source())


_READERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    **READERS,
    "pickle": _unpickled,
    "stored": _stored,
    "path": Path,
    STORED_PATH: _received,
    "file": File,
    "dir": Dir,
    "stored_json": lambda name: decode(_source().read(name).decode()),
}


def _untag(mapping: dict[str, Any]) -> Any:
    global has_built_objects
    if TAG not in mapping:
        return mapping
    has_built_objects = has_built_objects or mapping[TAG] not in PLAIN_KINDS
    options = {name: mapping[name] for name in ("files", "conn_id") if name in mapping}
    value = _READERS[mapping[TAG]](mapping["value"], **options)
    if origins is not None and mapping[TAG] in ("pickle", "stored", "stored_json", STORED_PATH, "file", "dir"):
        origins[id(value)] = value, mapping
    return value


def _rebuild(flat: Any) -> Any:
    if type(flat) is list:
        return [_rebuild(item) for item in flat]
    if type(flat) is dict:
        return _untag({key: _rebuild(item) for key, item in flat.items()})
    return flat
