"""Keeping a file that takes long to load from occupying all of a node's workers at once."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Loads that have taken less are waited for.
PATIENCE_SECONDS = 0.25
PAUSE_SECONDS = 0.01
# Files share these, so that their number has a bound.
LOCK_NAME_LENGTH = 3


class NoLoadSlot(Exception):
    """Other workers are loading the file, so this one is of more use for other DAGs."""


@contextmanager
def load_slot(folder: Path, name: str) -> Iterator[None]:
    """Hold a slot for loading a file or copying a snapshot, by its digest. Each has a slot for every two cores."""
    slots = max(len(os.sched_getaffinity(0)) // 2, 1)
    locks = [folder / f"{name[:LOCK_NAME_LENGTH]}-{number}" for number in range(slots)]
    with ExitStack() as held:
        while not any(_try_lock(lock, held) for lock in locks):
            if time.time() - max(lock.stat().st_mtime for lock in locks) > PATIENCE_SECONDS:
                raise NoLoadSlot
            time.sleep(PAUSE_SECONDS)
        yield


def _try_lock(lock: Path, held: ExitStack) -> bool:
    with ExitStack() as opened, suppress(BlockingIOError):
        fcntl.flock(opened.enter_context(lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock.touch()
        held.push(opened.pop_all())
        return True
    return False
