"""Copying the output of running attempts to storage, so that it can be followed and outlives its node."""

import logging
from dataclasses import dataclass

from rayflow.storage import logs
from rayflow.storage.files import Storage
from rayflow.worker.folders import HostFolder, NodeFolder
from rayflow.worker.journal import read_journal
from rayflow.worker.output import CHUNK_BYTES, mask_bytes, recorded_secrets

log = logging.getLogger(__name__)

SHIPPING_SECONDS = 0.5
LARGEST_PART = 8 * CHUNK_BYTES


@dataclass
class Cursor:
    attempt_id: int
    read: int = 0
    written: int = 0


class LogShipper:
    def __init__(self, node: NodeFolder, storage: Storage) -> None:
        self._node = node
        self._storage = storage
        self._cursors: dict[str, Cursor] = {}

    def ship(self) -> None:
        hosts = {folder.id: folder for folder in self._node.all_hosts()}
        for host_id in hosts.keys() | self._cursors.keys():
            try:
                self._ship(host_id, hosts.get(host_id))
            except FileNotFoundError:
                pass  # The host is just starting, or was just released.
            except Exception as error:
                log.warning("Cannot ship the log of host %s: %s", host_id, error)

    def _ship(self, host_id: str, folder: HostFolder | None) -> None:
        attempt_id = _printing_attempt(folder) if folder else None
        cursor = self._cursors.get(host_id)
        if cursor and cursor.attempt_id != attempt_id:
            logs.retire_parts(self._storage, cursor.attempt_id)
            del self._cursors[host_id]
        if folder is None or attempt_id is None:
            return
        cursor = self._cursors.setdefault(host_id, Cursor(attempt_id))
        with folder.output.open("rb") as file:
            file.seek(cursor.read)
            data = file.read(LARGEST_PART)
        # Whole lines only, so that no secret is split. A progress bar ends its lines with a carriage return.
        if len(data) < LARGEST_PART:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        masker = recorded_secrets(folder)
        # By now the files could hold the next attempt's output and secrets.
        if data and _printing_attempt(folder) == attempt_id:
            masked = mask_bytes(data, masker)
            logs.write_part(self._storage, attempt_id, cursor.written, masked)
            cursor.read += len(data)
            cursor.written += len(masked)


def _printing_attempt(folder: HostFolder) -> int | None:
    running = read_journal(folder).running if folder.output.stat().st_size else None
    return running.attempt_id if running else None
