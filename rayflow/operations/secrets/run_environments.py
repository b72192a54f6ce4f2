"""A run's own environment variables, which are kept as one encrypted text."""

import json
import re
from collections.abc import Mapping

from rayflow.model.errors import InvalidError, TooLargeError
from rayflow.operations.secrets.secrets_store import SecretsStore

# Linux takes 128 KiB in one variable.
MOST_BYTES = 100_000
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Rayflow sets these for each attempt.
_RESERVED = re.compile(r"CUDA_VISIBLE_DEVICES|PWD|AIRFLOW_CTX_.*|RAYFLOW_(?:HOME|WORKER.*)")


def seal(secrets_store: SecretsStore, env: Mapping[str, str]) -> str | None:
    """Check a run's environment variables and encrypt them. No error shows a value."""
    for name, value in env.items():
        if not _NAME.fullmatch(name):
            raise InvalidError(f"A name in env must be letters, digits and underscores: {name.partition('=')[0]!r:.80}")
        if _RESERVED.fullmatch(name):
            raise InvalidError(f"env cannot set {name}, since Rayflow sets it for each attempt")
        if "\0" in value:
            raise InvalidError(f"The variable {name} of env cannot contain a NUL character")
    if len((text := json.dumps(env, ensure_ascii=False)).encode()) > MOST_BYTES:
        raise TooLargeError(f"env is larger than {MOST_BYTES:,} bytes")
    return secrets_store.encrypt(text) if env else None


def unseal(secrets_store: SecretsStore, sealed: str | None) -> dict[str, str]:
    return json.loads(secrets_store.decrypt(sealed)) if sealed else {}
