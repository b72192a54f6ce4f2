"""What the storage root promises, on a folder and on each object store."""

import gc
import os
import random
import subprocess
import sys

import pytest

from rayflow import Dir, File, ObjectStoragePath
from rayflow.storage import files
from rayflow.storage.filesystems import open_filesystem
from tests.extras import needs

# Two parts of an upload, and some more.
LARGE = random.Random(0).randbytes(2**20) * 10 + b"end"


def test_files_are_written_read_listed_and_removed(storage):
    storage.write("a/one", [b"0123", memoryview(b"456789")])
    storage.put("a/b/two", b"2")
    storage.write("a/empty", [])
    storage.write("ab", [b"beside the folder"])
    slices = [(None, None), (2, 5), (8, 99), (10, 20), (50, None), (4, 4), (3, sys.maxsize + 3)]
    assert [storage.read("a/one", *one) for one in slices] == [b"0123456789"[slice(*one)] for one in slices]
    assert (storage.read("a/empty"), storage.open("a/empty").read()) == (b"", b"")
    with storage.open("a/one") as file:
        assert (file.seek(-3, os.SEEK_END), file.read(), file.seek(1), file.read(2)) == (7, b"789", 1, b"12")
    assert storage.sizes("a") == {"b": 0, "empty": 0, "one": 10}
    assert storage.files_under("a") == {"a/b/two": 1, "a/empty": 0, "a/one": 10}

    for name in ("a/one", "a/never"):
        storage.remove(name)
        assert not storage.exists(name)
        for reader in (storage.read, storage.open, storage.size, storage.modified):
            with pytest.raises(FileNotFoundError):
                reader(name)
    storage.remove_folder("a")
    assert (storage.sizes("a"), storage.files_under("a"), storage.exists("ab")) == ({}, {}, True)


def test_a_large_file_comes_back_whole(storage, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 2**20)
    storage.write("large", [LARGE])
    with storage.open("large") as file:
        assert file.read(5) + file.read() == LARGE


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_an_interrupted_write_leaves_what_was_there(storage, size):
    def fill(file):
        file.write(LARGE[:size])
        raise KeyboardInterrupt

    storage.write("saves/old", [b"whole"])
    for name in ("saves/old", "saves/new"):
        with pytest.raises(KeyboardInterrupt):
            storage.write_with(name, fill)
    gc.collect()
    assert storage.files_under("saves") == {"saves/old": 5}


@pytest.mark.parametrize(("mode", "text"), [("w", "é\n"), ("wb", b"\xc3\xa9\n")])
def test_a_users_file_on_an_object_store_appears_only_if_its_block_succeeds(storage, proxy, mode, text):
    file = File(f"{storage.url}/out")
    with pytest.raises(ZeroDivisionError), file.open(mode) as stream:
        stream.write(text)
        raise ZeroDivisionError
    del stream
    gc.collect()
    assert not storage.exists("out")
    with file.open(mode) as stream:
        stream.write(text)
    with file.open(mode.replace("w", "r")) as stream:
        assert list(stream) == [text]


@pytest.mark.slow
@needs("torch")
def test_the_workers_of_a_data_loader_read_what_their_parent_has_opened(storage):
    from torch.utils.data import DataLoader

    storage.write("data/one", [b"sample"])
    path, opened, streamed = ObjectStoragePath(f"{storage.url}/data/one"), storage.open("data/one"), None
    if not storage.local_path(""):
        streamed = File(f"{storage.url}/data/one").open("rb")
    assert path.read_bytes() == b"sample"

    def read_in_every_way(numbers):
        gc.collect()
        storage.write(f"seen/{numbers[0]}", [b""])
        (listed,) = Dir(f"{storage.url}/data").files()
        with listed.open("rb") as file:
            return {storage.read("data/one"), opened.read(), (streamed or file).read(), path.read_bytes()}

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert list(DataLoader(range(2), collate_fn=read_in_every_way, **options)) == [{b"sample"}] * 2
    assert list(storage.sizes("seen")) == ["0", "1"]


@pytest.mark.slow
@needs("gcsfs")
def test_gcs_is_reached_without_grpc_which_would_hang_in_a_forked_child():
    """The emulator cannot show it, since gcsfs uses gRPC only with a server that has TLS."""
    from gcsfs.core import GCSFileSystem

    filesystem, path = open_filesystem("gs://bucket/root", token="anon")
    assert (type(filesystem), path) == (GCSFileSystem, "bucket/root")


FORKING = """
import os, signal, sys
from rayflow.storage.files import Storage

storage = Storage(sys.argv[1])
storage.write("one", [b"parent "])
if not (child := os.fork()):
    signal.alarm(30)
    storage.write("one", [storage.read("one"), b"child"])
    sys.exit()
print(os.waitpid(child, 0)[1], storage.read("one").decode())
"""


def test_a_forked_child_runs_its_exit_handlers_and_leaves_its_parent_connected(storage):
    """An attempt is such a child."""
    ended = subprocess.run([sys.executable, "-c", FORKING, storage.url], capture_output=True, text=True, timeout=90)
    assert ended.stdout == "0 parent child\n", ended.stderr
