"""Copying the output of running attempts to storage, so that it can be followed and outlives its node."""

import logging
import math
from dataclasses import dataclass
from time import monotonic

from rayflow.storage import logs
from rayflow.storage.files import Storage
from rayflow.worker.folders import NodeFolder, WorkerFolder
from rayflow.worker.journal import read_journal
from rayflow.worker.reporting.output import (
    CHUNK_BYTES,
    describe_limit,
    kept_sizes,
    mask_bytes,
    recorded_secrets,
    whole_lines,
)

log = logging.getLogger(__name__)

SHIPPING_SECONDS = 0.5
# GCS takes one write a second to the same object, and every store bills by the request.
REMOTE_SHIPPING_SECONDS = 1
# Each attempt gets this much in a round, so that one which floods its log holds up no other's.
LARGEST_PART = CHUNK_BYTES


@dataclass
class Cursor:
    attempt_id: int
    log: logs.GrowingLog
    read: int = 0
    shipped_at: float = -math.inf
    # It has shipped all that is kept of a long log's beginning.
    is_at_limit: bool = False


class LogShipper:
    def __init__(self, node: NodeFolder, storage: Storage) -> None:
        self._node = node
        self._storage = storage
        self._cursors: dict[str, Cursor] = {}

    def ship(self) -> None:
        workers = {folder.id: folder for folder in self._node.all_workers()}

        def ship_one(worker_id: str) -> None:
            try:
                self._ship(worker_id, workers.get(worker_id))
            except FileNotFoundError:
                pass  # The worker is just starting, or was just released.
            except Exception as error:
                log.warning("Cannot ship the log of worker %s: %s", worker_id, error)

        # Asking the storage anything would import its client, which a node whose attempts print nothing never needs.
        worker_ids = list(workers.keys() | self._cursors.keys())
        if len(self._cursors) > 1:
            self._storage.each(ship_one, worker_ids)
        else:
            for worker_id in worker_ids:
                ship_one(worker_id)

    def _ship(self, worker_id: str, folder: WorkerFolder | None) -> None:
        attempt_id = _printing_attempt(folder) if folder else None
        cursor = self._cursors.get(worker_id)
        if cursor and cursor.attempt_id != attempt_id:
            logs.retire_segments(self._storage, cursor.attempt_id)
            del self._cursors[worker_id]
        if folder is None or attempt_id is None:
            return
        cursor = self._cursors.setdefault(worker_id, Cursor(attempt_id, logs.GrowingLog(self._storage, attempt_id)))
        if cursor.is_at_limit:
            return
        left = kept_sizes()[0] - cursor.read
        with folder.output.open("rb") as file:
            file.seek(cursor.read)
            data = file.read(min(LARGEST_PART, left))
        is_recent = monotonic() < cursor.shipped_at + REMOTE_SHIPPING_SECONDS
        if is_recent and len(data) < logs.SEGMENT_BYTES and not self._storage.local_path(""):
            return
        is_at_limit = len(data) == left
        if is_at_limit:
            data = whole_lines(data) + f"{describe_limit()}. Its end follows when the attempt has ended.\n".encode()
        else:
            data = whole_lines(data) or (data if len(data) == LARGEST_PART else b"")
        masker = recorded_secrets(folder)
        # By now the files could hold the next attempt's output and secrets.
        if data and _printing_attempt(folder) == attempt_id:
            cursor.shipped_at = monotonic()
            cursor.log.append(mask_bytes(data, masker))
            cursor.read += len(data)
            cursor.is_at_limit = is_at_limit


def _printing_attempt(folder: WorkerFolder) -> int | None:
    running = read_journal(folder).running if folder.output.stat().st_size else None
    return running.attempt_id if running else None
