"""The settings in force, as text."""

import json
import re

import msgspec

from rayflow.model.masking import MASK, redact_text
from rayflow.settings import Settings

# A Git URL can have a token in place of a user.
_URL_CREDENTIALS = re.compile(r'(?<=://)[^\s"]*(?=@)')


def shown_settings(settings: Settings, *, masked: bool = True) -> dict[str, dict[str, str]]:
    sections = msgspec.to_builtins(settings, enc_hook=str)
    del sections["home"]
    return {name: {key: _shown(key, value, masked) for key, value in keys.items()} for name, keys in sections.items()}


def _shown(key: str, value: object, masked: bool) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value)
    if not (masked and text):
        return text
    return redact_text(_URL_CREDENTIALS.sub(MASK, text), key)
