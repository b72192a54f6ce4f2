"""A cached result depends on what its task was seen to read, import and start."""

import itertools
import os
import re
import shutil
import sqlite3
import textwrap
import uuid
from contextlib import closing

import pytest

from rayflow.model.protocol.work import ConnectionRecord, Rank
from rayflow.sdk.cache import entries
from rayflow.sdk.cache.tracing import inotify
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.values.encoding import decode
from tests.extras import needs
from tests.sdk.harness import IMPORTS, KEYRING, value

PRELUDE = IMPORTS + "import glob, importlib, os, subprocess, sys\nfrom pathlib import Path\n"


@pytest.fixture
def attempt(bundle, monkeypatch):
    """Run the task t in a new snapshot with these files, in which N stands for the number. Return its outcome."""
    base, counter = bundle.root, itertools.count()
    # On a disk, most of the time would go to flushing it.
    bundle.use_storage(f"memory://{uuid.uuid4().hex}")

    def attempt(body, files=None, number=1, above="", options="", call="t()", parameters="", **run):
        count = next(counter)
        bundle.root = base / f"copy-{count}"
        for name, content in (files or {}).items():
            bundle.write(f"dags/{name}", "")
            if callable(content):
                content(bundle.root / "dags" / name, number)
            else:
                bundle.write(f"dags/{name}", re.sub(r"\bN\b", str(number), content))
        bundle.write("dags/main.py", "")
        monkeypatch.chdir(bundle.root / "dags")
        inside = textwrap.indent(textwrap.dedent(body), "  ")
        source = f"@task(cache=True, {options})\ndef t({parameters}):\n{inside}\n{call}"
        imports = PRELUDE + re.sub(r"\bN\b", str(number), textwrap.dedent(above)) + "\n"
        outcome = bundle.run(source, imports=imports, **{"run_id": f"r{count}"} | run).outcomes["t"]
        assert outcome.error is None
        return outcome

    return attempt


def result(outcome):
    return decode(KEYRING.open(outcome.values[0].data).text)


def database(path, number):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"create table t as select {number} as n")


def parquet(path, number):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"n": [number]}), path)


def present_in_the_second(path, number):
    if number == 1:
        path.unlink()


