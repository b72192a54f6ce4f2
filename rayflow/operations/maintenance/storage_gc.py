"""Removing the files in storage that nothing refers to."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice

import msgspec

from rayflow.bundles.snapshots.manifests import Manifest, content_name, manifest_name
from rayflow.model.errors import ConflictError, UnavailableError
from rayflow.model.records import ARTIFACTS
from rayflow.model.value_tags import STORED_FILE, STORED_NAME
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import Settings
from rayflow.storage import pins
from rayflow.storage.files import Storage
from rayflow.store import retention
from rayflow.store.db.database import Database
from rayflow.store.db.installation import get_installation

# A file is written before the row that refers to it.
GRACE = timedelta(hours=1)
OWNERS = "installations"
FILES_PER_NOTICE = 500
_LOG = re.compile(r"logs/(?:running|\d+)/(\d{1,18})\b")
_CHECKPOINT = re.compile(r"checkpoints/(\d{1,18})/")
_ARTIFACT = re.compile(rf"{ARTIFACTS}/(\d{{1,18}})/")
_STORED_JSON = re.compile(rf"(?:stored_json|spilled)\W+value\W+({STORED_NAME.pattern})")


@dataclass
class Collected:
    folder: str
    files: int = 0
    bytes: int = 0


def _pinned_as(name: str) -> str:
    """Return the name under which a file is pinned. The parts of a pack go by the pack's name."""
    return found[1] if (found := STORED_FILE.fullmatch(name)) else name


def claim_storage(database: Database, settings: Settings) -> None:
    """Mark the storage root as used, so that an installation which shares it does not take our files for orphans."""
    with database.read() as conn:
        name = get_installation(conn).name
    with suppress(OSError, UnavailableError):  # Taking a snapshot will fail too, and say why.
        Storage(settings.storage_url).write(f"{OWNERS}/{name}", [b""])


