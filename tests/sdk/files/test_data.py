"""`File` and `Dir`, on fsspec's store in memory, a local folder and a web server on loopback."""

import functools
import http.server
import os
import pickle
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rayflow import Dir, File, ObjectStoragePath
from rayflow.model.errors import InvalidError
from rayflow.sdk.values.encoding import decode, encode
from rayflow.storage import packs
from tests.sdk.harness import IMPORTS, value

HEAD = f"{IMPORTS}import os\nfrom pathlib import Path\n"


class Lake:
    def __init__(self):
        self.url, self.store = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
        self.reads, self.after_read = [], lambda: None

    def put(self, name, text):
        self.store.pipe_file(f"{self.url}/{name}", text.encode())


@pytest.fixture
def lake(monkeypatch):
    lake, cat_file = Lake(), MemoryFileSystem.cat_file

    def counted(self, path, **options):
        lake.reads.append(path)
        data = cat_file(self, path, **options)
        lake.after_read()
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    monkeypatch.setattr(packs, "PART_BYTES", 4)
    return lake


def reading(bundle, argument, expression="Path(data).read_text()", **options):
    return bundle.run(f"task(lambda data: {expression}, task_id='a')({argument})", imports=HEAD, **options)


def test_a_file_is_fetched_once_until_it_changes(bundle, lake):
    lake.put("train.csv", "old data")
    file = File(f"{lake.url}/train.csv")
    version = file.version()
    assert (version, lake.reads) == (file.version(), [])
    spoil = "(open(data).read(), Path(data).name, Path(data).write_text('spoiled'))[:2]"
    assert [reading(bundle, repr(file), spoil)["a"] for _ in range(2)] == [("old data", "train.csv")] * 2
    assert len(lake.reads) == 2
    lake.put("train.csv", "new data")
    assert (reading(bundle, repr(file))["a"], file.version() != version) == ("new data", True)


def test_a_dir_fetches_only_the_files_that_changed(bundle, lake):
    for name in ("a", "deep/b", "deep/empty"):
        lake.put(f"set/{name}", "" if "empty" in name else name[-1])
    lake.put("set-aside", "not in it")
    folder = Dir(f"{lake.url}/set/")
    listing = "{str(p.relative_to(data)): p.read_text() for p in Path(data).rglob('*') if p.is_file()}"
    assert reading(bundle, repr(folder), listing)["a"] == {"a": "a", "deep/b": "b", "deep/empty": ""}
    version, lake.reads[:] = folder.version(), []
    lake.put("set/a", "A")
    assert reading(bundle, repr(folder), listing)["a"]["a"] == "A"
    assert (len(lake.reads), folder.version() != version) == (1, True)


def test_a_file_that_changes_during_its_fetch_is_never_a_mixture(bundle, lake):
    def change_once():
        lake.after_read = lambda: None
        lake.put("data", "b" * 40)

    lake.put("data", "a" * 40)
    lake.after_read = change_once
    assert reading(bundle, f"File('{lake.url}/data')")["a"] == "b" * 40
    lake.after_read = lambda: lake.put("data", "c" * 40)
    lake.put("data", "c" * 40)
    assert "kept changing" in reading(bundle, f"File('{lake.url}/data')").error("a")


def test_passing_on_and_streaming_fetch_nothing(bundle, lake):
    lake.put("set/a", "first"), lake.put("set/b/c", "second")
    body = f"""
        files = task(lambda folder: folder.files(), task_id="files")(Dir("{lake.url}/set"))
        task(lambda file: (file, file.open().read()), task_id="each").expand(file=files)
    """
    expected = [(File(f"{lake.url}/set/a"), "first"), (File(f"{lake.url}/set/b/c"), "second")]
    assert (bundle.run(body)["each"], lake.reads) == (expected, [])


def test_in_a_task_its_text_is_the_local_path(bundle, lake):
    lake.put("data", "fetched")
    body = f"""
        task.bash(lambda file: f"cat {{file}}", task_id="read")(File("{lake.url}/data"))
        task(lambda file: str(file), task_id="unwritten")(File("{lake.url}/out"))
    """
    done = bundle.run(body)
    assert (done["read"], done["unwritten"]) == ("fetched", f"{lake.url}/out")


