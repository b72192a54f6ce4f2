"""Paths as values, through `dag.test()` and the harness, whose storage can be made to look remote."""

import fcntl
import os
import shutil
import stat
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from rayflow.model.protocol.work import Rank
from rayflow.operations.maintenance.storage_gc import StorageCollector
from rayflow.sdk.values.encoding import decode, encode
from rayflow.settings import load_settings
from rayflow.storage import packs
from rayflow.storage.sealed_values import SealingStorage
from rayflow.store.db.database import open_database
from tests.sdk.harness import IMPORTS, states, value

HEAD = f"""{IMPORTS}
import collections, dataclasses, os, shutil, typing
from pathlib import Path

def write(name, text="x"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
"""


class CountingStorage(SealingStorage):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reads = []

    def read(self, name, start=None, end=None):
        self.reads.append(name)
        return super().read(name, start, end)


@pytest.fixture(autouse=True)
def in_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(packs, "PART_BYTES", 2**16)


@pytest.fixture
def remote(bundle):
    storage = bundle.use_storage(f"memory://{uuid.uuid4().hex}", CountingStorage)
    yield storage
    storage.remove("")


@pytest.fixture
def run(bundle):
    return lambda body, before="", **options: bundle.run(body, imports=f"{HEAD}{before}\n", **options)


def tree(top):
    def describe(path):
        if path.is_symlink():
            return str(path.readlink())
        return stat.S_IMODE(path.stat().st_mode), path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)

    return {str(path.relative_to(top)): describe(path) for path in (top, *top.rglob("*"))}


def stored_bytes(bundle):
    return sum(bundle.runtime.storage.files_under("values").values())


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_folder_comes_back_as_it_was(request, run, tmp_path, is_remote):
    if is_remote:
        request.getfixturevalue("remote")
    (top := tmp_path / "outputs/final/nested/empty").mkdir(parents=True)
    top = top.parents[1]
    for name in ("with space", "new\nline", "名前", os.fsdecode(b"\xff"), ".hidden", "-rf", "a" * 255):
        (top / name).write_bytes(os.fsencode(name))
    (top / "nested/weights").write_bytes(os.urandom(2**20 + 7))
    (top / "nested/zero").touch(0o444)
    (top / "run.sh").write_text("#!/bin/sh")
    (top / "run.sh").chmod(0o751)
    for link, target in {"latest": "nested", "nested/up": "../run.sh", "broken": "nowhere", "far": "/usr"}.items():
        (top / link).symlink_to(target)
    copy = run("task(lambda: Path('outputs/final'), task_id='a')()")["a"]
    assert (type(copy), copy.name) == (type(Path()), "final")
    assert copy != top and tree(copy) == tree(top)


def test_links_to_what_vanishes_are_stored_as_contents(run, tmp_path):
    done = run("""
        @task
        def a():
            write("hub/blobs/1f", "weights"), write("hub/shared/vocabulary", "words"), write("hub/model/own", "own")
            Path("hub/model/model.bin").symlink_to("../blobs/1f")
            Path("hub/model/tokenizer").symlink_to("../shared")
            Path("hub/model/absolute").symlink_to(Path("hub/model/own").absolute())
            Path("best").symlink_to("hub/model")
            return Path("best")
        a()
    """)
    (tmp_path / "hub").rename(tmp_path / "vanished")
    copy = done["a"]
    texts = [(copy / name).read_text() for name in ("model.bin", "tokenizer/vocabulary", "absolute")]
    assert (copy.name, texts) == ("best", ["weights", "words", "own"])


@pytest.mark.parametrize(
    ("wrapped", "unwrapped"),
    [
        ("[1, {'k': (path,)}]", "got[1]['k'][0]"),
        ("{path: 1}", "[*got][0]"),
        ("{path}", "[*got][0]"),
        ("Fit(path)", "got.model"),
        ("Pair(path, 1)", "got.model"),
        ("Model(model=path)", "got.model"),
        ("collections.OrderedDict(model=path, big=bytes(2**17))", "got['model']"),
        ("[path, 'x' * 2**20]", "got[0]"),
        ("(loop := [path]).append(loop) or loop", "got[1][0]"),
        ("path.absolute()", "got"),
        ("File(path)", "got"),
        ("Pair(Dir(path.parent), 1)", "Path(got.model, 'model')"),
    ],
)
def test_a_path_is_stored_wherever_it_is_in_a_value(run, wrapped, unwrapped):
    classes = """
import pydantic
@dataclasses.dataclass
class Fit: model: Path
class Pair(typing.NamedTuple): model: Path; score: int
class Model(pydantic.BaseModel): model: Path
"""
    done = run(
        f"""
        @task
        def a():
            path = write("out/model", "weights")
            return {wrapped}
        @task
        def b(): shutil.rmtree("out")
        @task
        def c(got): return Path({unwrapped}).read_text()
        (made := a()) >> b() >> c(made)
        """,
        classes,
    )
    assert done["c"] == "weights"


