"""Where the copies of files that a process receives go, and how long they stay."""

import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rayflow.sdk.runtime import RunningAttempt, running, task_runtime
from rayflow.settings import settings
from rayflow.storage.node_cache import NodeCache
from rayflow.storage.packs import StoredPath

# Outside an attempt the copies themselves last, so the cache need only serve the paths that share a part.
RESULTS_CACHE_BYTES = 256 * 2**20


class LocalCopies:
    """The copies that one attempt, actor instance or client process has received, in a folder of their own."""

    def __init__(self, parent: Path, cache: NodeCache, show_progress: Callable[[], None] = lambda: None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="inputs-", dir=parent)).resolve()
        self._device = self.folder.stat().st_dev
        self.cache, self.show_progress = cache, show_progress
        # By what each is a copy of.
        self.paths: dict[Hashable, Path] = {}
        self.origins: dict[Path, StoredPath] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def lock(self, source: Hashable) -> threading.Lock:
        """Return the lock by which threads that want the same source make one copy."""
        return self._locks.setdefault(source, threading.Lock())

    @contextmanager
    def new_copy(self, source: Hashable, name: str) -> Iterator[Path]:
        """Yield a path to fill, which counts as a copy only once that has succeeded."""
        self.folder.mkdir(parents=True, exist_ok=True)  # Someone may have made room by removing it.
        holder = Path(tempfile.mkdtemp(prefix="", dir=self.folder))
        try:
            yield holder / name
        except BaseException:
            shutil.rmtree(holder, ignore_errors=True)
            raise
        self.paths[source] = holder / name

    def is_on_disk_of(self, path: Path) -> bool:
        """Return whether the path is on the same disk, in which case caching it would only add a copy."""
        return path.stat().st_dev == self._device

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


_of_attempts: dict[weakref.ref[RunningAttempt], LocalCopies] = {}
_of_instances: dict[str, LocalCopies] = {}
# The keys of the actors whose instances are being built.
_building: list[str] = []
_choosing = threading.Lock()


def current_copies() -> LocalCopies:
    with _choosing:
        if not running:
            return _results_copies(settings().home / "results")
        if _building:
            if _building[-1] not in _of_instances:
                _of_instances[_building[-1]] = _new_copies()
            return _of_instances[_building[-1]]
        if (owner := weakref.ref(running[-1])) not in _of_attempts:
            # A replica's scratch folder outlasts its attempts, and so does that of `dag.test()`.
            for ended in [one for one in _of_attempts if one() not in running]:
                _of_attempts.pop(ended).remove()
            _of_attempts[owner] = _new_copies()
        return _of_attempts[owner]


def origin_of(path: Path) -> StoredPath | None:
    """Return what the path was a copy of when it was received."""
    all_copies = (*_of_attempts.values(), *_of_instances.values())
    return next((copies.origins[path] for copies in all_copies if path in copies.origins), None)


@contextmanager
def building_instance(key: str) -> Iterator[None]:
    """Keep what is received meanwhile until the actor's next instance is built."""
    if earlier := _of_instances.pop(key, None):
        earlier.remove()
    _building.append(key)
    try:
        yield
    finally:
        _building.pop()


def _new_copies() -> LocalCopies:
    runtime = task_runtime()
    return LocalCopies(runtime.scratch_folder(), NodeCache(runtime.cache_folder(), _bound()), runtime.show_progress)


def _bound() -> int:
    return settings().core.file_cache_mib << 20


@cache
def _results_copies(results: Path) -> LocalCopies:
    """Return this process's copies of results. They outlast it, until later ones need the room."""
    results.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (results / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _trim(results)
        copies = LocalCopies(results, NodeCache(results / "cache", min(_bound(), RESULTS_CACHE_BYTES)))
        # Never closed, so that it is held for as long as the process lives.
        fcntl.flock(os.open(copies.folder, os.O_RDONLY), fcntl.LOCK_SH)
    return copies


def _trim(results: Path) -> None:
    """Keep the newest folders that fit within the bound, and those of processes that still run."""
    used = 0
    for folder in sorted(results.glob("inputs-*"), key=lambda one: one.stat().st_mtime_ns, reverse=True):
        with suppress(BlockingIOError, FileNotFoundError):
            held = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                os.close(held)
            if used <= _bound():
                used += sum(path.lstat().st_size for path in (folder, *folder.rglob("*")))
            if used > _bound():
                shutil.rmtree(folder, ignore_errors=True)