DATA, LATE = {"conf/a.txt": "N"}, {"conf/b.txt": present_in_the_second, "conf/a.txt": ""}
# The files, what is above the DAG, the task's body, and what the reason for the miss names.
READS = {
    "open": (DATA, "", "return open('conf/a.txt').read()", "dags/conf/a.txt has changed"),
    "through __file__": (DATA, "HERE = Path(__file__).parent", "return (HERE / 'conf/a.txt').read_text()", "a.txt"),
    "in a thread": (
        DATA,
        "from concurrent.futures import ThreadPoolExecutor",
        "return ThreadPoolExecutor().submit(Path('conf/a.txt').read_text).result()",
        "a.txt",
    ),
    "linecache": (DATA, "import linecache", "return linecache.getline(os.path.abspath('conf/a.txt'), 1)", "a.txt"),
    "urlopen": (
        DATA,
        "import urllib.request as r",
        "return r.urlopen(Path('conf/a.txt').resolve().as_uri()).read()",
        "a.txt",
    ),
    "renamed first": (DATA, "", "os.rename('conf', 'moved'); return open('moved/a.txt').read()", "dags/conf has"),
    "appended to": (DATA, "", "open('conf/a.txt', 'a').close(); return open('conf/a.txt').read()", "a.txt"),
    "exists": (LATE, "", "return (Path('conf') / ('b' + os.extsep + 'txt')).exists()", "b.txt has appeared"),
    "in a folder that it makes": (
        {"out/b.txt": lambda path, number: number == 1 and shutil.rmtree(path.parent)},
        "",
        "os.makedirs('out', exist_ok=True); return os.path.exists('out/b' + os.extsep + 'txt')",
        "b.txt has appeared",
    ),
    "made only if it is missing": (
        DATA,
        "",
        "try: open('conf/a.txt', 'x')\nexcept FileExistsError: return open('conf/a.txt').read()",
        "a.txt",
    ),
    "listdir": (LATE, "", "return sorted(os.listdir('conf'))", "the list of files in dags/conf"),
    "glob": (LATE, "", "return sorted(glob.glob('conf/*.txt'))", "the list of files in dags/conf"),
    "sqlite": (
        {"a.db": database},
        "import sqlite3",
        "return sqlite3.connect('a.db').execute('select n from t').fetchall()",
        "a.db",
    ),
    "package data": (
        {"kit/__init__.py": "", "kit/a.txt": "N"},
        "import pkgutil",
        "return pkgutil.get_data('kit', 'a.txt')",
        "a.txt",
    ),
    "lazy import": ({"late.py": "X = N"}, "", "import late; return late.X", "late.py"),
    "import by name": ({"late.py": "X = N"}, "", "return importlib.import_module('la' + 'te').X", "late.py"),
    "import of what is loaded": (
        {"kit.py": "X = N"},
        "import kit as _",
        "import kit; return kit.X",
        "X in dags/kit.py",
    ),
    "library imports what is loaded": (
        {"kit.py": "def f(): return N"},
        "import kit, pydoc",
        "return pydoc.locate('kit.f')()",
        "f in dags/kit.py",
    ),
    "unpickled by name": (
        {"kit.py": "def f(): return N"},
        "import kit, pickle",
        "return pickle.loads(b'ckit\\nf\\n.')()",
        "f in dags/kit.py",
    ),
    "lazy module uses a loaded one": (
        {"kit/__init__.py": "", "kit/base.py": "X = [N]", "kit/late.py": "from . import base\nY = base.X"},
        "import kit.base",
        "from kit.late import Y; return Y",
        "X in dags/kit/base.py",
    ),
    "lazy module hands on a loaded one": (
        {"base.py": "X = N", "late.py": "import base"},
        "import base as _",
        "from late import base; return base.X",
        "X in dags/base.py",
    ),
    "optional import": (
        {"local.py": present_in_the_second},
        "",
        "try: import local\nexcept ImportError: return 0\nreturn 1",
        "the module local has appeared",
    ),
    "run_path": ({"s.py": "X = N"}, "import runpy", "return runpy.run_path('s.py')['X']", "s.py"),
    "read at import": (
        DATA | {"kit.py": "X = open('conf/a.txt').read()"},
        "import kit",
        "return kit.X",
        "X in dags/kit.py has changed since d.t in r0. Of the files that are read at import, dags/conf/a.txt",
    ),
    "remembered at import": (
        DATA,
        "import functools\n@functools.lru_cache\ndef load(): return open('conf/a.txt').read()\nload()",
        "return load()",
        "a.txt",
    ),
    "written at import": ({}, "Path('made.txt').write_text('N')", "return open('made.txt').read()", "made.txt"),
    "registry": (
        {"kit.py": "ALL = {}", "plugin.py": "import kit\nkit.ALL['a'] = lambda: N"},
        "import kit, plugin",
        "return kit.ALL['a']()",
        "ALL in dags/kit.py",
    ),
    "seeded at import": (
        {"setup.py": "import random\nrandom.seed(N)"},
        "import random, setup",
        "return random.random()",
        "what dags/setup.py does as it loads",
    ),
    "seeded from a file": (
        DATA,
        "def prepare():\n  import random\n  state = random.seed(open(os.path.join('conf', 'a.txt')).read())\nprepare()",
        "import random; return random.random()",
        "a.txt",
    ),
    "configured through an alias": (
        {},
        "import decimal\ncontext = decimal.ExtendedContext\ncontext.prec = N",
        "return decimal.ExtendedContext.prec",
        "as it loads",
    ),
    "variable set at import": ({}, "os.environ['CACHE_TEST'] = 'N'", "return os.getenv('CACHE_TEST')", "as it loads"),
    "pyarrow": pytest.param(
        {"a.parquet": parquet},
        "import pyarrow.parquet",
        "return pyarrow.parquet.ParquetFile('a.parquet').read().to_pylist()",
        "a.parquet",
        marks=needs("pyarrow"),
    ),
    "folder that pyarrow lists": pytest.param(
        LATE,
        "import pyarrow.fs as fs",
        "return len(fs.LocalFileSystem().get_file_info(fs.FileSelector('conf')))",
        "the list of files in dags/conf",
        marks=needs("pyarrow"),
    ),
    "file that pyarrow misses": pytest.param(
        LATE,
        "import pyarrow.fs as fs",
        "return fs.LocalFileSystem().get_file_info('conf/b.txt').is_file",
        "the presence of dags/conf/b.txt",
        marks=needs("pyarrow"),
    ),
}


