"""Tasks' values, as people read and change them."""

import json
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

from rayflow.model import envelopes
from rayflow.model.api import rest
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.dag_spec import RETURN_KEY, SKIPPED_KEY, TaskSpec
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError, TooLargeError
from rayflow.model.masking import Redactor, is_sensitive, may_hold_secrets, redact_throughout
from rayflow.model.masking.restoring import UncertainMaskError, has_mask, refuse_damaged_masks, refuse_masks
from rayflow.model.rows import XComRow
from rayflow.model.value_tags import STORED_NAME, TAG, escaped, unescaped
from rayflow.operations import serializers
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import InstanceName, check_path, find_instance, find_run, missing
from rayflow.operations.runs.assigned_users import check_may_edit_values
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.specs import SpecReader
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import MaskedStorage
from rayflow.storage.spills import unspilled
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.paging import Record
from rayflow.store.runs import live, xcoms

PIECE_BYTES, OVERLAP_BYTES = 1 << 20, 32 << 10
# Masking a value takes many times its size in memory.
LARGEST_CHANGED = 16 << 20
# How the JSON of a web address begins.
WEB = ('"http://', '"https://')


def list_xcoms(
    conn: Connection, dag_id: str, run_id: str, task_id: str, selection: Selection
) -> tuple[list[rest.XCom], int]:
    rows, total = xcoms.list_entries(conn, selection.within(dag_id=dag_id, run_id=run_id, task_id=task_id))
    if not total:
        check_path(conn, dag_id, run_id)
    specs = SpecReader(conn)
    return [serializers.xcom(row, specs) for row in rows], total


def xcom_rows(conn: Connection, name: InstanceName, selection: Selection) -> tuple[Sequence[Record], int]:
    """List one task instance's XComs as they are stored, without their data."""
    own = (Condition(field, "is", value) for field, value in name._asdict().items())
    return xcoms.list_entries(conn, selection.where(*own))


def find_xcom(conn: Connection, name: InstanceName, key: str) -> Record:
    row = xcoms.get_entry(conn, find_run(conn, name.dag_id, name.run_id).id, name.task_id, key, name.map_index)
    return row or _missing_xcom(name, key)


def _missing_xcom(name: InstanceName, key: str) -> NoReturn:
    missing("XCom", key, f"task {name.task_id!r} at map index {name.map_index}")


def return_values(database: Database, run_row: int, task_id: str) -> Iterator[dict[int, str]]:
    """Yield what a task's instances returned, as it is stored, in pages by map index."""
    return xcoms.value_pages(database, run_row, task_id, RETURN_KEY, None)


def extra_links(conn: Connection, storage: Storage, instance: Record, task: TaskSpec) -> Iterator[tuple[str, str]]:
    """Yield the name and address of an instance's extra links. A task chooses them, so only web addresses count."""
    for name, key in task.links:
        entry = xcoms.get_entry(conn, instance.run, instance.task_id, key, instance.map_index)
        if entry and (address := shown(None, unspilled(storage, entry.data))).lower().startswith(WEB):
            yield name, json.loads(address)


def shown(key: str | None, stored: str) -> str:
    """Return a value as anyone may see it. What an earlier Rayflow stored is masked only now."""
    text = envelopes.shown(stored)
    return text if envelopes.is_sealed(stored) else Redactor().json(text, key)


def json_pieces(storage: MaskedStorage, key: str, stored: str) -> Iterator[bytes]:
    """Yield what `as_json` gives in pieces, for a value of any size."""
    stored = unspilled(storage, stored)
    if (name := _stored_json_name(envelopes.shown(stored))) is None:
        return iter([as_json(storage, key, stored).encode()])
    is_masked = envelopes.is_sealed(stored)

    def has_parts_to_change(text: str) -> bool:
        return _has_unreadable_parts(text) or (not is_masked and (is_sensitive(key) or may_hold_secrets(text)))

    return file_pieces(storage, name, has_parts_to_change, lambda _: as_json(storage, key, stored))


def file_pieces(
    storage: Storage, name: str, has_parts_to_change: Callable[[str], bool], change: Callable[[str], str]
) -> Iterator[bytes]:
    """Yield a file of JSON in storage, in pieces. Only one that has to be changed is ever in memory as a whole."""
    size, must_change, tail = 0, False, b""
    for piece in pieces_of(storage, name):
        size, must_change = size + len(piece), must_change or has_parts_to_change((tail + piece).decode("latin-1"))
        tail = piece[-OVERLAP_BYTES:]
        if must_change and size > LARGEST_CHANGED:
            raise TooLargeError(
                f"The value has more than {LARGEST_CHANGED >> 20} MiB, and parts that may have to be masked. "
                "Read it in a task, or with the Python client as a user who may read secrets."
            )
    if must_change:
        yield change(storage.read(name).decode()).encode()
    else:
        yield from pieces_of(storage, name)