def test_a_path_that_leads_elsewhere_stays_a_path(run, bundle, tmp_path_factory):
    shared = tmp_path_factory.mktemp("shared")
    done = run(f"""
        @task
        def a():
            Path("mount").symlink_to({str(shared)!r})
            return [Path({str(shared)!r}, "x"), Path("mount/x"), Path("mount/x").absolute(), Path("../{shared.name}/x")]
        a()
    """)
    assert (done["a"], stored_bytes(bundle)) == ([shared / "x"] * 4, 0)


def test_outside_an_attempt_nothing_is_stored():
    assert decode(encode([Path("missing"), Path.cwd()])) == [Path("missing"), Path.cwd()]


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        ("pass", "'out' cannot be passed on"),
        ("write('out/a'), os.mkfifo('out/pipe')", "out/pipe is a pipe"),
        ("write('out/a'), os.symlink('..', 'out/up')", "out/up leads to a folder that it is in"),
    ],
)
def test_what_cannot_be_stored_fails_the_task_that_returned_it(run, prepare, message):
    done = run(f"@task\ndef a():\n    {prepare}\n    return {{'model': Path('out')}}\na()")
    assert message in done.error("a")


def test_only_rank_0_of_a_gang_stores_its_files(run, bundle):
    done = run("task(lambda: Path('only_on_rank_0'), task_id='a')()", order={"rank": Rank(1, 1, {})})
    assert (done.outcomes["a"].state, stored_bytes(bundle)) == ("success", 0)


def test_each_reader_has_its_own_copy_and_the_node_fetches_once(run, remote):
    done = run("""
        @task
        def a(): return write("out/model", "w" * 200_000).parent
        @task
        def vandal(folder, number):
            with (folder / "model").open("r+") as file:
                seen = file.read()
                file.seek(0), file.write("spoiled")
            if number: shutil.rmtree(folder)
            return seen == "w" * 200_000
        vandal.partial(folder=a()).expand(number=[0, 1, 2])
    """)
    assert done["vandal"] == [True] * 3
    assert len(remote.reads) == len(set(remote.reads)) == 4


def test_a_folder_larger_than_the_cache_arrives_whole(run, remote, configure, bundle):
    configure(CORE__FILE_CACHE_MIB=1)
    done = run("""
        @task
        def a(): return write("model", "w" * 3 * 2**20)
        task(lambda model: model.read_text() == "w" * 3 * 2**20, task_id="b")(a())
    """)
    kept = sum(path.stat().st_size for path in bundle.runtime.cache_folder().rglob("*") if path.is_file())
    assert done["b"] and 0 < kept <= 2**20


def test_many_small_paths_share_their_requests(run, remote):
    done = run("""
        task(lambda paths: [path.read_text() for path in paths], task_id="b")(
            task(lambda: [write(f"out/{n}", str(n)) for n in range(300)], task_id="a")()
        )
    """)
    assert done["b"] == [str(n) for n in range(300)]
    assert len(remote.files_under("values")) == len(remote.reads) == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("pass", "old"),
        ("write(folder / 'added')", "old"),
        # As a write through a memory map can be.
        ("was = file.stat(); file.write_text('new' * 999); os.utime(file, ns=(0, was.st_mtime_ns))", "new"),
    ],
)
def test_an_input_that_is_passed_on_is_stored_again_only_if_it_changed(run, bundle, change, expected):
    done = run(f"""
        @task
        def b(folder):
            file = folder / "model"
            {change}
            return folder
        b(task(lambda: write("out/model", "old" * 999).parent, task_id="a")())
    """)
    assert (done["b"] / "model").read_text() == expected * 999
    assert len(bundle.runtime.storage.files_under("values")) == (1 if change == "pass" else 2)


@pytest.mark.parametrize(
    ("collection", "path"),
    [
        ("paths", "item"),
        ("set(paths)", "item"),
        ("dict(enumerate(paths))", "item[1]"),
        ("collections.OrderedDict(enumerate(map(File, paths)))", "item[1]"),
    ],
)
def test_a_mapped_instance_fetches_only_its_own_item(run, collection, path):
    done = run(f"""
        @task
        def a():
            paths = [write(f"shard-{{n}}", str(n)) for n in range(3)]
            return {collection}
        @task
        def b(item): return Path({path}).read_text(), len(list(Path("scratch").rglob("shard-*")))
        b.expand(item=a())
    """)
    assert sorted(done["b"]) == [("0", 1), ("1", 1), ("2", 1)]


@pytest.mark.parametrize("keeps", [0, 100])
def test_contents_that_are_gone_or_cut_short_are_an_error(run, bundle, keeps):
    done = run(f"""
        @task
        def b():
            (part,) = Path("storage/values").glob("*/*")
            os.truncate(part, {keeps}) if {keeps} else part.unlink()
        (made := task(lambda: write("model", "w" * 999), task_id="a")()) >> b() >> task(print, task_id="c")(made)
    """)
    assert "'model' are gone from storage" in done.error("c")
    assert not list((bundle.root / "scratch").rglob("model"))