class StorageCollector:
    """Finds the files in storage that no row refers to, and removes them unless they are new or pinned."""

    def __init__(self, database: Database, settings: Settings, *, dry_run: bool) -> None:
        self._database, self._dry_run = database, dry_run
        self._storage, self._secrets_store = Storage(settings.storage_url), SecretsStore(database, settings)
        with database.read() as conn:
            others = self._storage.sizes(OWNERS).keys() - {get_installation(conn).name}
            busy_since = retention.oldest_unfinished_attempt(conn)
        if others:
            raise ConflictError(
                f"No file was removed, since another installation also uses {self._storage.url}. "
                f"If it is gone, remove {OWNERS}/{min(others)} there."
            )
        self._young_from = (busy_since or datetime.now(UTC)) - GRACE
        self._pins_read: set[str] = set()
        self._pinned: set[str] = set()
        # In a dry run, those that would have been.
        self._removed: set[str] = set()

    def collect(self, cache_before: datetime | None) -> list[Collected]:
        """Remove the unused files of each folder.

        Nothing ever refers to a cache entry, so those from before `cache_before` go. With None, all stay.
        """
        entries = self._storage.files_under("cache")
        before = cache_before and min(cache_before, self._young_from)
        expired = {name: entries[name] for name in entries if before and self._is_older(name, before)}
        in_use = self._values_in_use(entries.keys() - expired.keys())
        for folder in (pins.PINS, pins.NOTICES):
            self._remove(folder, self._storage.files_under(folder), ())
        return [
            self._remove("cache", expired, ()),
            self._values(in_use),
            self._by_owner("logs", _LOG, "attempt"),
            self._by_owner("checkpoints", _CHECKPOINT, "dag_run"),
            self._by_owner(ARTIFACTS, _ARTIFACT, "attempt"),
            *self._code(),
        ]

    def _values(self, in_use: set[str]) -> Collected:
        files = self._storage.files_under("values")
        return self._remove("values", files, (name for name in files if _pinned_as(name) in in_use))

    def _values_in_use(self, cache_entries: Iterable[str]) -> set[str]:
        with self._database.read() as conn:
            texts = [
                *retention.texts_with_references(conn),
                *map(self._secrets_store.decrypt, retention.trigger_arguments(conn)),
            ]
        texts += self._texts(cache_entries)
        in_use, followed = set[str](), set[str]()
        # A text in storage may refer to further ones.
        while texts:
            in_use.update(name for text in texts for name in STORED_NAME.findall(text))
            new = {name for text in texts for name in _STORED_JSON.findall(text)} - followed
            followed |= new
            texts = list(self._texts(new))
        return in_use

    def _by_owner(self, folder: str, pattern: re.Pattern[str], table: str) -> Collected:
        files = self._storage.files_under(folder)
        owners = {name: int(found[1]) for name in files if (found := pattern.match(name))}
        with self._database.read() as conn:
            alive = retention.existing(conn, table, set(owners.values()))
        needed = (name for name in files if name not in owners or owners[name] in alive)
        collected = self._remove(folder, files, needed)
        if not self._dry_run:
            self._remove_emptied(pattern, owners)
        return collected

    def _remove_emptied(self, pattern: re.Pattern[str], names: Iterable[str]) -> None:
        """Remove the folders of owners that have no file left, which every later listing would walk through."""
        is_emptied: dict[str, bool] = {}
        for name in names:
            if (found := pattern.match(name)) and name.startswith(f"{(own := found[0].rstrip('/'))}/"):
                is_emptied[own] = is_emptied.get(own, True) and name in self._removed
        for own in filter(is_emptied.get, is_emptied):
            if self._storage.local_path(own):
                self._storage.remove_folder(own)

    def _code(self) -> Iterator[Collected]:
        contents, manifests = self._storage.files_under("code/files"), self._storage.files_under("code/snapshots")
        with self._database.read() as conn:
            in_use = set(map(manifest_name, retention.snapshots_in_use(conn)))
        yield self._remove("code/snapshots", manifests, in_use)
        # A manifest that stays, for whatever reason, vouches for its files to those who build on it.
        left = (name for name in self._storage.files_under("code/snapshots") if name.endswith(".json"))
        kept = self._texts(name for name in left if name not in self._removed)
        files = (entry for text in kept for entry in msgspec.json.decode(text, type=Manifest).values())
        yield self._remove("code/files", contents, (content_name(entry.digest) for entry in files))

    def _texts(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            with suppress(FileNotFoundError):
                yield self._storage.read(name).decode(errors="replace")

    def _is_older(self, name: str, moment: datetime) -> bool:
        with suppress(FileNotFoundError):
            return self._storage.modified(name) < moment
        return False

    def _remove(self, folder: str, sizes: dict[str, int], but: Iterable[str]) -> Collected:
        # In order, so that a pack loses its first part before any other.
        unused = deque(name for name in sorted(sizes.keys() - set(but)) if self._is_older(name, self._young_from))
        if self._dry_run:
            self._read_new_pins()
            self._removed.update(name for name in unused if _pinned_as(name) not in self._pinned)
        while unused and not self._dry_run:
            self._remove_some(unused)
        removed = sizes.keys() & self._removed
        return Collected(folder, len(removed), sum(sizes[name] for name in removed))

    def _remove_some(self, unused: deque[str]) -> None:
        names = set(map(_pinned_as, islice(unused, FILES_PER_NOTICE)))
        with pins.notice_of_removal(self._storage, names) as is_in_force:
            self._read_new_pins()
            while unused and _pinned_as(unused[0]) in names and is_in_force():
                if _pinned_as(name := unused.popleft()) not in self._pinned:
                    self._storage.remove(name)
                    self._removed.add(name)

    def _read_new_pins(self) -> None:
        for name in {f"{pins.PINS}/{name}" for name in self._storage.sizes(pins.PINS)} - self._pins_read:
            self._pins_read.add(name)
            if not self._is_older(name, self._young_from):
                self._pinned.update(pins.read_pin(self._storage, name))
