"""Tasks' values, as people read and change them."""

import json
from datetime import UTC, datetime
from typing import Any

from rayflow.model import envelopes
from rayflow.model.dag import SKIPPED_KEY
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError
from rayflow.model.masking import Redactor, redact_throughout
from rayflow.model.masking.restoring import UncertainMaskError, has_mask, refuse_damaged_masks, refuse_masks
from rayflow.model.rows import ValueRow
from rayflow.model.tags import STORED_NAME, TAG, escaped, unescaped
from rayflow.operations import data_keys
from rayflow.operations.approvals import refuse_editing_values
from rayflow.operations.cipher import Cipher
from rayflow.operations.lookups import find_instance, missing
from rayflow.operations.names import check_name
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import MaskedStorage
from rayflow.store import live, xcoms
from rayflow.store.database import Connection

# DAG id, run id, task id and map index.
Names = tuple[str, str, str, int]


def shown(key: str | None, stored: str) -> str:
    """What anyone may see. Whatever an earlier Rayflow stored is masked only now."""
    text = envelopes.shown(stored)
    return text if envelopes.is_sealed(stored) else Redactor().json(text, key)


def as_json(storage: MaskedStorage, key: str, stored: str) -> str:
    """As it is shown, with JSON that was too long for the database fetched. What only Python can read stays tagged."""
    text = whole_text(storage, envelopes.shown(stored))
    text = text if envelopes.is_sealed(stored) else Redactor().json(text, key)
    has_parts_to_change = f'"{TAG}":"dict"' in text or f'"{TAG}":"pickle"' in text
    return json.dumps(json.loads(text, object_hook=_readable)) if has_parts_to_change else text


def _readable(flat: dict[str, Any]) -> dict[str, Any]:
    """A pickle's bytes tell people nothing, and may hold a secret that no name gave away."""
    return {key: item for key, item in flat.items() if key != "value"} if flat.get(TAG) == "pickle" else unescaped(flat)


def whole_text(storage: Storage, text: str) -> str:
    if text.startswith(f'{{"{TAG}":"stored_json"') and (name := STORED_NAME.search(text)):
        try:
            return storage.read(name[0]).decode()
        except FileNotFoundError:
            raise NotFoundError(f"The value's file {name[0]} is gone from storage") from None
    return text


def put(conn: Connection, cipher: Cipher, names: Names, key: str, value: Any, *, is_new: bool) -> None:
    """A mask stands for the secret that is stored, while all else stays as it was shown."""
    run, text = _open(conn, names, key, is_new=is_new), json.dumps(escaped(value), separators=(",", ":"))
    if "*" in text:
        old = xcoms.get_entry(conn, run, names[2], key, names[3])
        if old and (envelopes.is_sealed(old.data) or shown(key, old.data) != envelopes.shown(old.data)):
            if (seen := json.loads(shown(key, old.data))) == json.loads(text):
                return
            refuse_damaged_masks("The value", value, seen)
            # With anything else beside it, a secret could be sent to whoever edited the value.
            if has_mask(value):
                raise UncertainMaskError("The value")
        refuse_masks("The value", value, key)
    stored = posted(conn, cipher, text, key, f"the XCom {key!a:.100} that was posted through the API")
    length = len(value) if isinstance(value, list | dict) else None
    xcoms.put(conn, ValueRow(run, names[2], key, names[3], stored, length, datetime.now(UTC)))


def posted(conn: Connection, cipher: Cipher, text: str, name: str | None, origin: str) -> str:
    """The text to store for JSON from a person, which tasks must trust no more than a conf."""
    masked, secrets = redact_throughout(lambda redactor: redactor.json(text, name))
    return data_keys.keyring(conn, cipher).enclose(text, masked, secrets, origin)


def delete(conn: Connection, names: Names, key: str) -> None:
    xcoms.remove(conn, _open(conn, names, key, is_new=False), names[2], key, names[3])


def _open(conn: Connection, names: Names, key: str, *, is_new: bool) -> int:
    """Lock the run, and have the scheduler read its values again."""
    check_name("An XCom's key", key)
    if key == SKIPPED_KEY:
        raise InvalidError(f"The key {key!r} is Rayflow's own")
    instance = find_instance(conn, *names)
    refuse_editing_values(conn, instance)
    run: int = instance.run
    live.change_runs(conn, [run])
    exists = xcoms.get_entry(conn, run, names[2], key, names[3]) is not None
    if exists and is_new:
        raise ConflictError(f"The task {names[2]!r} already has an XCom {key!r}")
    if not (exists or is_new):
        missing("XCom", key, f"task {names[2]!r} at map index {names[3]}")
    return run
