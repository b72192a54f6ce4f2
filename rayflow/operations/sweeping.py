"""Removing the files in storage that nothing refers to."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec

from rayflow.bundles.snapshots import Manifest
from rayflow.model.errors import ConflictError
from rayflow.model.tags import STORED_FILE, STORED_NAME
from rayflow.operations.vault import Vault
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.store import pruning
from rayflow.store.database import Database
from rayflow.store.installation import get_installation

# A file is written before the row that refers to it.
GRACE = timedelta(hours=1)
OWNERS = "installations"
_LOG = re.compile(r"logs/(?:running|\d+)/(\d{1,18})\b")
_CHECKPOINT = re.compile(r"checkpoints/(\d{1,18})/")
_STORED_JSON = re.compile(rf"stored_json\W+value\W+({STORED_NAME.pattern})")


@dataclass
class Swept:
    folder: str
    files: int = 0
    bytes: int = 0


def claim_storage(database: Database, settings: Settings) -> None:
    """So that an installation which shares the root does not take these files for orphans."""
    with database.read() as conn:
        name = get_installation(conn).name
    with suppress(OSError):  # Taking a snapshot will fail too, and say why.
        Storage(settings.storage_url).write(f"{OWNERS}/{name}", [b""])


class Sweeper:
    def __init__(self, database: Database, settings: Settings, *, dry_run: bool) -> None:
        self._database, self._dry_run = database, dry_run
        self._storage, self._vault = Storage(settings.storage_url), Vault(database, settings)
        with database.read() as conn:
            others = self._storage.sizes(OWNERS).keys() - {get_installation(conn).name}
            self._busy_since = pruning.oldest_unfinished_attempt(conn)
        if others:
            raise ConflictError(
                f"No file was removed, since another installation also uses {self._storage.url}. "
                f"If it is gone, remove {OWNERS}/{min(others)} there."
            )
        self._young_from = (self._busy_since or datetime.now(UTC)) - GRACE

    def sweep(self, cache_before: datetime) -> list[Swept]:
        """Cache entries go by their age, since nothing ever refers to them."""
        entries = self._storage.files_under("cache")
        expired = {name: entries[name] for name in entries if self._is_older(name, min(cache_before, self._young_from))}
        # A running attempt may just have found any entry, and be about to refer to its values.
        in_use = self._values_in_use(entries if self._busy_since else entries.keys() - expired.keys())
        return [
            self._remove("cache", expired, ()),
            self._values(in_use),
            self._by_owner("logs", _LOG, "attempt"),
            self._by_owner("checkpoints", _CHECKPOINT, "dag_run"),
            *self._code(),
        ]

    def _values(self, in_use: set[str]) -> Swept:
        files = self._storage.files_under("values")
        kept = (name for name in files if (found := STORED_FILE.fullmatch(name)) and found[1] in in_use)
        return self._remove("values", files, kept)

    def _values_in_use(self, cache_entries: Iterable[str]) -> set[str]:
        with self._database.read() as conn:
            texts = [*pruning.texts_with_references(conn), *map(self._vault.decrypt, pruning.trigger_arguments(conn))]
        texts += self._texts(cache_entries)
        in_use = {name for text in texts for name in STORED_NAME.findall(text)}
        long_ones = self._texts({name for text in texts for name in _STORED_JSON.findall(text)})
        return in_use.union(name for text in long_ones for name in STORED_NAME.findall(text))

    def _by_owner(self, folder: str, pattern: re.Pattern[str], table: str) -> Swept:
        files = self._storage.files_under(folder)
        owners = {name: int(found[1]) for name in files if (found := pattern.match(name))}
        with self._database.read() as conn:
            alive = pruning.existing(conn, table, set(owners.values()))
        return self._remove(folder, files, (name for name in files if name not in owners or owners[name] in alive))

    def _code(self) -> Iterator[Swept]:
        contents, manifests = self._storage.files_under("code/files"), self._storage.files_under("code/snapshots")
        with self._database.read() as conn:
            in_use = {f"code/snapshots/{snapshot_id}.json" for snapshot_id in pruning.snapshots_in_use(conn)}
        yield self._remove("code/snapshots", manifests, in_use)
        # Listed again, since a new snapshot may have taken up an old file meanwhile.
        left = (name for name in self._storage.files_under("code/snapshots") if name.endswith(".json"))
        kept = self._texts(name for name in left if name in in_use or not self._is_older(name, self._young_from))
        files = (entry for text in kept for entry in msgspec.json.decode(text, type=Manifest).values())
        yield self._remove("code/files", contents, (f"code/files/{entry.digest}" for entry in files))

    def _texts(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            with suppress(FileNotFoundError):
                yield self._storage.read(name).decode(errors="replace")

    def _is_older(self, name: str, moment: datetime) -> bool:
        with suppress(FileNotFoundError):
            return self._storage.modified(name) < moment
        return False

    def _remove(self, folder: str, sizes: dict[str, int], but: Iterable[str]) -> Swept:
        swept = Swept(folder)
        for name in sizes.keys() - set(but):
            if self._is_older(name, self._young_from):
                swept.files, swept.bytes = swept.files + 1, swept.bytes + sizes[name]
                if not self._dry_run:
                    self._storage.remove(name)
        return swept
