"""What can be done with a task's value without decoding it. `sdk/values/encoding.py` has the format."""

import re
from typing import Any

TAG = "__rayflow__"
STORED_NAME = re.compile(r"values/[0-9]+/[0-9a-f]{32}")
# After the name of a file that holds a secret: `storage/sealed_values.py` says what these are.
SEALED, MASKED = ".sealed", ".masked"
# A pack of files has one name, and a file for each of its parts.
STORED_FILE = re.compile(rf"({STORED_NAME.pattern})(?:-[0-9]+)?(?P<ending>\{SEALED}|\{MASKED})?")
STORED_PATH = "stored_path"
# A string in the value cannot contain it, since its quotes would be escaped.
STORED_PATH_MARK = f'"{TAG}":"{STORED_PATH}"'


def escaped(value: Any) -> Any:
    """Rewrite plain JSON so that a worker reads it as plain JSON. A tag from outside could have it unpickle."""
    if isinstance(value, list):
        return list(map(escaped, value))
    if not isinstance(value, dict):
        return value
    items = {key: escaped(item) for key, item in value.items()}
    return {TAG: "dict", "value": list(map(list, items.items()))} if TAG in items else items


def unescaped(flat: dict[str, Any]) -> Any:
    """An object hook that undoes `escaped`."""
    is_escaped = flat.get(TAG) == "dict" and all(isinstance(key, str) for key, _ in flat["value"])
    return dict(flat["value"]) if is_escaped else flat
