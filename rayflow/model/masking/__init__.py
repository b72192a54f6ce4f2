"""Keeping secrets out of what people read. A secret is told by its name, by its shape, or by having been seen."""

from rayflow.model.masking.names import is_sensitive, looks_random
from rayflow.model.masking.redaction import (
    SHORTEST_GUESSED,
    Redactor,
    redact,
    redact_text,
    redact_throughout,
    secrets_in,
)
from rayflow.model.masking.shapes import MASK, may_hold_secrets
from rayflow.model.masking.text import SHORTEST_SECRET, Masker

__all__ = [
    "MASK",
    "SHORTEST_GUESSED",
    "SHORTEST_SECRET",
    "Masker",
    "Redactor",
    "is_sensitive",
    "looks_random",
    "may_hold_secrets",
    "redact",
    "redact_text",
    "redact_throughout",
    "secrets_in",
]
