"""A result is reused when nothing that it depends on has changed, and only then."""

import os
import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from rayflow.model.protocol.work import Rank
from tests.extras import needs

HELPERS = {
    "tools": "import other\n__version__ = N\ndef used(): return N\ndef fixed(): return 0",
    "other": "def first(): return 0\ndef second(): return N",
    "script": "print(N)",
}
# What the file defines, and the body of its cached task. N is what gets edited.
EDITS = {
    "state beside a func": (
        "class Step:\n  def __init__(self): self.func, self.by = abs, N\nSTEP = Step()",
        "return STEP.by",
    ),
    "long pattern": ("import re\nWORDS = re.compile('a' * 300 + 'N')", "return WORDS.pattern"),
    "bound built-in": ("look_up = {'a': N}.get", "return look_up('a')"),
    "function attribute": ("def helper(): pass\nhelper.rate = N", "return helper.rate"),
    "dict subclass": ("class Config(dict):\n  def rate(self): return N\nC = Config()", "return C.rate()"),
    "set subclass": ("class Tags(set): pass\nTAGS = Tags([N])", "return list(TAGS)"),
    "default factory": ("import collections\nD = collections.defaultdict(lambda: N)", "return D.default_factory()"),
    "enum value": ("import enum\nclass Size(enum.Enum):\n  BIG = [N]", "return Size.BIG.value"),
    "inside a library object": (
        "import tools, types\nSTEPS = types.SimpleNamespace(step=tools.used)",
        "return STEPS.step()",
    ),
    "library closure": (
        "import functools\n@functools.singledispatch\ndef f(x): pass\nf.register(int, lambda x: N)",
        "return f(0)",
    ),
    "cannot be pickled": ("import queue\nQ = queue.Queue(N)", "return Q.maxsize"),
    "getattr on a module": ("import tools", "return getattr(tools, 'used')()"),
    "getattr on a local import": ("", "import tools as kit; return getattr(kit, 'used')()"),
    "module as an argument": ("import tools\ndef call(kit): return kit.used()", "return call(tools)"),
    "module reached twice": (
        "import tools\ndef one(): return tools.other.first()\ndef two(): return tools.other.second()",
        "return one() + two()",
    ),
    "module dunder": ("import tools", "return tools.__version__"),
    "globals": ("RATE = N", "return globals()['RATE']"),
    "import by name": ("import importlib", "return importlib.import_module('tools').used()"),
    "script": ("from pathlib import Path", "return (Path(__file__).parent / 'script.py').read_text()"),
    "default_args": ("d.default_args['rate'] = N", "return d.default_args['rate']"),
    "pydantic": ("import pydantic\nclass Config(pydantic.BaseModel):\n  rate: int = N", "return Config().rate"),
    "dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n  rate: int\nC = Config(N)",
        "return C.rate",
    ),
    "subclasses": ("class Base: pass\nclass One(Base): rate = N", "return Base.__subclasses__()[0].rate"),
    "class docstring": ("class Prompt:\n  'Answer in N words.'", "return Prompt.__doc__"),
    "assigned docstring": ("def tool(): pass\ntool.__doc__ = 'N'", "return tool.__doc__"),
    "annotation": ("def tool(x: 'N'): pass", "return tool.__annotations__"),
    "state left out of a pickle": (
        "class Model:\n  def __getstate__(self): return {}\nM = Model()\nM.rate = N",
        "return M.rate",
    ),
    "beside a lock": (
        "import threading, types\nS = types.SimpleNamespace(inner={'lock': threading.Lock(), 'rate': N})",
        "return S.inner['rate']",
    ),
    "lru_cache": ("import functools\n@functools.lru_cache\ndef rate(): return N", "return rate()"),
}


@pytest.fixture
def attempt(bundle):
    """Run a new version of the code, in a folder of its own as on a worker. Return the outcome of the task t."""
    versions = iter(bundle.root / str(number) for number in range(9))

    def attempt(body, number=1, **run):
        bundle.root = next(versions)
        for name, source in HELPERS.items():
            bundle.write(f"dags/{name}.py", re.sub(r"\bN\b", str(number), source))
        body = re.sub(r"\bN\b", str(number), body)
        return bundle.run(body, **run).outcomes["t"]

    return attempt


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_changes_the_result_is_noticed(attempt, edit):
    body = "{}\n@task(cache=True)\ndef t():\n  {}\nt()".format(*EDITS[edit])
    first, again, edited = attempt(body), attempt(body, run_id="again"), attempt(body, 2)
    assert (first.error, again.was_cached, edited.was_cached) == (None, True, False)
    assert first.values == again.values != edited.values


@pytest.mark.parametrize(
    "body",
    [
        "@task(cache=True)\ndef t():\n  from rayflow import get_current_context as now; return now()['run_id']\nt()",
        "import rayflow\n@task(cache=True)\ndef t(): return rayflow.get_current_context()['run_id']\nt()",
        "@task(cache=True)\ndef t(triggering_asset_events): return len(triggering_asset_events)\nt()",
        "@task(cache=True, outlets=[Asset('a')])\ndef t(): yield Metadata(Asset('a'), {'rows': 1})\nt()",
        "class Op(BaseOperator):\n  def execute(self, context): return context['run_id']\nOp('t', cache=True)",
    ],
)
def test_what_can_read_its_run_is_reused_only_in_that_run(attempt, body):
    assert [attempt(body, run_id=name).was_cached for name in "aab"] == [False, True, False]


