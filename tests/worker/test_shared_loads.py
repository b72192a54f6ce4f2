"""One load of a file that generates many DAGs serves all their tasks, unless loads could differ."""

import json
import os
import subprocess
import sys
import textwrap
import time

import pytest

from rayflow.worker import load_slots
from tests.deployment import Deployment

GENERATOR = """
from datetime import datetime, timedelta
from airflow.sdk import DAG, TaskGroup, dag, task
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator

def make(name):
    @dag(name, schedule="0 3 * * *", start_date=datetime(2024, 1, 1), default_args={"retry_delay": timedelta(1)})
    def made():
        with TaskGroup("group"):
            BashOperator(task_id="bash", bash_command="echo {{ ds }}") >> task(lambda: name, task_id="name")()
        PythonOperator(task_id="python", python_callable=print, op_args=[name])
    return made()

for name in NAMES:
    globals()[f"dag_{name}"] = make(name)
"""
# Audit hooks cannot be removed, so each load gets a process. It prints why each file's load is unproved.
PROVE = """
import json, os, sys, yaml, numpy
from pathlib import Path
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.client.execution_api import ExecutionApi
from rayflow.worker.process import template
from rayflow.worker.proof.bytecode import Unproved
from rayflow.worker.proof.effects import EffectProof
from rayflow.worker.proof.loading import LoadProof

root = Path(sys.argv[1])
os.chdir(root / "dags")
for file in root.glob("dags/case_*.py"):
    if os.fork():
        os.wait()
        continue
    lines, effects = LoadProof(root), EffectProof(root, ExecutionApi(""))
    with CodeScope(root) as scope:
        with effects.watching(), lines.watching():
            assert scope.load(f"dags/{file.name}")
        try:
            why = effects.check(*lines.names_used())
        except Unproved as reason:
            why = str(reason)
        found = [lines.why_unproved(), why, lines.why_unproved(may_read=True)]
    file.with_suffix(".why").write_text(json.dumps(found))
    os._exit(0)
"""
HERE = "import json, os\nfrom pathlib import Path\nHERE, NAMES = Path(__file__).resolve().parent, ['a', 'b']\n"
STEADY = {
    "list": "",
    "json": "NAMES = json.load(open(os.path.join(os.path.dirname(__file__), 'names.json')))",
    "yaml": "import yaml\nwith (HERE / 'names.json').open() as file:\n    NAMES = yaml.safe_load(file)",
    "c_yaml": "import yaml\nNAMES = yaml.load((HERE / 'names.json').read_text(), yaml.CSafeLoader)",
    "folder": "import glob\nNAMES = [one.stem for one in HERE.glob('*.json') if one.exists()]\nglob.glob(f'{HERE}/*')",
    "csv": "import csv, copy\nNAMES = copy.deepcopy(next(csv.reader(['a,b'])))\nprint(NAMES)",
    "jinja": "import jinja2\nNAMES = [jinja2.Template('{{ name | upper }}').render(name='a')]",
    "helper": "from helper import SPECS\nNAMES = [getattr(spec, 'label') for spec in SPECS]",
    "unused_library": "import numpy as np\ndef later(data: np.ndarray): return np.random.rand()",
    "patching": "json.mark = 1",
    "pendulum": "import pendulum, logging\nlog = logging.getLogger(__name__)\npendulum.datetime(2024, 1, 1, tz='CET')",
}
UNSTEADY = {
    "clock": "import time\nNOW = time.time()",
    "clock_in_a_library": "import pendulum\nNOW = getattr(pendulum, 'to' + 'day')()",
    "clock_by_compiled_code": "import functools, time\nNOW = functools.partial(time.time)()",
    "now_by_compiled_code": "import functools, datetime\nNOW = functools.partial(datetime.datetime.now)()",
    "clock_in_a_helper": "import clocked",
    "random": "import random\nNUMBER = random.random()",
    "cython": "import numpy\nNUMBER = numpy.random.rand()",
    "uuid": "import uuid\nID = uuid.uuid4()",
    "pid": "PID = os.getpid()",
    "other_file": "TEXT = Path('/etc/passwd').read_text()",
    "other_file_sought": "IS_THERE = os.path.exists('/no/such/flag')",
    "writes": "(HERE / 'made.txt').write_text('')",
    "keeps_a_file_open": "FILE = open(HERE / 'names.json')",
    "socket": "import socket\nsocket.socket().close()",
    "thread": "import threading\nthreading.Thread(target=int).start()",
    "working_folder": "ROOT = os.getcwd()",
    "parsing_context": "from airflow.sdk import get_parsing_context\nWANTED = get_parsing_context().dag_id",
    "cython_by_name": "import importlib\nNUMBER = importlib.import_module('numpy').random.rand()",
    "cython_by_the_builtin": "NUMBER = __import__('numpy').random.rand()",
    "finalizer": "class Tracker:\n    def __del__(self): pass",
    "exit_handler": "import atexit\natexit.register(int)",
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    (dags := tmp_path_factory.mktemp("effects") / "dags").mkdir()
    (dags / "names.json").write_text('["a", "b"]')
    (dags / "clocked.py").write_text("import time\nNOW = time.monotonic()")
    helper = "from dataclasses import dataclass\n@dataclass\nclass Spec:\n    label: str\nSPECS = [Spec('a')]"
    (dags / "helper.py").write_text(helper)
    for name, source in (STEADY | UNSTEADY).items():
        (dags / f"case_{name}.py").write_text(f"{HERE}{source}\n{GENERATOR}")
    subprocess.run([sys.executable, "-c", PROVE, dags.parent], check=True)
    return lambda name: json.loads((dags / f"case_{name}.why").read_text())


@pytest.mark.parametrize("name", STEADY)
def test_a_load_that_only_computes_and_reads_its_snapshot_is_proved_by_its_effects(verdicts, name):
    assert verdicts(name)[1] is None


@pytest.mark.parametrize("name", UNSTEADY)
def test_any_other_is_not(verdicts, name):
    assert all(verdicts(name)[:2])


def test_glue_needs_no_fork_after_a_load_that_does_no_more_than_read_its_config(verdicts):
    assert [name for name in STEADY if verdicts(name)[2]] == ["c_yaml", "jinja", "helper", "patching"]


MANY = """
import json, os, sys
from pathlib import Path
from rayflow import DAG, Variable, task
{}
SEEN = []

def report(ti):
    SEEN.append(ti.task_id)
    frame = sys._getframe()
    while frame.f_code.co_name != "_become_attempt":
        frame = frame.f_back
    return [frame.f_locals["self"]._spec.mode != "reload", len(SEEN), CONFIG, len(MADE)]

MADE = []
for number in range(30):
    if WANTED in (None, f"{{NAME}}_{{number}}"):
        with DAG(f"{{NAME}}_{{number}}") as made:
            task(report, task_id="first")() >> task(report, task_id="second")()
        MADE.append(made)
"""


def reports(rayflow, dag_id):
    """Of each task: whether its file was loaded before it forked, how many tasks it sees, its config and its DAGs."""
    rayflow.unpause(dag_id)
    run = rayflow.trigger(dag_id)
    assert run.wait() == "success"
    assert run.value("first") == run.value("second")
    return run.value("first")


def test_tasks_share_the_load_of_a_config_and_nothing_else(rayflow):
    rayflow.write("config.json", '"from the file"')
    head = "NAME, WANTED, CONFIG = 'filed', None, json.load(open(Path(__file__).with_name('config.json')))"
    rayflow.write("filed.py", MANY.format(f"{head}\nprint('loading')"))
    assert reports(rayflow, "filed_3") == [True, 1, "from the file", 30]
    assert rayflow.runs("filed_3")[0].log("second") == "loading"


def test_a_load_that_read_a_variable_is_shared_until_that_changes(rayflow):
    rayflow.call("POST", "/variables", {"key": "generator", "value": "old"})
    rayflow.write("varied.py", MANY.format("NAME, WANTED, CONFIG = 'varied', None, Variable.get('generator')"))
    assert reports(rayflow, "varied_3") == [True, 1, "old", 30]
    rayflow.call("PATCH", "/variables/generator", {"key": "generator", "value": "new"})
    assert reports(rayflow, "varied_3") == [False, 1, "new", 30]


def test_a_file_that_is_loaded_for_each_attempt_is_told_which_dag_is_wanted(rayflow):
    head = """
        from airflow.sdk import get_parsing_context
        NAME, WANTED, CONFIG = 'told', get_parsing_context().dag_id, os.getpid() > 0
    """
    rayflow.write("told.py", MANY.format(textwrap.dedent(head)))
    assert reports(rayflow, "told_3") == [False, 1, True, 1]


def test_a_worker_does_not_join_those_that_have_long_been_loading_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with load_slots.load_slot(tmp_path, "large"):
        monkeypatch.setattr(time, "time", lambda: 2**40)
        with load_slots.load_slot(tmp_path, "other"), pytest.raises(load_slots.NoLoadSlot):
            load_slots.load_slot(tmp_path, "large").__enter__()
    with load_slots.load_slot(tmp_path, "large"):
        pass


@pytest.mark.slow
def test_a_secret_that_a_shared_load_took_from_the_environment_is_masked(tmp_path):
    site = Deployment(tmp_path, core__executor="LocalExecutor")
    site.environ["DB_PASSWORD"] = "hunter2-Zq81xk"
    with site:
        source = """
            import os
            from rayflow import DAG, task
            URL = "db:" + os.environ["DB_PASSWORD"]
            with DAG("reading"):
                task(lambda: print(URL) or URL, task_id="show")()
        """
        site.write("reading.py", source)
        site.unpause("reading")
        run = site.trigger("reading")
        assert (run.wait(), run.value("show"), run.log("show")) == ("success", "db:***", "db:***")
