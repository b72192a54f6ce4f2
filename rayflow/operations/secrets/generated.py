"""Secrets that Rayflow makes for itself when the settings give none."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rayflow.model.errors import InvalidError


def read_or_generate(path: Path, generate: Callable[[], str]) -> str:
    """Read a secret from a file, which is first created for its owner alone. Processes that race all get the same."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(generate(), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    if not (secret := path.read_text().strip()):
        raise InvalidError(f"{path} is empty. Remove it to have a new one generated.")
    return secret
