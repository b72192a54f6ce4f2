"""The form field that suits each param."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rayflow.model.masking import MASK
from rayflow.model.masking.restoring import has_mask

_KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}


@dataclass
class Field:
    name: str
    label: str
    # One of choice, choices, boolean, integer, number, string, text, date, json and secret.
    kind: str
    # As the control shows it. For a choice, as JSON.
    text: str
    help: str | None
    is_nullable: bool
    is_required: bool
    schema: Mapping[str, Any]
    # The JSON to send while the control is untouched, where the control cannot tell null from empty or keep an order.
    given: str | None = None
    # The JSON of each, its name, and whether it is chosen.
    options: list[tuple[str, str, bool]] = field(default_factory=list)

    @property
    def is_text(self) -> bool:
        declared = self.schema.get("type", "string")
        return "string" in ([declared] if isinstance(declared, str) else declared)


def secret_field(name: str, schema: Mapping[str, Any], description: str | None, *, is_required: bool) -> Field:
    """Make a field that shows no value, and is left out of the answer while it is empty."""
    shown = field_for(name, schema, description, None, has_value=False)
    return replace(shown, kind="secret", is_nullable=False, is_required=is_required)


def field_for(name: str, schema: Mapping[str, Any], description: str | None, value: Any, *, has_value: bool) -> Field:
    declared = schema.get("type") or []
    types = [declared] if isinstance(declared, str) else list(declared)
    is_nullable = "null" in types or (not types and has_value and value is None)
    kind = _kind(schema, [one for one in types if one != "null"], value, is_nullable=is_nullable)
    if has_mask(value) and kind != "json":
        # No other control can show a mask, or keep it from being taken for the value.
        kind = "string" if value == MASK and "string" in (types or ["string"]) else "json"
    is_blank = not has_value or value is None
    is_plain = kind in ("string", "text", "date") and isinstance(value, str)
    if is_blank:
        text = ""
    else:
        text = value if is_plain else json.dumps(value, indent=2 if kind == "json" else None)
    is_required = not is_nullable and kind not in ("boolean", "choices") and (is_blank or not is_plain)
    help = schema.get("description_md") or description
    made = Field(name, str(schema.get("title") or name), kind, text, help, is_nullable, is_required, schema)
    if (is_plain and not value) or (kind == "choices" and not is_blank):
        made.given = json.dumps(value)
    if kind in ("choice", "choices"):
        names = schema.get("values_display") or {}
        chosen = []
        if not is_blank:
            chosen = value if kind == "choices" and isinstance(value, list) else [value]
        offered = [one for one in _choices(schema, kind) if one is not None]
        # A value that is no longer offered stays, to be refused by name. A list keeps its order.
        if [one for one in offered if one in chosen] != chosen:
            offered = [*chosen, *(one for one in offered if one not in chosen)]
        made.options = [(json.dumps(one), str(names.get(str(one), one)), one in chosen) for one in offered]
    return made


def _choices(schema: Mapping[str, Any], kind: str) -> list[Any]:
    if kind == "choices":
        items = schema.get("items")
        return list((isinstance(items, dict) and items.get("enum")) or schema.get("examples") or ())
    return [schema["const"]] if "const" in schema else list(schema.get("enum", (True, False)))


def _kind(schema: Mapping[str, Any], types: list[str], value: Any, *, is_nullable: bool) -> str:
    if types:
        kind = types[0] if len(types) == 1 else "json"
    else:
        kind = _KINDS.get(type(value), "json")
    if "enum" in schema or "const" in schema or (kind == "boolean" and is_nullable):
        return "choice"
    if kind == "boolean" and not isinstance(value, bool | None):
        return "json"
    if kind == "array":
        offered = _choices(schema, "choices")
        is_offered = value is None or (isinstance(value, list) and all(one in offered for one in value))
        return "choices" if offered and is_offered else "json"
    if kind == "string" and (schema.get("format") == "multiline" or "\n" in str(value)):
        return "text"
    if kind == "string" and schema.get("format") == "date":
        return "date"
    return kind if kind in ("boolean", "integer", "number", "string") else "json"
