"""`File` and `Dir`: data elsewhere, by its fsspec URL, which a task can use as a local path."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, ClassVar, cast
from urllib.parse import urlsplit

from rayflow.model.errors import InvalidError
from rayflow.sdk import read_notes
from rayflow.sdk.placeholders import Resolvable
from rayflow.sdk.runtime import running, task_runtime

if TYPE_CHECKING:
    from rayflow.sdk.files.downloads import Remote

LOCAL = "file://"


class Data:
    """The base of `File` and `Dir`. It holds only a URL and a connection's id, so it can be stored and shown."""

    is_folder: ClassVar[bool]
    template_fields = ("url",)

    def __init__(self, url: Any, conn_id: str | None = None) -> None:
        """`url` may be a local path, an `ObjectStoragePath` and, in a DAG, a template, a param or a task's output."""
        self.conn_id = conn_id
        self.url = url
        # `dag.test()` stores only the paths that a task gave as relative ones.
        is_relative = isinstance(url, str | Path) and not str(url).startswith(("/", "~", LOCAL))
        self._was_relative = is_relative and bool(running)

    @property
    def url(self) -> str:
        return cast(str, self._url)

    @url.setter
    def url(self, given: Any) -> None:
        if isinstance(given, Resolvable) or (isinstance(given, str) and given.startswith(("{{", "{%"))):
            self._url: str | Resolvable = given
        else:
            self._url, conn_id = _normalized(given)
            self.conn_id = self.conn_id or conn_id

    @property
    def name(self) -> str:
        path = self.url.partition("::")[0].partition("://")[2]
        name = PurePosixPath(path.partition("?")[0] if self.url.startswith("http") else path).name
        return name if name not in ("", "..") else "data"

    @property
    def local_path(self) -> Path | None:
        """What a `file://` URL names."""
        is_local = isinstance(self._url, str) and self._url.startswith(LOCAL)
        return Path(self.url.removeprefix(LOCAL)) if is_local else None

    def _path_to_store(self) -> Path | None:
        if (path := self.local_path) and self._was_relative and path.is_relative_to(Path.cwd()):
            return path.relative_to(Path.cwd())
        return path

    def download(self) -> Path:
        """Return this attempt's own copy, which the first call makes. Outside an attempt, a copy of the present
        contents.
        """
        from rayflow.sdk.files.local_copies import current_copies

        if (path := self.local_path) and (not running or self._is_attempts_own()):
            return path
        self._note_read()
        copies, source = current_copies(), (self._identity(), None if running else self.version())
        with copies.lock(source):
            if not (source in copies.paths and copies.paths[source].exists()):
                with copies.new_copy(source, self.name) as top:
                    self._remote().copy_to(top, copies)
            return copies.paths[source]

    def version(self) -> str:
        """Return a stamp of the present contents, without downloading them. If the store has none, it is always new."""
        if not ((top := self.local_path) and self._is_attempts_own()):
            return self._remote().version()
        # Such a file's times are those of this attempt, and say nothing about its contents.
        files, folders = self._remote().listing()
        digest = hashlib.sha256(ascii((list(files), folders)).encode())
        for name in files:
            with (top / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]

    def __fspath__(self) -> str:
        return str(self.download())

    def __str__(self) -> str:
        """Return the URL or, in a task, the local path: Transformers and other libraries call `str` on paths."""
        if running and self._has_url():
            with suppress(FileNotFoundError):  # It may be yet to be written.
                return os.fspath(self)
        return str(self._url)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url!r}{f', conn_id={self.conn_id!r}' if self.conn_id else ''})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[bool, str, str | None]:
        return self.is_folder, self.url, self.conn_id

    def _note_read(self) -> None:
        """Tell the cache of a read. It sees by itself what is read in the attempt's own folders."""
        if running and not self._is_attempts_own():
            read_notes.note(read_notes.Kind.DATA, json.dumps(self._identity()))

    def _has_url(self) -> bool:
        return isinstance(self._url, str) and "://" in self._url

    def _is_attempts_own(self) -> bool:
        from rayflow.sdk.files.pack_writer import attempt_folders

        if not (running and (path := self.local_path)):
            return False
        return any(map(path.resolve().is_relative_to, attempt_folders(task_runtime())))

    def _remote(self) -> "Remote":
        from rayflow.sdk.files.downloads import Remote

        if not self._has_url():
            raise InvalidError(f"{self!r} has no URL yet. It gets one when it is an argument of a running task.")
        return Remote(self.url, self.conn_id, is_folder=self.is_folder)


class File(Data):
    is_folder = False

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        """Stream from or to where the file is, with no local copy. The options are those of fsspec's `open`."""
        from rayflow.sdk.files.streaming import open_stream

        remote = self._remote()
        if "r" in mode:
            self._note_read()
        return open_stream(remote, mode, options)


class Dir(Data):
    is_folder = True

    def file(self, name: str) -> File:
        """One of its files, which can be fetched without the rest."""
        first, separator, rest = self.url.partition("::")
        return File(f"{first if first.endswith('/') else first + '/'}{name}{separator}{rest}", self.conn_id)

    def files(self) -> list[File]:
        """List its files at any depth, in order of name."""
        self._note_read()
        return [self.file(name) for name in self._remote().listing().files]

    def open(self, name: str, mode: str = "r", **options: Any) -> IO[Any]:
        """Stream one of its files."""
        return self.file(name).open(mode, **options)


def _normalized(given: Any) -> tuple[str, str | None]:
    """Return an absolute URL, and the connection that was named with it."""
    conn_id = getattr(given, "conn_id", None)
    if isinstance(given, Data):
        return given.url, conn_id
    if not (isinstance(given, str | os.PathLike) or hasattr(given, "protocol")) or not str(given):
        raise TypeError(f"File and Dir take a URL or a path, not {given!r:.80}")
    if getattr(given, "_options", None) or (not conn_id and getattr(given, "storage_options", None)):
        raise InvalidError(f"File and Dir keep no options, and {given} has some. Put them in a connection.")
    url = str(given) if hasattr(given, "protocol") else os.fsdecode(given)
    if url.startswith(LOCAL) or "://" not in url:
        return f"{LOCAL}{Path(url.removeprefix(LOCAL)).expanduser().absolute()}", None
    for link in url.split("::"):
        if (parts := urlsplit(link)).password is not None:
            raise InvalidError(
                f"The URL of a File or a Dir is stored and shown, so this one for {parts.hostname} cannot hold a "
                "password. Put that in a connection, and name it with conn_id."
            )
    if (parts := urlsplit(url)).username:
        from rayflow.sdk.files.object_storage import NAMING_A_CONNECTION

        if parts.scheme in NAMING_A_CONNECTION:
            return url.replace(f"{parts.username}@", "", 1), parts.username
    return url, conn_id
