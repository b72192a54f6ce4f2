"""Sending a snapshot by its manifest, with only those of its files that the server lacks."""

import re
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import IO

import msgspec

from rayflow.bundles.listing.limits import check_sizes
from rayflow.bundles.projects import LocalFile
from rayflow.bundles.snapshots.archives import DEEPEST_PATH, UNREADABLE, zipped
from rayflow.bundles.snapshots.manifests import (
    CONTENTS,
    Entry,
    Manifest,
    digest_of,
    folders_of,
    lacking,
    pin_snapshot,
    read_manifest,
    write_contents,
    write_manifest,
)
from rayflow.model.bundles import MANIFEST_FILE, SnapshotLimits, SnapshotReply
from rayflow.model.errors import InvalidError, NotFoundError, TooLargeError
from rayflow.storage.files import Storage

# For each file, in bytes. Names are seldom a tenth as long.
MANIFEST_ROOM = 1024
_DIGESTS = re.compile(r"[0-9a-f]*")
_BAD_NAME = re.compile(r"/(?:\.{0,2}/|[^/]{256})|\0")

# Each file's digest, whether it is executable, and its size.
Offer = dict[str, tuple[str, bool, int]]


def offer(files: Mapping[str, LocalFile], digests: Collection[str]) -> bytes:
    """Make a zip of the manifest, and of the files that have these digests."""
    listed = {name: (entry.digest, entry.executable, size) for name, (entry, size, _) in files.items()}
    sent = {file.entry.digest: file for file in files.values() if file.entry.digest in digests}
    contents = {digest: file.read() for digest, file in sent.items()}
    return zipped(contents, uncompressed={MANIFEST_FILE: msgspec.json.encode(listed)})


def accept(storage: Storage, content: IO[bytes], base: str | None, limits: SnapshotLimits) -> SnapshotReply:
    """Store what `offer` made. `base` is a snapshot that may have most of the same files."""
    try:
        with zipfile.ZipFile(content) as archive:
            members = {member.filename: member.file_size for member in archive.infolist()}
            if members.pop(MANIFEST_FILE, 0) > MANIFEST_ROOM * limits.files:
                raise TooLargeError(f"The manifest lists more than [dag_processor] max_snapshot_files, {limits.files}")
            listed = msgspec.json.decode(archive.read(MANIFEST_FILE), type=Offer)
            check_sizes("The snapshot", {name: size for name, (_, _, size) in listed.items()}, limits)
            files = {name: Entry(digest, executable) for name, (digest, executable, _) in sorted(listed.items())}
            _check_manifest(files)
            sizes = {digest: size for digest, _, size in listed.values()}
            if strays := members.items() - sizes.items():
                raise InvalidError(f"The manifest lists no file like {min(strays)[0]!r:.80}")
            contents = {digest: archive.read(digest) for digest in members}
    except (*UNREADABLE, KeyError, msgspec.DecodeError) as error:
        raise InvalidError(f"The upload is not a zip with a {MANIFEST_FILE} that can be read: {error}") from None
    if wrong := [digest for digest in contents if digest_of(contents[digest]) != digest]:
        raise InvalidError(f"The file {wrong[0]} of the upload does not have that digest")
    pin_snapshot(storage, files)
    stored = _digests_of(storage, base)
    storage.write_all(CONTENTS, {digest: contents[digest] for digest in contents.keys() - stored})
    if absent := lacking(storage, sizes.keys() - contents.keys() - stored):
        return SnapshotReply(None, absent)
    return SnapshotReply(write_manifest(storage, files), [])


def store(storage: Storage, files: Mapping[str, LocalFile]) -> str:
    """Store a snapshot from a process that has the storage itself, and return its id."""
    sources = {file.entry.digest: file for file in files.values()}
    pin_snapshot(storage, manifest := {name: files[name].entry for name in sorted(files)})
    write_contents(storage, sources, lambda digest: sources[digest].read())
    return write_manifest(storage, manifest)


def _check_manifest(files: Manifest) -> None:
    """Refuse a manifest with bad digests or names, since its names become paths on every node."""
    digests = [entry.digest for entry in files.values()]
    if {*map(len, digests)} - {32} or not _DIGESTS.fullmatch("".join(digests)):
        raise InvalidError("A digest in the manifest is not 32 hexadecimal digits")
    for name in files:
        if _BAD_NAME.search(f"/{name}/") or name.count("/") >= DEEPEST_PATH:
            raise InvalidError(f"{name!r:.200} cannot be the path of a file in a snapshot")
    if both := files.keys() & folders_of(files):
        raise InvalidError(f"The manifest has {min(both)!r:.200} both as a file and as a folder")


def _digests_of(storage: Storage, snapshot_id: str | None) -> set[str]:
    with suppress(NotFoundError):
        return {entry.digest for entry in read_manifest(storage, snapshot_id).values()} if snapshot_id else set()
    return set()