def test_the_url_can_be_a_template_a_param_or_an_output(bundle, lake):
    lake.put("2024-02-28", "dated"), lake.put("named", "named")
    body = f"""
        url = task(lambda: "{lake.url}/named", task_id="url")()
        files = [File("{lake.url}/{{{{ ds }}}}"), File("{{{{ params.p }}}}"), File(d.param("p")), File(url)]
        task(lambda files: [open(file).read() for file in files], task_id="a")(files)
    """
    assert value(bundle.test(body, f"params={{'p': '{lake.url}/named'}}"), "a") == ["dated", "named", "named", "named"]


def test_a_local_folder_is_named_absolutely_and_read_as_a_copy(bundle, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shared := tmp_path_factory.mktemp("shared"))
    (shared / "set/empty").mkdir(parents=True)
    (shared / "blob").write_text("original")
    (shared / "set/link").symlink_to("../blob")
    folder = Dir("set")
    assert (folder.url, os.fspath(folder)) == (f"file://{shared}/set", f"{shared}/set")
    version = folder.version()
    spoil = "(sorted(os.listdir(data)), Path(data, 'link').read_text(), Path(data, 'link').write_text('x'))[:2]"
    assert reading(bundle, repr(folder), spoil)["a"] == (["empty", "link"], "original")
    assert folder.version() == version
    (shared / "blob").write_text("modified")
    assert folder.version() != version


def test_a_file_of_the_working_folder_has_the_version_of_its_contents(bundle, monkeypatch):
    monkeypatch.chdir(bundle.root)
    body = """
        make = task(lambda text: Path("f").write_text(text) and File("f"), task_id="make")
        task(lambda file: file.version(), task_id="version").expand(file=make.expand(text=["a", "b", "a"]))
    """
    first, second, third = bundle.run(body, imports=HEAD)["version"]
    assert first == third != second


def test_a_web_server_needs_no_ranges(bundle, tmp_path_factory):
    (site := tmp_path_factory.mktemp("site")).joinpath("data.csv").write_text("served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            file = File(f"http://127.0.0.1:{server.server_port}/data.csv?raw=1")
            assert reading(bundle, repr(file), "(Path(data).name, open(data).read())")["a"] == ("data.csv", "served")
        finally:
            server.shutdown()


def test_a_store_that_cannot_tell_of_changes_is_never_trusted(bundle, lake, monkeypatch):
    monkeypatch.setattr("rayflow.sdk.files.downloads.TIMES", ())
    file = File(f"{lake.url}/data")
    for text in ("old data", "new data"):
        lake.put("data", text)
        assert reading(bundle, repr(file))["a"] == text
    assert file.version() != file.version()


@pytest.mark.parametrize(
    ("argument", "message"),
    [("File('{}/none')", "There is nothing at"), ("File('{}/set')", "Name it with Dir"), ("Dir('{}/set/a')", "a file")],
)
def test_the_wrong_url_is_named(bundle, lake, argument, message):
    lake.put("set/a", "a")
    assert message in reading(bundle, argument.format(lake.url)).error("a")


def test_only_the_id_of_a_connection_travels():
    file = File("s3://bucket/key", conn_id="lake")
    assert file == File("s3://lake@bucket/key") == File(ObjectStoragePath("s3://bucket/key", conn_id="lake"))
    assert file == decode(encode(file)) == pickle.loads(pickle.dumps(file)) != File("s3://bucket/key")
    for with_secret in ("sftp://me:hunter2@host/a", ObjectStoragePath("s3://bucket/key", secret="hunter2")):
        with pytest.raises(InvalidError, match="connection") as refusal:
            File(with_secret)
        assert "hunter2" not in str(refusal.value)


def test_a_script_can_use_a_file_with_no_task(lake):
    for text in ("old", "new"):
        lake.put("data", text)
        assert Path(File(f"{lake.url}/data")).read_text() == text
