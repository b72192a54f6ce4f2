"""`db clean` and whoever reuses an old file, each stopped at the worst moment for the other."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from rayflow.bundles import uploads
from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.projects import LocalFile
from rayflow.bundles.snapshots.manifests import SnapshotWriter, content_name, digest_of, read_content, read_manifest
from rayflow.operations.maintenance.storage_gc import StorageCollector
from rayflow.settings import load_settings
from rayflow.storage import pins
from rayflow.storage.files import Storage
from rayflow.store.db.database import open_database
from tests.extras import needs
from tests.s3 import S3Server

CODE = b"print('reused')"


@pytest.fixture(params=["local", pytest.param("s3", marks=[pytest.mark.slow, needs("moto", "s3fs")])])
def settings(request, tmp_path, monkeypatch):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/a.py").write_bytes(CODE)
    given = {"RAYFLOW_HOME": str(tmp_path / "home"), "RAYFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags")}
    if request.param == "local":
        yield load_settings(given)
        return
    import s3fs

    with S3Server(tmp_path) as s3:
        for name, value in s3.environ.items():
            monkeypatch.setenv(name, value)
        yield load_settings(given | {"RAYFLOW__CORE__STORAGE": "s3://rayflow/storage"})
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def storage(settings, monkeypatch):
    """It has the code, from long ago, and nothing refers to that."""
    storage, modified = Storage(settings.storage_url), Storage.modified
    storage.write(old := content_name(digest_of(CODE)), [CODE])
    monkeypatch.setattr(Storage, "modified", lambda self, name: modified(self, name) - timedelta(days=name == old))
    return storage


@pytest.fixture(params=["folder", "upload"])
def take_snapshot(request, settings, storage):
    if request.param == "folder":
        return lambda: SnapshotWriter(storage).write(list_folders(settings)).id
    return lambda: uploads.store(storage, {"dags/a.py": LocalFile.of(CODE)})


def collect(settings):
    return StorageCollector(open_database(settings), settings, dry_run=False).collect(datetime.now(UTC))[-1].files


def code_in(storage, snapshot_id):
    return read_content(storage, read_manifest(storage, snapshot_id)["dags/a.py"].digest)


def test_a_file_stays_if_it_was_found_just_before_the_sweep(settings, storage, take_snapshot, monkeypatch):
    write, removed = Storage.write, []

    def sweep_before_the_manifest(self, name, chunks):
        if name.startswith("code/snapshots"):
            removed.append(collect(settings))
        write(self, name, chunks)

    monkeypatch.setattr(Storage, "write", sweep_before_the_manifest)
    assert (code_in(storage, take_snapshot()), removed) == (CODE, [0])


def test_a_file_that_is_about_to_be_removed_is_stored_again(settings, storage, take_snapshot, monkeypatch):
    remove, sleep, cannot_go_on, taken = Storage.remove, time.sleep, threading.Event(), []

    def snapshot_before_the_removal(self, name):
        if name.startswith("code/files"):
            taken.append(pool.submit(take_snapshot))
            taken[0].add_done_callback(lambda _: cannot_go_on.set())
            assert cannot_go_on.wait(30)
        remove(self, name)

    monkeypatch.setattr(Storage, "remove", snapshot_before_the_removal)
    monkeypatch.setattr(pins.time, "sleep", lambda seconds: (cannot_go_on.set(), sleep(seconds)))
    with ThreadPoolExecutor(1) as pool:
        assert collect(settings) == 1
    assert code_in(storage, taken[0].result()) == CODE
