"""An attempt's output: captured at the file descriptors, masked, and then kept as its log."""

import ctypes
import faulthandler
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO

from rayflow.model.masking import Masker, looks_random, secrets_in
from rayflow.settings import settings
from rayflow.storage import logs
from rayflow.storage.files import Storage
from rayflow.worker.folders import NodeFolder, WorkerFolder

# A log up to this size goes into its attempt's row, which costs far less than a file.
LARGEST_INLINE = 8 * 1024
CHUNK_BYTES = 1024 * 1024
SHORTEST_IN_ENVIRONMENT = 8
STDOUT, STDERR = 1, 2
# Those of the clients that Rayflow itself uses in an attempt. Two of them log every request.
CHATTY_LOGGERS = ("httpx", "azure.core.pipeline.policies.http_logging_policy", "gcsfs")

# FALLOC_FL_PUNCH_HOLE, which needs FALLOC_FL_KEEP_SIZE.
PUNCH_HOLE = 3

_libc = ctypes.CDLL(None)
_flush_c_streams = _libc.fflush


def storable(text: str) -> str:
    """Replace what Postgres cannot store: NUL, and lone surrogates."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def prepare_streams() -> None:
    """Give a template the streams and the logging that its attempts start with."""
    # Line by line, so that a killed attempt loses nothing. It serves as both streams, to keep their order.
    sys.stdout = sys.stderr = open(STDOUT, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    formatter = logging.Formatter("[%(asctime)s.%(msecs)03dZ] %(levelname)s - %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.INFO, force=True)
    for chatty in CHATTY_LOGGERS:
        logging.getLogger(chatty).setLevel(logging.WARNING)
    faulthandler.enable(STDERR)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105  The attempt may have closed or replaced it.
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass
    _flush_c_streams(None)


class Capture:
    """A worker's output file, which holds whatever the running attempt's Python, C code and child processes write."""

    def __init__(self, folder: WorkerFolder) -> None:
        self._folder = folder
        self._file = os.open(folder.output, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def redirect(self) -> None:
        os.dup2(self._file, STDOUT)
        os.dup2(self._file, STDERR)

    def write(self, text: str) -> None:
        os.write(self._file, text.encode())

    def has_output(self) -> bool:
        return os.lseek(self._file, 0, os.SEEK_END) > 0

    def take(self) -> bytes:
        data = self._folder.output.read_bytes()
        self.clear()
        return data

    def short_log(self, masker: Masker) -> str | None:
        """The masked log, if it is short. The file is not opened again: on ext4, closing a truncated one syncs it."""
        data = os.pread(self._file, LARGEST_INLINE + 1, 0)
        return storable(mask_bytes(data, masker).decode()) if len(data) <= LARGEST_INLINE else None

    def publish(self, attempt_id: int, masker: Masker, storage: Storage) -> str | None:
        """Return the log or write it to storage, as `publish_log` does."""
        log = self.short_log(masker)
        return publish_log(self._folder, attempt_id, masker, storage) if log is None else log

    def clear(self) -> None:
        if self.has_output():
            os.ftruncate(self._file, 0)


def record_secret(folder: WorkerFolder, secret: str) -> None:
    with folder.secrets.open("a") as file:
        file.write(json.dumps(secret) + "\n")


def recorded_secrets(folder: WorkerFolder) -> Masker:
    masker = Masker()
    with suppress(FileNotFoundError):
        for line in folder.secrets.read_text().split("\n")[:-1]:
            masker.add(json.loads(line))
    return masker


def secrets_of_environment() -> set[str]:
    """The secrets in this process's variables. One with a sensitive name often holds only a path or a host."""
    found = set[str]()
    for name, value in os.environ.items():
        is_place = value.startswith("/") or "proxy" in name.lower()
        found |= secrets_in(value, None if is_place else name)
    return {secret for secret in found if len(secret) >= SHORTEST_IN_ENVIRONMENT}


def secrets_of_run(variables: Mapping[str, str]) -> set[str]:
    """The secrets in a run's `env=`, where people pass keys under any name, and also settings such as `DEVICE=cuda`."""
    told = (secret for name, value in variables.items() for secret in secrets_in(value, name))
    return {*told, *filter(looks_random, variables.values())}


def mask_bytes(data: bytes, masker: Masker) -> bytes:
    return masker.mask(data.decode(errors="replace")).encode(errors="replace")


def publish_log(folder: WorkerFolder, attempt_id: int, masker: Masker, storage: Storage) -> str | None:
    """Return an ended attempt's log if it is short. Otherwise write it to storage and return None."""
    with folder.output.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > LARGEST_INLINE:
            try:
                logs.write_whole(
                    storage, attempt_id, lambda: (mask_bytes(chunk, masker) for chunk in _kept_parts(file, size))
                )
                return None
            except Exception as error:
                # A full or unreachable storage must not change the attempt's outcome.
                file.seek(size - LARGEST_INLINE)
                file.readline()
                tail = mask_bytes(file.read(LARGEST_INLINE), masker).decode()
                return storable(f"Only the end of this log was kept, since storage failed: {error}\n{tail}")
        return storable(mask_bytes(file.read(), masker).decode())


def kept_sizes() -> tuple[int, int]:
    """How many bytes are kept of the beginning of a log that is too long, and how many of its end."""
    limit = settings().core.max_log_mib << 20
    return limit - limit // 10, limit // 10


def describe_limit() -> str:
    return f"The log has reached [core] max_log_mib, {settings().core.max_log_mib} MiB"


def whole_lines(data: bytes) -> bytes:
    """Cut at the end of a line, so that no secret is split. A progress bar ends its lines with a carriage return."""
    return data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]


def _kept_parts(file: IO[bytes], size: int) -> Iterator[bytes]:
    head, tail = kept_sizes()
    file.seek(0)
    if size <= head + tail:
        yield from _chunks(file, size)
        return
    for chunk in _chunks(file, head):
        yield chunk if file.tell() < head else whole_lines(chunk)
    file.seek(size - tail)
    # The rest of a line could be the rest of a secret.
    while chunk := file.read(LARGEST_INLINE):
        if line_end := re.search(rb"[\r\n]", chunk):
            file.seek(line_end.end() - len(chunk), os.SEEK_CUR)
            break
    yield f"{describe_limit()}, so about {file.tell() - head:,} bytes are left out here.\n".encode()
    yield from _chunks(file, size)


def _chunks(file: IO[bytes], end: int) -> Iterator[bytes]:
    """Read in chunks that end where lines do, so that no secret is split between two."""
    while chunk := file.read(min(CHUNK_BYTES, end - file.tell())):
        yield chunk + file.readline(min(CHUNK_BYTES, end - file.tell()))


def trim_outputs(node: NodeFolder) -> None:
    """Free the disk of what will be left out of the running attempts' logs."""
    head, tail = kept_sizes()
    for folder in node.all_workers():
        with suppress(FileNotFoundError):
            if (excess := folder.output.stat().st_size - head - tail) > 0:
                _free(folder, head, excess)


def _free(folder: WorkerFolder, start: int, length: int) -> None:
    """Punch a hole in a file. Every other byte keeps its place, so neither the attempt nor any reader has to know."""
    with folder.output.open("ab", buffering=0) as file:
        if _libc.fallocate(file.fileno(), PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(length)):
            # The file system has no holes.
            file.truncate(start)
            file.write(f"\n{describe_limit()}, so a part is left out here.\n".encode())