@pytest.mark.parametrize(("files", "above", "body", "named"), READS.values(), ids=READS)
def test_a_result_depends_on_what_was_read_and_on_nothing_else(attempt, files, above, body, named):
    unused = "import re\nPATTERN = re.compile('{0}')\nSETTINGS = open('notes.md').read()\nprint({0})"
    above += "\nimport unused"
    before = files | {"unused.py": unused.format(1), "notes.md": "1"}
    after = files | {"unused.py": unused.format(2), "notes.md": "2", "added.py": ""}
    first = attempt(body, before, 1, above)
    unrelated = attempt(body, after, 1, above, call="task(lambda x: 2, task_id='next')(t())")
    edited, reverted = attempt(body, after, 2, above), attempt(body, after, 1, above)
    assert [one.was_cached for one in (first, unrelated, edited, reverted)] == [False, True, False, True]
    assert result(first) == result(reverted) != result(edited)
    assert named in edited.cache_reason


UNSEEN = {
    "subprocess": ("return subprocess.check_output(['cat', 'a.txt'])", "it started a process"),
    "os.system": ("return os.system('exit $(cat a.txt)')", "it started a process"),
    "fork": (
        "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "  return pool.apply(Path('a.txt').read_text)",
        "it started a process",
    ),
    "ctypes": ("import ctypes; return ctypes.CDLL(None).access(b'a.txt', 0)", "it called a C library"),
}


@pytest.mark.parametrize(("body", "why"), UNSEEN.values(), ids=UNSEEN)
def test_what_cannot_be_seen_depends_on_the_whole_project_and_environment(attempt, bundle, body, why):
    files = {"a.txt": "1", "notes.md": "N"}
    assert attempt(body, files).cache_reason.endswith(f"depends on the whole project, since {why}.")
    assert attempt(body, files).was_cached
    assert f"the project, all of which counts since {why}, has changed" in attempt(body, files, 2).cache_reason
    bundle.runtime.run_environment = {"MODE": "fast"}
    assert not attempt(body, files).was_cached


def test_a_c_function_that_was_found_at_import_depends_on_the_whole_project(attempt):
    body, above = "return absolute(-1)", "import ctypes\nabsolute = ctypes.CDLL(None).abs"
    assert [attempt(body, {"notes.md": "N"}, number, above).was_cached for number in (1, 1, 2)] == [False, True, False]


def test_the_whole_project_counts_where_the_kernel_cannot_tell_what_was_opened(attempt, monkeypatch):
    monkeypatch.setattr(inotify, "IN_OPEN", 0)  # Which the kernel refuses.
    assert [attempt("return 1", {"notes.md": "N"}, number).was_cached for number in (1, 1, 2)] == [False, True, False]


def test_a_warning_does_not_make_a_result_depend_on_the_file_that_it_quotes(attempt):
    body = "import warnings; return len(warnings.formatwarning('', UserWarning, __file__, 1)) * 0 + 1"
    attempt(body)
    assert attempt(body, call="t() >> EmptyOperator(task_id='next')").was_cached


