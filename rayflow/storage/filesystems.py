"""Opening fsspec's file systems, also in a forked child."""

import os
import sys
import weakref
from contextlib import suppress
from typing import Any, cast

OBJECT_STORES = frozenset({"s3", "gs", "abfs"})

# What would close the clients that are open as this process forks.
_finalizers: list[tuple["weakref.finalize[Any, Any]", object]] = []
# Those of the parent, kept from the garbage collector.
_inherited: list[object] = []


def open_filesystem(url: str, **options: Any) -> tuple[Any, str]:
    """Return a URL's file system and its path there. The file system serves only the process that opened it."""
    import fsspec  # Slow to import, and most attempts never touch storage.

    options["use_listings_cache"] = False
    if url.startswith(("gs://", "gcs://")) and fsspec.get_filesystem_class("gs").__name__ == "ExtendedGcsFileSystem":
        # That one asks for a bucket's layout over gRPC, which hangs in the child of a process that has used it.
        plain = sys.modules["gcsfs.core"].GCSFileSystem(**options)
        return plain, plain._strip_protocol(url)
    return cast(tuple[Any, str], fsspec.url_to_fs(url, **options))


def protocols_of(filesystem: Any) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)


def is_object_store(filesystem: Any) -> bool:
    """Return whether it serves any range of an object, and shows an object only once all of it is there."""
    return not OBJECT_STORES.isdisjoint(protocols_of(filesystem))


def _note_clients() -> None:
    _finalizers.clear()
    if (asyn := sys.modules.get("fsspec.asyn")) and getattr(asyn, "loop", [None])[0]:
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if (entry := finalizer.peek()) and isinstance(entry[0], asyn.AsyncFileSystem):
                _finalizers.append((finalizer, entry[0]))


def _disown_clients() -> None:
    """Leave the parent's clients alone, and have new ones start an event loop of their own.

    The thread of their loop is gone. Closing them, as they are collected or at exit, would wait for it for ever, or
    take the parent's sockets out of the selector that both processes share.
    """
    for finalizer, client in _finalizers:
        finalizer.detach()
        _inherited.append(client)
    with suppress(KeyError, AttributeError):
        sys.modules["fsspec.asyn"].reset_lock()


os.register_at_fork(before=_note_clients, after_in_child=_disown_clients)
