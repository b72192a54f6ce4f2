"""What is proved may share a process. Generated programs check that against a process for each attempt."""

import random
import sys
import textwrap

import pytest

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.worker.proof.loading import LoadProof
from rayflow.worker.proof.tasks import why_unproved

HEAD = """
import datetime, decimal, json, logging, math, os, random, re, time
from pathlib import Path
from rayflow import *
LIMIT, NAMES, TABLE, log = 3, ("a", "b"), {"a": [1]}, logging.getLogger(__name__)
def double(number): return 2 * number
def remember(number, seen=[]):
    seen.append(number)
    return len(seen)
def make_counter():
    count = 0
    def counter():
        nonlocal count
        count += 1
        return count
    return counter
counter = make_counter()
"""


@pytest.fixture
def prove(tmp_path):
    """Return why the file's loading is unproved, and why each of its tasks is."""

    def prove(source):
        (tmp_path / "dags").mkdir(exist_ok=True)
        (tmp_path / "dags/main.py").write_text(source)
        proof = LoadProof(tmp_path)
        with CodeScope(tmp_path) as scope:
            with proof.watching():
                dags = scope.load("dags/main.py")
            return proof.why_unproved(), {task.task_id: why_unproved(task) for d in dags.values() for task in d.tasks}

    return prove


def one_task(signature, body, call="work(1)", options=""):
    function = f"@task({options})\ndef work({signature}):\n{textwrap.indent(body, '    ')}"
    return f"{HEAD}\n{function}\nwith DAG('d'):\n    {call}\n"


@pytest.mark.parametrize(
    "signature, body",
    [
        ("x", "return double(x) + LIMIT"),
        ("x", "found = {}\nfor name in NAMES:\n    found.setdefault(name, []).append(f'{x:03}')\nreturn found"),
        ("x", "return max(sorted([x, 2], key=lambda n: -n)) + TABLE['a'][0] + math.sqrt(x)"),
        ("x", "import json\nfrom datetime import timedelta\nreturn json.dumps(timedelta(days=x).total_seconds())"),
        ("x, ti, ds, params", "ti.xcom_push('k', [ds, params.get('n'), ti.xcom_pull('other'), ti.map_index])"),
        ("x, **context", "log.info('%s', context['ds'])\nprint(Variable.get('v'), os.environ['HOME'])"),
        ("x, dag_run, **context", "return '{:>4} {}'.format(context.get('ds'), dag_run.conf.get('n', time.time()))"),
        ("x", "try:\n    assert re.match('a', str(x))\nexcept AssertionError:\n    raise AirflowSkipException"),
    ],
)
def test_glue_is_proved(prove, signature, body):
    assert prove(one_task(signature, body)) == (None, {"work": None})


@pytest.mark.parametrize(
    "body",
    [
        "global LIMIT\nLIMIT = x",
        "TABLE['b'] = x",
        "alias = TABLE['a']\nalias += [x]",
        "list(map(TABLE['a'].append, [x]))",
        "return remember(x)",
        "return counter()",
        "double.calls = x",
        "return double.__globals__",
        "return getattr(math, 'pi')",
        "return '{0.__globals__}'.format(double)",
        "module = os\nreturn module.getenv('A')",
        "os.environ['A'] = 'b'",
        "os.remove('file')",
        "return (os if x else math).pow",
        "return random.random()",
        "return time.process_time()",
        "return decimal.Decimal(x) / 3",
        "import socket",
        "from os import environ\nenviron.clear()",
        "class Local: pass",
        "return open('file').read()",
        "log.setLevel(0)",
        "yield x",
    ],
)
def test_code_that_may_touch_state_is_not(prove, body):
    load, tasks = prove(one_task("x", body))
    assert load is None and tasks["work"]


@pytest.mark.parametrize(
    "signature, call, options",
    [
        ("dag", "work()", ""),
        ("**context", "work()", ""),
        ("x", "work('{{ macros.random() }}')", ""),
        ("x", "work(object())", ""),
        ("x", "work.expand(x=task(lambda: [1], task_id='list')().map(remember))", ""),
        ("x", "work(1)", "on_success_callback=print"),
        ("x", "work(1)", "isolated=True"),
        ("x", "work(1)", "cache=True"),
    ],
)
def test_nor_is_a_task_that_is_given_more_than_plain_data(prove, signature, call, options):
    assert prove(one_task(signature, f"return str({signature.strip('*')})", call, options))[1]["work"]


