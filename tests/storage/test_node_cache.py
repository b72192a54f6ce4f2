import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayflow.storage.node_cache import OVERHEAD_BYTES, NodeCache


def read(cache, key, contents):
    with cache.open(key, lambda file: file.write(contents)) as file:
        return file.read()


def test_eight_readers_at_once_fetch_once(tmp_path):
    fills, together = [], threading.Barrier(8)

    def fill(file):
        fills.append(file.write(bytes(2**23)))

    def reader(_):
        together.wait()
        with NodeCache(tmp_path, 2**24).open("key", fill) as file:
            return len(file.read())

    with ThreadPoolExecutor(8) as pool:
        assert (list(pool.map(reader, range(8))), len(fills)) == ([2**23] * 8, 1)


def test_a_fetch_that_failed_or_was_killed_leaves_nothing(tmp_path):
    def fail(file):
        file.write(b"half")
        raise ConnectionError

    with pytest.raises(ConnectionError):
        NodeCache(tmp_path, 2**20).open("failed", fail)
    script = f"""
import os, pathlib
from rayflow.storage.node_cache import NodeCache
cache = NodeCache(pathlib.Path({str(tmp_path)!r}), 2**20)
cache.open("killed", lambda f: (f.write(bytes(99999)), os.kill(os.getpid(), 9)))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert read(NodeCache(tmp_path, 2**20), "failed", b"whole") == b"whole"
    assert not list((tmp_path / "drafts").iterdir())
    assert read(NodeCache(tmp_path, 2**20), "killed", b"whole") == b"whole"


def test_what_was_used_longest_ago_goes_first_and_what_never_fits_is_still_read(tmp_path):
    cache = NodeCache(tmp_path, 3 * (OVERHEAD_BYTES + 1))
    for key in "abc":
        read(cache, key, b"1")
    for entry in (tmp_path / "entries").iterdir():
        os.utime(entry, (0, 0))
    assert read(cache, "huge", bytes(2**20)) == bytes(2**20)
    assert [read(cache, key, b"2") for key in "acdacb"] == [b"1", b"1", b"2", b"1", b"1", b"2"]
    assert len(list((tmp_path / "entries").iterdir())) == 3
