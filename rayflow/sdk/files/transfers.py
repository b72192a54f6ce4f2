"""Moving bytes with few copies, and several stretches at a time."""

import errno
import os
import threading
from collections.abc import Callable, Collection
from typing import TypeVar

T = TypeVar("T")

# Each holds at most one part in memory.
THREADS = 6
PIECE_BYTES = 2**20
_NOT_OFFERED = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


def copy_range(source: int, start: int, target: int, to: int, size: int) -> None:
    """Copy bytes between file descriptors. Where it can, the kernel does it, or has the files share their blocks."""
    by_kernel = hasattr(os, "copy_file_range")
    while size:
        count = 0
        if by_kernel:
            try:
                count = os.copy_file_range(source, target, size, start, to)
            except OSError as error:
                if error.errno not in _NOT_OFFERED:
                    raise
        # Some file systems refuse by copying nothing.
        if not (by_kernel := count > 0):
            if not (piece := os.pread(source, min(size, PIECE_BYTES), start)):
                raise EOFError
            count = os.pwrite(target, piece, to)
        start, to, size = start + count, to + count, size - count


def in_parallel(work: Callable[[T], None], items: Collection[T], threads: int = THREADS) -> None:
    """Do some work for each item, on several threads.

    Stops at the first error. Not a pool, whose threads a process that was told to stop would have to wait for.
    """
    left, errors, lock = list(items)[::-1], list[BaseException](), threading.Lock()

    def serve() -> None:
        while not errors:
            with lock:
                if not left:
                    return
                item = left.pop()
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    if min(threads, len(left)) <= 1:
        for item in items:
            work(item)
        return
    helpers = [threading.Thread(target=serve, daemon=True) for _ in range(min(threads, len(left)))]
    try:
        for helper in helpers:
            helper.start()
        for helper in helpers:
            helper.join()
    except BaseException as interruption:
        errors.append(interruption)
        raise
    if errors:
        raise errors[0]
