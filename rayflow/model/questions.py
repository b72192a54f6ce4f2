"""The fields of a question's form, as the task that asks and the server that takes the answer both see them."""

from collections.abc import Mapping
from typing import Any

from rayflow.model.masking import is_sensitive

# In an answer that lacks its sensitive fields: the id of the question whose row holds them, encrypted.
SEALED_IN = "sealed_in"
# In what a task is told of its question: the sensitive fields of all its answers, by those ids.
UNSEALED = "unsealed"


def is_secret_field(name: str, field: Mapping[str, Any]) -> bool:
    """Whether to mask a field's answer. A checkbox or a choice from a list has nothing to hide, whatever its name."""
    schema = field.get("schema") or {}
    is_choice = "enum" in schema or schema.get("type") == "boolean" or isinstance(field.get("value"), bool)
    return schema.get("format") == "password" or (is_sensitive(name) and not is_choice)


def is_required_field(field: Mapping[str, Any]) -> bool:
    # 0.1.0 stored the text of the sentinel.
    return bool(field.get("required")) or field.get("value") == "NOTSET"
