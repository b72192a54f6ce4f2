import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.snapshots.checkouts import materialize
from rayflow.bundles.snapshots.manifests import SnapshotWriter
from rayflow.model.errors import NotFoundError
from rayflow.settings import Core, DagProcessor, Settings
from rayflow.storage.files import Storage


class Folder:
    """A DAG folder that also holds Rayflow's home."""

    def __init__(self, base):
        self.path, self.cache = base / "flows", base / "cache"
        self.settings = Settings(self.path / "home", Core(str(self.path)), dag_processor=DagProcessor(max_file_mib=1))
        self.storage = Storage(self.settings.storage_url)
        self._writer = SnapshotWriter(self.storage)

    def write(self, name, content=""):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(content)
        return self.path / name

    def snapshot(self):
        self.listing = list_folders(self.settings)
        return self._writer.write(self.listing)

    def unpack(self, snapshot):
        return materialize(self.storage, snapshot.id, self.cache)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_snapshot_outlasts_edits_and_its_id_follows_content_alone(folder):
    file = folder.write("sql/orders.sql", "one")
    first, stamp = folder.snapshot(), file.stat().st_mtime_ns
    file.write_text("two")
    os.utime(file, ns=(stamp, stamp))
    second = folder.snapshot()
    file.write_text("one")
    assert folder.snapshot().id == first.id != second.id
    assert [(folder.unpack(one) / "dags/sql/orders.sql").read_text() for one in (first, second)] == ["one", "two"]


def test_scripts_stay_executable_and_links_are_followed_once(folder, tmp_path):
    folder.write("run.sh").chmod(0o755)
    folder.write("../shared/lib.py", "x = 1")
    (folder.path / "shared").symlink_to(tmp_path / "shared")
    (folder.path / "loop").symlink_to(folder.path)
    os.mkfifo(folder.path / "pipe")
    snapshot = folder.snapshot()
    assert set(snapshot.files) == {"dags/run.sh", "dags/shared/lib.py"}
    assert os.access(folder.unpack(snapshot) / "dags/run.sh", os.X_OK)


def test_what_is_left_out_is_reported_unless_it_is_junk_or_ignored(folder):
    for name in ("dag.py", ".git/config", "__pycache__/dag.pyc", ".dag.py.swp", "venv/pyvenv.cfg"):
        folder.write(name)
    folder.write("big.csv", "x" * 2**21)
    assert set(folder.snapshot().files) == {"dags/dag.py"}
    assert set(folder.listing.left_out) == {"dags/big.csv", "dags/venv"}
    folder.write(".rayflowignore", "*.csv\nvenv/")
    folder.snapshot()
    assert folder.listing.left_out == {}


def test_all_who_unpack_at_once_get_the_whole_snapshot(folder):
    for number in range(50):
        folder.write(f"{number}.py", str(number))
    snapshot = folder.snapshot()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: len([*folder.unpack(snapshot).glob("dags/*")]), range(4))) == {50}


def test_unreachable_snapshot_names_the_setting(folder):
    with pytest.raises(NotFoundError, match=r"\[core\] storage"):
        materialize(folder.storage, "missing", folder.cache)
