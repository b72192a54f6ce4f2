"""The tokens that `rayflow login` has stored in the home, one for each server."""

import hashlib
import os
import tempfile
from pathlib import Path

import msgspec

from rayflow.model.access import NewToken
from rayflow.model.errors import InvalidError
from rayflow.settings import settings


def plain_url(url: str) -> str:
    return url.rstrip("/").replace("//localhost:", "//127.0.0.1:")


def find(url: str) -> NewToken | None:
    try:
        return msgspec.json.decode(_file_for(url).read_bytes(), type=NewToken)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise InvalidError(f"Cannot read {_file_for(url)}: {error}. Log in again: rayflow login {url}") from None


def save(url: str, token: NewToken) -> Path:
    file = _file_for(url)
    try:
        file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(mode=0o700, exist_ok=True)
        # It is its owner's alone from the start, and no reader sees half of it.
        descriptor, draft = tempfile.mkstemp(dir=file.parent)
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(msgspec.json.encode({"url": plain_url(url), **vars(token)}))
        Path(draft).replace(file)
    except OSError as error:
        raise InvalidError(f"Cannot write {file}: {error.strerror}") from None
    return file


def forget(url: str) -> None:
    _file_for(url).unlink(missing_ok=True)


def _file_for(url: str) -> Path:
    return settings().home / "logins" / f"{hashlib.sha256(plain_url(url).encode()).hexdigest()[:32]}.json"