def test_an_operator_is_known_by_the_attributes_that_its_code_uses(attempt):
    body = """
        class Op(BaseOperator):
            def __init__(self, rate, **options):
                super().__init__(**options)
                self._rate = rate

            def execute(self, context):
                return self._rate

        Op(N, task_id='t', cache=True)
    """
    attempt(body)
    assert attempt(body, run_id="later", logical_date=datetime(2025, 1, 1, tzinfo=UTC)).was_cached
    assert not attempt(body, 2).was_cached


def test_a_result_that_a_hook_refused_is_not_kept_and_a_hook_sees_one_that_was(attempt):
    body = """
        def check(context, result):
            assert result == 5 and context['run_id'] != 'refused'
        task(lambda: 5, task_id='t', cache=True, post_execute=check)()
    """
    outcomes = [attempt(body, run_id=name) for name in ("refused", "a", "b")]
    assert [(one.state, one.was_cached) for one in outcomes] == [
        ("failed", False),
        ("success", False),
        ("success", True),
    ]


def test_a_gangs_result_is_reused_only_if_every_rank_succeeded(attempt):
    body = "task(lambda: 5, task_id='t', cache=True, num_workers=2)()"
    attempt(body, order={"rank": Rank(1, 0, {})})
    assert not attempt(body, order={"cache": "probe"}).was_cached
    attempt(body, order={"rank": Rank(1, 1, {}), "attempt_id": 2})
    assert attempt(body, order={"cache": "probe"}).was_cached


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("(one for one in [1])", "builtins.generator"),
        ("__import__('sqlite3').connect(':memory:')", "sqlite3.Connection"),
    ],
)
def test_a_task_with_a_value_that_cannot_be_compared_runs_and_says_so(attempt, value, kind):
    body = f"HELD = [{value}]\n@task(cache=True)\ndef t(): return len(HELD)\nt()"
    _, again = attempt(body), attempt(body)
    assert (again.state, again.was_cached) == ("success", False)
    assert again.cache_reason == f"Not cached, because it cannot compare the {kind} in HELD in dags/main.py."


# It prints the digests of equal values that were built in different ways, one group to a line.
DIGESTS = """
import collections, copy, dataclasses, enum, pickle, re, types, typing
from rayflow.sdk.cache.state.fingerprints import Fingerprint
from rayflow.sdk.cache.state.loaded_modules import LoadedModules
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.runtime import WorkingFolder

def show(*values):
    project = Project(types.SimpleNamespace(working_folder=lambda: WorkingFolder(None)))
    print(*{Fingerprint(project, LoadedModules(project), "/scratch", {}).of(value).hex() for value in values})

names = {f"c{number}" for number in range(300)}
"""
PLAIN = """
import pydantic

Size = enum.Enum("Size", "S M L XL")

@dataclasses.dataclass
class Options:
    tags: typing.Optional[frozenset] = frozenset("abcdef")
    scale: typing.Callable = lambda x: x

show(collections.defaultdict(set, numeric=names), collections.defaultdict(set, numeric=set(sorted(names))))
show(types.SimpleNamespace(inner=collections.deque([names])))
class Settings(pydantic.BaseModel):
    rate: int = 1

    @pydantic.field_validator("rate")
    @classmethod
    def check(cls, rate):
        return rate

show(Settings(), Settings())
show(set(Size), set(reversed(Size)))
show(Options(), Options())
show([names, names], [names, copy.deepcopy(names)])
show(["ab"] * 300, ["".join("ab") for _ in range(300)])
"""
LEARNING = """
import numpy, pandas, pyarrow, scipy.sparse, sklearn.ensemble, sklearn.pipeline, sklearn.preprocessing, torch

def show_with_copy(value):
    show(value, pickle.loads(pickle.dumps(value)))

grid = numpy.arange(12.0).reshape(3, 4)
show(grid, numpy.asfortranarray(grid), numpy.repeat(grid, 2, axis=0)[::2])
pieces = pandas.DataFrame({"a": [1.0, 2.0]})
pieces["b"] = [3.0, 4.0]
show(pieces, pieces.copy())
show_with_copy(pandas.DataFrame({"t": ["a", None], "c": pandas.Categorical("a b".split()), "s": [names, 1]}))
show_with_copy(pandas.Series(pandas.date_range("2024-01-01", periods=3, tz="UTC")))
show_with_copy(pyarrow.table({"a": [1, None], "b": ["x", "y"]}))
show_with_copy(scipy.sparse.csr_matrix(grid))
forest = sklearn.ensemble.RandomForestClassifier(2, random_state=0)
show_with_copy(sklearn.pipeline.make_pipeline(sklearn.preprocessing.StandardScaler(), forest).fit(grid, [0, 1, 0]))
torch.manual_seed(0)
show_with_copy(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).to(torch.bfloat16))
show_with_copy(torch.eye(3).to_sparse())
show(torch.compile(lambda: 1), torch.compile(lambda: 1))
show(torch.eye(3).T, torch.eye(3))
show(torch.no_grad()(lambda: torch.float32), torch.no_grad()(lambda: torch.float32))
"""


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(PLAIN, id="plain"),
        pytest.param(LEARNING, id="learning", marks=[pytest.mark.slow, needs("pandas", "pyarrow", "sklearn", "torch")]),
    ],
)
def test_equal_values_have_one_digest_in_every_process(tmp_path, values):
    (script := tmp_path / "digests.py").write_text(DIGESTS + values)
    command = [sys.executable, script]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, text=True) for seed in "12"
    )
    assert first.splitlines() == second.splitlines() == first.split()
    assert len(set(first.split())) == len(first.split())