@pytest.mark.parametrize(
    "top_level",
    [
        "FOLDER = Path(__file__).parent / os.environ.get('STAGE', 'test')",
        "import pendulum\nSTART = pendulum.datetime(2027, 1, 1, tz='UTC') + datetime.timedelta(days=1)",
        "def typed(rng: random.Random) -> decimal.Decimal: return time.time()",
        "if __name__ == '__main__':\n    print(time.time())",
        "for name in NAMES:\n    globals()[name] = DAG(name, default_args={'retries': 1})",
        "for name in NAMES:\n    globals()[f'dag_{name:>3}' + NAMES[0]] = DAG(name)",
        "from airflow.sdk import dag, task_group\n@dag(schedule=None)\ndef other():\n"
        "    task_group('g')(lambda: EmptyOperator(task_id='e', trigger_rule=TriggerRule.ALL_DONE))()\n"
        "other()",
        "class Own(BaseOperator):\n    def __init__(self, size, **kwargs):\n        super().__init__(**kwargs)\n"
        "        self.size = size\nOwn(1, task_id='own')",
    ],
)
def test_a_file_that_only_defines_things_is_proved(prove, top_level):
    assert prove(f"{HEAD}\n{top_level}")[0] is None


@pytest.mark.parametrize(
    "top_level",
    [
        "NOW = time.time()",
        "from time import time as clock\nNOW = clock()\nclock = None",
        "def stamp():\n    import time as clock\n    return clock.time()\nNOW = stamp()",
        "NOW = datetime.datetime.now()",
        "STAGE = Variable.get('stage', 'test')",
        "TEXT = Path(__file__).read_text()",
        "decimal.getcontext()",
        "print('loading')",
        pytest.param(
            "def typed(moment: time.time()): pass",
            marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="Annotations are not evaluated"),
        ),
        "class Own:\n    def __init__(self):\n        self.born = time.time()\nOwn()",
        "math.mine = 1",
        "ID = id(TABLE)",
        "globals()['TABLE']['b'] = 1",
        "TABLE[globals()['LIMIT']] = 1",
    ],
)
def test_a_file_whose_loading_may_vary_or_act_is_not(prove, top_level):
    assert prove(f"{HEAD}\n{top_level}")[0]


PURE = [
    *("x + 1", "x * LIMIT % 7", "double(x)", "len(str(x))", "sum(n * x for n in range(4))", "int(math.sqrt(x))"),
    *("len(TABLE['a'])", "len(json.dumps(TABLE))", "len(given)", "x if x % 2 else len(NAMES)", "len(params['list'])"),
    *("len(os.getenv('MARK', ''))", "len(own)", "ti.map_index"),
]
PEEKING = ["remember(x)", "counter()", "decimal.getcontext().prec", "int(math.pi)", "len(double.__dict__)"]
STATEMENTS = [
    *("own.append(x)", "own += [x]", "given.append(x)", "params['list'].append(x)", "print(x)"),
    *("own = TABLE['a']", "own = given", "own = list(TABLE['a'])", "own = (lambda: TABLE)()['a']"),
    *("own[:0] = [x]", "for item in list(own)[:2]: own.insert(0, item)", "TABLE[str(x)] = x"),
]
MEDDLING = ["os.environ['MARK'] = 'x'", "decimal.getcontext().prec = 5", "math.pi = 4", "double.mark = x"]


def program(draw, number):
    def expression():
        return draw.choice(PEEKING if draw.random() < 0.06 else PURE)

    def statement():
        if draw.random() < 0.5:
            return f"x = abs({expression()} {draw.choice('+-*')} {expression()})"
        return draw.choice(MEDDLING if draw.random() < 0.1 else STATEMENTS)

    lines = ["own = []", *(statement() for _ in range(draw.randint(1, 5))), "return [x, len(own), len(given)]"]
    return f"def program_{number}(x, given, params, ti):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.slow
def test_generated_programs_give_what_they_give_in_a_process_each(rayflow, prove):
    draw, count = random.Random(14), 80
    source = HEAD + "".join(program(draw, number) for number in range(count))
    source += f"""
PROGRAMS = [{", ".join(f"program_{number}" for number in range(count))}]
with DAG("generated", params={{"list": [0]}}):
    for name, isolated in [("shared", False), ("isolated", True)]:
        outputs = [
            task(function, task_id=f"{{name}}_{{number}}", isolated=isolated).partial(given=[0]).expand(x=[1, 2, 3])
            for number, function in enumerate(PROGRAMS)
        ]
        task(lambda outputs: outputs, task_id=name)(outputs)
"""
    load, tasks = prove(source)
    proved = [number for number in range(count) if tasks[f"shared_{number}"] is None]
    assert load is None and count / 4 < len(proved) < count * 3 / 4
    rayflow.write("generated.py", source)
    rayflow.unpause("generated")
    run = rayflow.trigger("generated")
    assert run.wait() == "success"
    assert run.value("shared") == run.value("isolated")