def test_pickling_an_object_does_not_make_a_result_depend_on_the_rest_of_its_module(attempt):
    body, above = (
        "return len(pickle.dumps(Model()) + pickle._dumps(Model()))",
        "import pickle\nclass Model: pass\nX = N",
    )
    assert [attempt(body, None, number, above).was_cached for number in (1, 2)] == [False, True]


def test_a_command_that_names_its_run_is_reused_only_in_that_run(attempt):
    body, files = "return subprocess.check_output(['sh', 'say.sh'])", {"say.sh": "echo $AIRFLOW_CTX_DAG_RUN_ID"}
    assert [attempt(body, files, run_id=name).was_cached for name in "aab"] == [False, True, False]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("return Variable.get('key', None)", "the Variable key"),
        ("return Connection.get('db').password", "the Connection db"),
        ("from airflow.sdk import conf\nreturn conf.get('team', 'colour')", "the setting [team] colour"),
        ("return os.environ.get('CACHE_TEST')", "the environment variable CACHE_TEST"),
        ("return os.path.expandvars('$CACHE_TEST')", "the environment variable CACHE_TEST"),
        ("return dict(os.environ)['CACHE_TEST']", "the environment variable CACHE_TEST"),
        (
            "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(1) as pool:\n"
            "  return pool.apply(Variable.get, ['key'])",
            "the Variable key",
        ),
    ],
)
def test_settings_count_by_value_and_their_values_are_never_stored(attempt, bundle, monkeypatch, body, named):
    def with_secret(secret):
        bundle.runtime.variables["key"] = secret
        bundle.runtime.connections["db"] = ConnectionRecord("db", password=secret)
        bundle.runtime.run_environment = {"CACHE_TEST": secret}
        monkeypatch.setenv("CACHE_TEST", secret)
        monkeypatch.setenv("RAYFLOW__TEAM__COLOUR", secret)
        return attempt(body.replace("return ", "return len(") + ")")

    outcomes = list(map(with_secret, ["hunter2", "hunter2", "hunter22"]))
    assert [one.was_cached for one in outcomes] == [False, True, False]
    assert outcomes[2].cache_reason.startswith(f"Missed: {named} has changed since d.t in r0.")
    stored = b"".join(map(bundle.runtime.storage.read, bundle.runtime.storage.files_under("cache")))
    assert named.split()[-1].encode() in stored and b"hunter2" not in stored


