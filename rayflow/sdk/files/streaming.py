"""Opening a `File` where it is."""

import io
from functools import partial
from typing import IO, Any, cast

from rayflow.sdk.files.downloads import Remote
from rayflow.storage.streams import abandon, open_by_ranges

TEXT_OPTIONS = frozenset({"encoding", "errors", "newline"})


def open_stream(remote: Remote, mode: str, options: dict[str, Any]) -> IO[Any]:
    """Open a file. On an object store, reads wait out outages, and a `with` block that raises publishes nothing."""
    action, is_text = mode.strip("bt"), "b" not in mode
    if not remote.is_object_store or action not in ("r", "w") or options.keys() - (TEXT_OPTIONS if is_text else set()):
        return cast(IO[Any], remote.filesystem.open(remote.path, mode, **options))
    if action == "r":
        if (info := remote.info())["type"] == "directory":
            raise IsADirectoryError(f"{remote.path} is a folder")
        file = open_by_ranges(info["size"], partial(remote.read, remote.path))
        return io.TextIOWrapper(file, **options) if is_text else file
    upload = remote.filesystem.open(remote.path, "wb")
    return _TextUpload(upload, **options) if is_text else _BinaryUpload(upload)


class _TextUpload(io.TextIOWrapper):
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            abandon(self.buffer)
        self.close()


class _BinaryUpload(io.BufferedWriter):
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            abandon(self.raw)
        self.close()