def pieces_of(storage: Storage, name: str) -> Iterator[bytes]:
    try:
        stream = storage.open(name)
    except FileNotFoundError:
        raise _gone(name) from None
    with stream:
        yield from iter(partial(stream.read, PIECE_BYTES), b"")


def as_json(storage: MaskedStorage, key: str, stored: str) -> str:
    """Return a value as it is shown, with JSON that was too long for the database fetched from storage.

    What only Python can read stays tagged.
    """
    text = whole_text(storage, envelopes.shown(stored))
    text = text if envelopes.is_sealed(stored) else Redactor().json(text, key)
    return json.dumps(json.loads(text, object_hook=_readable)) if _has_unreadable_parts(text) else text


def _has_unreadable_parts(text: str) -> bool:
    return f'"{TAG}":"dict"' in text or f'"{TAG}":"pickle"' in text


def _readable(flat: dict[str, Any]) -> dict[str, Any]:
    """Unescape a dict, and drop a pickle's bytes, which tell people nothing and may hold a secret."""
    return {key: item for key, item in flat.items() if key != "value"} if flat.get(TAG) == "pickle" else unescaped(flat)


def whole_text(storage: Storage, text: str) -> str:
    if (name := _stored_json_name(text)) is None:
        return text
    try:
        return storage.read(name).decode()
    except FileNotFoundError:
        raise _gone(name) from None


def _stored_json_name(text: str) -> str | None:
    found = STORED_NAME.search(text) if text.startswith(f'{{"{TAG}":"stored_json"') else None
    return found[0] if found else None


def _gone(name: str) -> NotFoundError:
    return NotFoundError(f"The value's file {name} is gone from storage")


def put(
    conn: Connection, cipher: Cipher, storage: Storage, name: InstanceName, key: str, value: Any, *, is_new: bool
) -> None:
    """Create or change an XCom. A mask stands for the stored secret, as long as all else stays as it was shown."""
    run, text = _open(conn, name, key, is_new=is_new), json.dumps(escaped(value), separators=(",", ":"))
    if "*" in text:
        row = xcoms.get_entry(conn, run, name.task_id, key, name.map_index)
        old = unspilled(storage, row.data) if row else None
        if old and (envelopes.is_sealed(old) or shown(key, old) != envelopes.shown(old)):
            if (seen := json.loads(shown(key, old))) == json.loads(text):
                return
            refuse_damaged_masks("The value", value, seen)
            # With anything else beside it, a secret could be sent to whoever edited the value.
            if has_mask(value):
                raise UncertainMaskError("The value")
        refuse_masks("The value", value, key)
    stored = posted(conn, cipher, text, key, f"the XCom {key!a:.100} that was posted through the API")
    length = len(value) if isinstance(value, list | dict) else None
    xcoms.put(conn, XComRow(run, name.task_id, key, name.map_index, stored, length, datetime.now(UTC)))


def posted(conn: Connection, cipher: Cipher, text: str, name: str | None, origin: str) -> str:
    """Return the text to store for JSON from a person, which tasks must trust no more than a conf."""
    masked, secrets = redact_throughout(lambda redactor: redactor.json(text, name))
    return data_keys.keyring(conn, cipher).to_envelope(text, masked, secrets, origin)


def delete(conn: Connection, name: InstanceName, key: str) -> None:
    xcoms.remove(conn, _open(conn, name, key, is_new=False), name.task_id, key, name.map_index)


def _open(conn: Connection, name: InstanceName, key: str, *, is_new: bool) -> int:
    """Lock the run, and have the scheduler read its values again."""
    check_name("An XCom's key", key)
    if key == SKIPPED_KEY:
        raise InvalidError(f"The key {key!r} is Rayflow's own")
    instance = find_instance(conn, *name)
    check_may_edit_values(conn, instance)
    run: int = instance.run
    live.change_runs(conn, [run])
    exists = xcoms.get_entry(conn, run, name.task_id, key, name.map_index) is not None
    if exists and is_new:
        raise ConflictError(f"The task {name.task_id!r} already has an XCom {key!r}")
    if not (exists or is_new):
        _missing_xcom(name, key)
    return run