def test_dag_test_passes_paths_in_every_way_and_keeps_them_for_its_caller(bundle):
    body = """
        @task(multiple_outputs=True)
        def fit(ti):
            ti.xcom_push("log", write("log.txt", "pushed"))
            return {"model": write("out/it's here", "weights"), "score": 1}
        @task
        def trial(n): return (File if n == 1 else Path)(write("out/result", str(n)))
        @task
        def gather(results, ti):
            log = ti.xcom_pull("fit", key="log")
            return [Path(path).read_text() for path in (*results, log)], log == ti.xcom_pull("fit", key="log")
        fitted = fit()
        fitted >> gather(trial.expand(n=[1, 2]))
        fitted >> BashOperator(task_id="bash", bash_command="cat {{ ti.xcom_pull('fit', key='model') | quote }}")
    """
    finished = bundle.test(body, imports=HEAD)
    assert set(states(finished).values()) == {"success"}
    assert (value(finished, "gather"), value(finished, "bash")) == ((["1", "2", "pushed"], True), "weights")
    kept = value(finished, "fit")["model"]
    assert kept.read_text() == "weights" and kept.is_relative_to(bundle.root / "home/results")


def test_a_replica_keeps_what_it_was_built_from_and_not_what_earlier_calls_got(run):
    done = run("""
        @actor
        class Server:
            def __init__(self, model): self.model = model
            def predict(self, batch):
                return self.model.read_text() + batch.read_text(), len(list(Path("scratch").rglob("batch-*")))
        model = task(lambda: write("model", "m"), task_id="model")()
        batches = task(lambda: [write(f"batch-{n}", str(n)) for n in range(3)], task_id="batches")()
        Server(model).predict.expand(batch=batches)
    """)
    assert done["predict"] == [("m0", 1), ("m1", 1), ("m2", 1)]


def test_a_cached_result_keeps_its_files_from_the_sweeper_until_it_expires(run, bundle, tmp_path):
    def collect(cache_before):
        for path in (tmp_path / "storage").rglob("*"):
            os.utime(path, (1000, 1000))
        StorageCollector(database, installed, dry_run=False).collect(cache_before)

    installed = load_settings({"RAYFLOW_HOME": str(tmp_path)})
    database = open_database(installed)
    body = """
        @task(cache=True)
        def a(): return collections.OrderedDict(model=write("model", "w" * 2**17))
        a()
    """
    assert not run(body).outcomes["a"].was_cached
    (tmp_path / "model").unlink()
    collect(datetime.fromtimestamp(0, UTC))
    again = run(body)
    assert again.outcomes["a"].was_cached and again["a"]["model"].read_text() == "w" * 2**17
    collect(datetime.now(UTC))
    assert stored_bytes(bundle) == 0


def test_a_checkpoint_holds_the_files_of_its_paths(run):
    body = """
        @task
        def fit(checkpoint):
            checkpoint.save(dict(best=write("out/best.pt", "w"), logs=write("logs/a").parent, next=Path("new")))
            shutil.rmtree("out"), shutil.rmtree("logs")
            state = checkpoint.load()
            return [state["best"].name, state["best"].read_text(), os.listdir(state["logs"]), str(state["next"])]
        fit()
    """
    assert run(body)["fit"] == ["best.pt", "w", ["a"], "new"]


def test_a_result_that_is_reused_while_its_entry_expires_keeps_its_files(run, tmp_path, monkeypatch):
    body = "task(lambda: write('model', 'w'), task_id='a', cache=True)()"
    run(body), (tmp_path / "model").unlink()
    installed, found = load_settings({"RAYFLOW_HOME": str(tmp_path)}), []
    for path in (tmp_path / "storage").rglob("*"):
        os.utime(path, (1000, 1000))
    sweeper = StorageCollector(open_database(installed), installed, dry_run=False)
    in_use = sweeper._values_in_use
    monkeypatch.setattr(sweeper, "_values_in_use", lambda entries: (in_use(entries), found.append(run(body)))[0])
    sweeper.collect(datetime.now(UTC))
    assert found[0].outcomes["a"].was_cached and found[0]["a"].read_text() == "w"


def test_a_cached_result_whose_files_are_gone_is_computed_again(run, tmp_path):
    body = "task(lambda: write('model', 'w'), task_id='a', cache=True)()"
    run(body), (tmp_path / "model").unlink()
    shutil.rmtree(tmp_path / "storage/values")
    assert "has been removed from storage" in run(body).outcomes["a"].cache_reason


def test_results_of_ended_processes_make_way_for_new_ones(run, configure, tmp_path):
    configure(CORE__FILE_CACHE_MIB=1)
    folders = [tmp_path / "home/results" / f"inputs-{name}" for name in ("in-use", "old", "recent")]
    for age, folder in enumerate(folders):
        folder.mkdir(parents=True)
        (folder / "model").write_bytes(bytes(700_000))
        os.utime(folder, (age, age))
    fcntl.flock(held := os.open(folders[0], os.O_RDONLY), fcntl.LOCK_SH)
    assert run("task(lambda: write('model'), task_id='a')()")["a"].exists()
    os.close(held)
    assert [folder.exists() for folder in folders] == [True, False, True]
