"""Snapshots as zip files, which is how code reaches and leaves the API server."""

import io
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.listing.limits import check_sizes, limits_of
from rayflow.bundles.snapshots.manifests import Snapshot, SnapshotWriter, read_content, read_manifest
from rayflow.model.bundles import BundleOptions, SnapshotLimits
from rayflow.model.errors import InvalidError
from rayflow.settings import Settings, project_folders
from rayflow.storage.files import Storage

UTF8_FLAG = 0x800
DEEPEST_PATH = 64
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def zipped(files: Mapping[str, Path | bytes], uncompressed: Mapping[str, bytes] | None = None) -> bytes:
    with zipfile.ZipFile(
        buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, content in files.items():
            if isinstance(content, Path):
                archive.write(content, name)
            else:
                archive.writestr(name, content)
        for name, content in (uncompressed or {}).items():
            archive.writestr(name, content, zipfile.ZIP_STORED)
    return buffer.getvalue()


def whole_listing(settings: Settings, folders: Mapping[str, Path]) -> dict[str, Path]:
    """Return the files of some folders, or an error if any would be left out that nobody asked to leave out."""
    listing = list_folders(settings, folders)
    listing.require_complete()
    return {name: Path(path) for name, (path, _) in listing.files.items()}


def export(storage: Storage, snapshot_id: str) -> Iterator[bytes]:
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, entry in read_manifest(storage, snapshot_id).items():
                archive.writestr(name, read_content(storage, entry.digest))
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")


def store(settings: Settings, storage: Storage, content: IO[bytes], options: BundleOptions) -> Snapshot:
    """Store an uploaded zip as a snapshot.

    With a dags folder at its top, the zip is a project. Otherwise it is itself the DAG folder.
    """
    with tempfile.TemporaryDirectory(prefix="rayflow-upload-") as scratch:
        top = Path(scratch, "upload")
        extract(content, top, limits_of(settings))
        listing = list_folders(settings, project_folders(top / "dags" if (top / "dags").is_dir() else top))
        listing.require_complete()
        if not any(name.endswith(".py") for name in listing.files):
            raise InvalidError("The zip has no Python file")
        return SnapshotWriter(storage, options).write(listing)


def extract(content: IO[bytes], top: Path, limits: SnapshotLimits) -> None:
    try:
        with zipfile.ZipFile(content) as archive:
            members = {_path_of(one): one for one in archive.infolist() if not one.filename.endswith(("/", "\\"))}
            check_sizes("The zip", {str(path): member.file_size for path, member in members.items()}, limits)
            for path, member in members.items():
                (top / path).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as file:
                    (top / path).write_bytes(file.read(member.file_size + 1))
                (top / path).chmod(0o600 | member.external_attr >> 16 & stat.S_IXUSR)
    except UNREADABLE as error:
        raise InvalidError(f"The upload is not a zip file that can be unpacked: {error}") from None


def _path_of(member: zipfile.ZipInfo) -> PurePosixPath:
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 and does not say so.
            name = name.encode("cp437").decode()
    path = PurePosixPath(name)
    if PureWindowsPath(name).anchor or ".." in path.parts or stat.S_ISLNK(member.external_attr >> 16):
        raise InvalidError(f"The path {name!r} in the zip leaves the bundle, or is a link")
    if len(path.parts) > DEEPEST_PATH:
        raise InvalidError(f"A path in the zip is more than {DEEPEST_PATH} folders deep")
    return path