def test_what_a_secrets_backend_gives_counts_by_value(attempt, configure, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(backend_lookup, "has_run", False)
    file = tmp_path_factory.mktemp("secrets") / "variables.env"
    backend = "airflow.secrets.local_filesystem.LocalFilesystemBackend"
    configure(SECRETS__BACKEND=backend, SECRETS__BACKEND_KWARGS=f'{{"variables_file_path": "{file}"}}')

    def with_value(text):
        file.write_text(f"key={text}")
        return attempt("return Variable.get('key')").was_cached

    assert list(map(with_value, "aab")) == [False, True, False]


def test_a_variable_that_was_not_read_or_that_only_places_the_attempt_does_not_count(attempt, bundle, monkeypatch):
    body = "return [name in os.environ for name in ('CUDA_VISIBLE_DEVICES', 'RANK')]"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("RANK", "0")
    attempt(body, options="num_workers=1, num_gpus=1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("RANK")
    bundle.runtime.run_environment, bundle.runtime.variables = {"WANDB_API_KEY": "new"}, {"other": "1"}
    assert attempt(body, options="num_workers=1, num_gpus=1", order={"cache": "probe"}).was_cached
    assert "its request for CPUs or GPUs" in attempt(body, options="num_workers=1, num_gpus=2").cache_reason


@pytest.mark.parametrize("read", ["open(PLACE).read()", "subprocess.check_output(f'cat {PLACE}', shell=True)"])
def test_a_file_outside_the_project_counts_unless_the_task_wrote_it(attempt, tmp_path, read):
    above = f"PLACE, LOG = {str(tmp_path / 'data')!r}, Path({str(tmp_path / 'log')!r})"
    body = f"LOG.write_text(LOG.read_text() + 'ran '); return {read}"
    (tmp_path / "log").touch()
    outcomes = []
    for content in "aab":
        (tmp_path / "data").write_text(content)
        outcomes.append(attempt(body, above=above))
        (tmp_path / "log").write_text("")
    assert [one.was_cached for one in outcomes] == [False, True, False]
    assert f"{tmp_path / 'data'} has changed" in outcomes[2].cache_reason


@pytest.mark.parametrize("returned", ["PLACE", "[str(PLACE)]", "str(PLACE.parent)", "File(PLACE)", "Dir(PLACE.parent)"])
def test_a_result_that_names_a_file_elsewhere_holds_while_that_is_as_it_was_left(attempt, tmp_path, returned):
    (tmp_path / "shared").mkdir()
    above, body = (
        f"PLACE = Path({str(tmp_path / 'shared/model')!r})",
        f"PLACE.write_text('x' * size); return {returned}",
    )
    outcomes = [attempt(body, above=above, parameters="size", call=f"t({size})") for size in (1, 1, 2, 1)]
    assert [one.was_cached for one in outcomes] == [False, True, False, False]


def test_a_database_that_the_task_logs_to_is_no_input(attempt, tmp_path):
    database(path := tmp_path / "log.db", 1)
    body = f"import sqlite3; sqlite3.connect({str(path)!r}).executescript('insert into t values (1)'); return 1"
    assert [attempt(body).was_cached for _ in range(2)] == [False, True]


def test_other_resources_are_another_result(attempt):
    assert [attempt("return 1", options=f"num_gpus={n}").was_cached for n in (0, 0, 1)] == [False, True, False]


def test_what_is_wrapped_in_order_to_record_it_can_be_sent_to_a_pool(attempt):
    assert result(attempt("import pickle; return pickle.loads(pickle.dumps(os.stat)) is os.stat"))


@needs("torch")
@pytest.mark.slow
def test_pytorch_compiles_code_that_reads_the_environment(attempt):
    body = """
        import torch
        scaled = torch.compile(lambda x: x * int(os.environ.get("SCALE", "2")), backend="eager", fullgraph=True)
        return scaled(torch.ones(1)).item()
    """
    assert result(attempt(body)) == 2


def test_a_path_argument_counts_by_its_contents_though_the_task_never_opens_it(attempt, tmp_path):
    def was_cached(argument, number):
        (tmp_path / "lake").mkdir(exist_ok=True)
        (tmp_path / "lake/part").write_text(str(number))
        return attempt("return 1", {"conf/a": "N"}, number, parameters="paths", call=f"t([{argument}])").was_cached

    for argument in ("Path('conf')", "Path(__file__).parent / 'conf/a'", f"Path({str(tmp_path / 'lake')!r})"):
        assert [was_cached(argument, number) for number in (1, 1, 2)] == [False, True, False]


@pytest.mark.parametrize("spelling", ["{}", "f'cat {{{}}} | wc'", "f'cat {{{}.parent}}/*'", "f'{{{}}}.json'"])
def test_a_received_file_counts_by_its_name_and_contents_wherever_it_was_put(attempt, spelling):
    above = """
        import tempfile
        from rayflow.sdk.runtime import task_runtime
        def receive(context):
            path = Path(tempfile.mkdtemp(dir=task_runtime().scratch_folder()), 'model')
            path.write_text(context['params']['content'])
            context['task'].op_args = [SPELLING]
    """.replace("SPELLING", spelling.format("path"))
    runs = [
        attempt("return 1", None, 1, above, "pre_execute=receive", "t(0)", "model", conf={"content": content})
        for content in "aab"
    ]
    assert [one.was_cached for one in runs] == [False, True, False]
    assert "its argument model has changed" in runs[2].cache_reason


@pytest.mark.parametrize(
    ("body", "argument"),
    [
        ("return 1", "File(f'{URL}/part')"),
        ("return [one.open().read() for one in given.files()]", "Dir(URL)"),
        ("return Dir(URL).open('part').read()", "None"),
        ("return open(File(f'{URL}/part')).read()", "None"),
    ],
)
def test_data_elsewhere_counts_by_its_version(attempt, tmp_path, body, argument):
    (lake := tmp_path / "lake").mkdir()

    def was_cached():
        return attempt(body, above=f"URL = {lake.as_uri()!r}", parameters="given", call=f"t({argument})").was_cached

    (lake / "part").write_text("a")
    assert (was_cached(), was_cached()) == (False, True)
    (lake / "part").write_text("bb")
    assert not was_cached()


def test_what_another_rank_read_counts(attempt, monkeypatch):
    body, files = "return os.environ['RANK'] == '1' and open('a').read()", {"a": "N"}
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        attempt(body, files, options="num_workers=2", order={"rank": Rank(1, rank, {}), "attempt_id": rank + 1})
    probes = [attempt(body, files, number, options="num_workers=2", order={"cache": "probe"}) for number in (1, 2)]
    assert [one.was_cached for one in probes] == [True, False]


@pytest.mark.parametrize("is_loader_cached", [True, False])
def test_an_actors_result_depends_on_what_its_earlier_calls_read(bundle, monkeypatch, is_loader_cached):
    body = f"""
        @actor
        class Model:
            def __init__(self): self.weights = open('weights').read() + Variable.get('suffix')
            def load(self): pass
            def predict(self): return self.weights
        model = Model()
        model.load.override(cache={is_loader_cached})() >> model.predict.override(cache=True)()
    """
    found = []
    for count, (weights, suffix) in enumerate(["aa", "aa", "ba", "bb"]):
        bundle.root = bundle.root / str(count)
        bundle.write("dags/weights", weights)
        monkeypatch.chdir(bundle.root / "dags")
        bundle.runtime.variables["suffix"] = suffix
        run = bundle.run(body)
        found.append((run["predict"], run.outcomes["predict"].was_cached))
    assert found == [("aa", False), ("aa", True), ("ba", False), ("bb", False)]


def test_a_test_run_sees_the_files_of_its_callers_folder_change(bundle, monkeypatch):
    monkeypatch.chdir(bundle.root)
    body = """
        @task(cache=True)
        def read(): return Path('a').read_text(), uuid.uuid4().hex
        @task
        def write(text): Path('a').write_text(text)
        write('x') >> read() >> read() >> write('y') >> read()
    """
    run = bundle.test(body, before="import uuid\nfrom pathlib import Path")
    first, again, edited = (value(run, name) for name in ("read", "read__1", "read__2"))
    assert (again, edited[0]) == (first, "y")


def test_only_the_newest_results_of_a_key_are_kept(attempt, bundle, monkeypatch):
    monkeypatch.setattr(entries, "MOST_ENTRIES", 2)
    hits = [attempt("return open('a').read()", {"a": "N"}, number).was_cached for number in (1, 2, 3, 2, 1)]
    assert hits == [False, False, False, True, False]
    assert len(bundle.runtime.storage.files_under("cache/entries")) == 2


def test_the_reason_is_given_for_each_kind_of_outcome(attempt):
    def reason(call="t(0.1)", **options):
        return attempt("return lr", parameters="lr", call=call, **options).cache_reason

    assert reason() == "Missed: it has no earlier result."
    assert reason("t(lr=0.1)") == (
        "Reused the result of d.t in r0, since its code, its arguments and all that it read are unchanged."
    )
    assert reason("t(0.2)") == "Missed: its argument lr has changed since d.t in r0."
    assert reason(order={"cache": "refresh"}) == "Missed: it was cleared, which computes a result again."


def test_nothing_stays_hooked_after_the_attempt(attempt):
    hooked = os.stat, type(os.environ).__getitem__, __import__, set(os.supports_fd), set(os.environ)
    assert result(attempt("import shutil; shutil.copy2('a', 'b'); return os.stat in os.supports_fd", {"a": ""}))
    assert hooked == (os.stat, type(os.environ).__getitem__, __import__, os.supports_fd, set(os.environ))
