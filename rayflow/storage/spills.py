"""Values that would make an attempt's reports large. Their text goes to storage, and a reference takes its place.

The file has the very text that the database would have had, sealed if that is, so no reader can tell the difference.
"""

import time
import uuid
from functools import lru_cache

from rayflow.model.errors import NotFoundError
from rayflow.model.value_tags import STORED_NAME, TAG
from rayflow.storage.files import Storage

_PREFIX = f'{{"{TAG}":"spilled","value":"'


def new_name() -> str:
    """Return a new name for a value in storage. There is a folder for about every three hours."""
    return f"values/{time.time_ns() // 10**13}/{uuid.uuid4().hex}"


def spill(storage: Storage, text: str) -> str:
    """Store a value's text, and return the reference to it."""
    storage.put(name := new_name(), text.encode())
    return reference_to(name)


def reference_to(name: str) -> str:
    return f'{_PREFIX}{name}"}}'


def spilled_name(text: str) -> str | None:
    found = STORED_NAME.match(text, len(_PREFIX)) if text.startswith(_PREFIX) else None
    return found[0] if found else None


def unspilled(storage: Storage, text: str) -> str:
    """Return the text that a reference stands for. Any other is returned as it is."""
    return _read(storage, name) if (name := spilled_name(text)) else text


# Each index of a mapped task reads the same text, and what was split is remembered by its identity.
@lru_cache(maxsize=8)
def _read(storage: Storage, name: str) -> str:
    try:
        return storage.read(name).decode()
    except FileNotFoundError:
        raise NotFoundError(f"The value's file {name} is gone from storage") from None
