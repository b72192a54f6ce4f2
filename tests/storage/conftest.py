import uuid
from contextlib import asynccontextmanager

import fsspec
import pytest

from rayflow.storage import failures
from rayflow.storage.files import Storage
from tests.object_stores import EMULATED, emulated

# The smallest part that S3 takes.
BLOCK_BYTES = 5 * 2**20


@pytest.fixture(scope="package", params=["folder", *EMULATED])
def store(request, tmp_path_factory):
    """An emulator, or None for a folder."""
    if request.param == "folder":
        yield None
        return
    with emulated(request.param, tmp_path_factory.mktemp(request.param)) as store:
        yield store
    for kind in fsspec.get_filesystem_class(request.param).__mro__:
        if issubclass(kind, fsspec.AbstractFileSystem):
            kind.clear_instance_cache()


@asynccontextmanager
async def _one_after_another(lookups):
    """gcsfs races a lookup of a file with one of a folder, and the loser's requests would turn up in a later count."""
    try:
        yield lookups, (), ()
    finally:
        for lookup in lookups:
            lookup.close()


@pytest.fixture
def storage(store, tmp_path, monkeypatch):
    """An empty root. The store's client uploads in small parts, and repeats nothing, so each fault reaches Rayflow."""
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    if store is None:
        return Storage(str(tmp_path / "root"), outage_seconds=20)
    for name, value in store.environ.items():
        monkeypatch.setenv(name, value)
    if store.url.startswith("s3"):
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"default_block_size": BLOCK_BYTES})
    elif store.url.startswith("gs"):
        monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)
        monkeypatch.setattr("gcsfs.core.parallel_tasks_first_completed", _one_after_another)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "block_size": BLOCK_BYTES})
    else:
        monkeypatch.setattr("azure.storage.blob._shared.policies.StorageRetryPolicy.increment", lambda *_, **__: False)
        monkeypatch.setitem(fsspec.config.conf, "abfs", {"blocksize": BLOCK_BYTES})
    store.proxy.spoil()
    return Storage(f"{store.url}/{uuid.uuid4().hex}", outage_seconds=20)


@pytest.fixture
def proxy(store, storage):
    return store.proxy


def pytest_collection_modifyitems(items):
    """A folder has no requests to count or spoil."""
    items[:] = [one for one in items if not ("proxy" in one.fixturenames and _store_of(one) == "folder")]


def _store_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("store")
