"""Asking Linux which files of a folder are opened, by whatever code and in whatever process."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

IN_OPEN, IN_Q_OVERFLOW, IN_ISDIR = 0x20, 0x4000, 0x40000000
# A watch, a mask, a cookie and the length of the name that follows.
EVENT = struct.Struct("iIII")

# Closing the last descriptor of an inotify instance takes about 10 ms, so a process may keep one for its attempts.
_kept: int | None = None


def keep_instance() -> None:
    global _kept
    if _kept is None and (descriptor := _new_instance()) >= 0:
        _kept = descriptor


def has_instance() -> bool:
    return _kept is not None


def release_instance() -> None:
    """Close the kept instance, of which each user may have only so many."""
    global _kept
    if _kept is not None:
        with suppress(OSError):
            os.close(_kept)
        _kept = None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _new_instance() -> int:
    return int(_libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) if hasattr(_libc(), "inotify_init1") else -1


class OpenedFiles:
    def __init__(self, root: str, folders: Iterable[str]) -> None:
        """Watch these folders. They are named by their paths from the root, as is all that is opened."""
        self.opened: dict[str, None] = {}
        # False if some may be missing: the system has no inotify, or one of its limits was reached.
        self.is_complete = False
        self._folders: dict[int, str] = {}
        self._pid = os.getpid()
        self._descriptor = _new_instance() if _kept is None else _kept
        if self._descriptor < 0:
            return
        with suppress(OSError):  # An earlier attempt's events.
            while os.read(self._descriptor, 2**16):
                pass
        for folder in folders:
            if (watch := _libc().inotify_add_watch(self._descriptor, os.fsencode(f"{root}/{folder}"), IN_OPEN)) < 0:
                return
            self._folders[watch] = folder
        self.is_complete = True

    def collect(self) -> None:
        """Take the waiting events, of which the kernel queues only so many."""
        while self.is_complete:
            try:
                events = os.read(self._descriptor, 2**16)
            except BlockingIOError:
                return
            except OSError:  # The task has closed the descriptor.
                self.is_complete, self._descriptor = False, -1
                return
            self._take(events)

    def close(self) -> None:
        if self._descriptor < 0 or os.getpid() != self._pid:
            return
        if self._descriptor != _kept:
            os.close(self._descriptor)
            return
        for watch in self._folders:
            _libc().inotify_rm_watch(self._descriptor, watch)

    def _take(self, events: bytes) -> None:
        position = 0
        while position < len(events):
            watch, mask, _, length = EVENT.unpack_from(events, position)
            position += EVENT.size + length
            name = os.fsdecode(events[position - length : position].rstrip(b"\0"))
            if mask & IN_Q_OVERFLOW:
                self.is_complete = False
            # A folder's own watch reports it too.
            elif mask & IN_OPEN and watch in self._folders and not (name and mask & IN_ISDIR):
                self.opened["/".join(filter(None, (self._folders[watch], name)))] = None
