import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from rayflow.bundles import uploads
from rayflow.bundles.projects import LocalFile
from rayflow.bundles.snapshots.checkouts import KEPT_CHECKOUTS, Checkouts
from rayflow.bundles.snapshots.content_cache import ContentCache
from rayflow.storage.files import Storage

NAMES = ["a", "b", "d/a", "d/b", "d/e/a", "f/a"]
SNAPSHOTS = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([b"1", b"2"]), min_size=3)


def overwrite_unseen(path, outside):
    before = path.stat()
    path.write_bytes(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    path.chmod(0o600)


def swap_for_link(path, outside):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    path.symlink_to(outside)


DEEDS = [
    lambda path, _: path.write_bytes(b"x"),
    lambda path, _: path.unlink(),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: path.chmod(0),
    lambda path, _: (path / "new").mkdir(),
    lambda path, _: path.rename(path.parent / "b"),
    overwrite_unseen,
    swap_for_link,
]


def store(storage, files):
    return uploads.store(storage, {name: LocalFile.of(content) for name, content in files.items()})


def state_of(root):
    return {
        str(path.relative_to(root)): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in [root, *root.rglob("*")]
    }


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(SNAPSHOTS, st.sampled_from(DEEDS), st.sampled_from([*NAMES, "d", "d/e", "."])), max_size=6))
def test_a_copy_that_was_used_is_like_a_new_one(steps):
    with tempfile.TemporaryDirectory() as scratch:
        storage, outside = Storage(f"{scratch}/storage"), Path(scratch, "outside")
        (outside / "precious").mkdir(parents=True)
        cache = ContentCache(storage, Path(scratch, "cache"))
        used = Checkouts(Path(scratch, "used"), cache)
        for number, (files, deed, name) in enumerate(steps):
            snapshot_id = store(storage, files)
            new = state_of(Checkouts(Path(scratch, str(number)), cache).get(snapshot_id).path)
            assert {name: content for name, (_, content) in new.items() if content} == files
            root = used.get(snapshot_id).path
            assert state_of(root) == new
            with suppress(OSError):
                deed(root / name, outside)
            used.reset(snapshot_id)
            assert state_of(root) == new and len(list(root.parent.iterdir())) <= KEPT_CHECKOUTS
        assert list(outside.iterdir()) == [outside / "precious"]
