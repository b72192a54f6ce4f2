"""The less public parts of Airflow that production DAG files and libraries reach for."""

import asyncio
import subprocess

import pytest

from rayflow import DagBag
from rayflow.operators.virtualenv import prepare_virtualenv
from rayflow.sdk.secrets import masking
from rayflow.sdk.secrets.connections import BaseHook, Connection
from tests.sdk.harness import DATE, run_summary

AIRFLOW_2 = """\
from airflow import DAG
from airflow.decorators import dag, task
from airflow.operators.dummy import DummyOperator
from airflow.utils.task_group import TaskGroup
"""


def loaded(bundle, source):
    bundle.write("dags/main.py", source)
    bag = DagBag(bundle.root / "dags")
    assert bag.import_errors == {}
    return bag.dags


@pytest.mark.parametrize(
    ("imports", "of_dag", "of_group"),
    [
        (
            "from airflow.models.dag import DagContext\nfrom airflow.utils.task_group import TaskGroupContext",
            "get_current_dag()",
            "get_current_task_group(None)",
        ),
        (
            "from airflow.sdk.definitions._internal.contextmanager import DagContext, TaskGroupContext",
            "get_current()",
            "get_current()",
        ),
    ],
)
def test_a_helper_can_ask_which_blocks_are_open(bundle, imports, of_dag, of_group):
    source = f"""
def here():
    return DagContext.{of_dag}, TaskGroupContext.{of_group}
assert here() == (None, None)
with DAG("d") as d:
    assert here() == (d, d.task_group)
    with TaskGroup("g") as g:
        assert here() == (d, g)
"""
    assert list(loaded(bundle, AIRFLOW_2 + imports + source)) == ["d"]


def test_blocks_can_be_opened_and_closed_by_calls(bundle):
    source = """
from airflow.models.dag import DagContext
from airflow.utils.task_group import TaskGroupContext
DagContext.push_context_managed_dag(DAG("d"))
TaskGroupContext.push_context_managed_task_group(TaskGroup("g"))
DummyOperator(task_id="inside")
TaskGroupContext.pop_context_managed_task_group()
assert TaskGroupContext.pop_context_managed_task_group() is None
DummyOperator(task_id="outside")
DagContext.pop_context_managed_dag()
"""
    assert loaded(bundle, AIRFLOW_2 + source)["d"].task_ids == ["g.inside", "outside"]


def test_the_starred_arguments_of_a_dag_function_are_params(bundle):
    source = "@dag\ndef d(size=1, *args, **kwargs):\n    assert kwargs.keys() == {'args', 'kwargs'}\nd()"
    assert loaded(bundle, AIRFLOW_2 + source)["d"].params.dump() == {"size": 1, "args": [], "kwargs": {}}


def test_a_group_sorts_its_children(bundle):
    source = """
with DAG("d"):
    last = DummyOperator(task_id="last")
    with TaskGroup("middle") as middle:
        DummyOperator(task_id="a") >> DummyOperator(task_id="b")
    DummyOperator(task_id="first") >> middle >> last
"""
    made = loaded(bundle, AIRFLOW_2 + source)["d"]
    assert [one.node_id for one in made.task_group.topological_sort()] == ["first", "middle", "last"]
    assert made.task_group["middle"].get_direct_relative_ids(upstream=True) == {"first"}


def test_a_task_triggers_a_run_without_an_operator(bundle):
    bundle.runtime.runs = {"taken": run_summary("taken", "success")}
    bundle.runtime.get_run_conf = lambda dag_id, run_id: "{}"
    body = """
        from airflow.api.client.local_client import Client
        from airflow.api.common.trigger_dag import trigger_dag
        from airflow.exceptions import DagRunAlreadyExists

        @task
        def start(logical_date):
            run = trigger_dag("other", "one", '{"n": 1}', logical_date.replace(microsecond=7))
            try:
                trigger_dag(dag_id="other", run_id="taken")
            except DagRunAlreadyExists:
                described = Client(None, None).trigger_dag("other", run_id="two")
                return [run.run_id, run.state.value, described["dag_run_id"]]
        start()
    """
    assert bundle.run(body, imports=AIRFLOW_2)["start"] == ["one", "queued", "two"]
    first, second = bundle.runtime.requests
    assert (first.dag_id, first.conf, first.logical_date) == ("other", {"n": 1}, DATE)
    assert second.logical_date is not None


def test_a_run_cannot_be_triggered_as_a_file_loads(bundle):
    source = "from airflow.api.common.trigger_dag import trigger_dag\ntrigger_dag('other')"
    assert "only in a task" in bundle.parse(source).error


def test_subclasses_find_what_airflows_operators_have(bundle):
    body = """
        from airflow.models import SkipMixin
        from airflow.operators.bash import BashOperator
        from airflow.sensors.base import BaseSensorOperator
        from airflow.utils.operator_helpers import AIRFLOW_VAR_NAME_FORMAT_MAPPING as NAMES

        class AsInAirflow3(SkipMixin, BaseSensorOperator): ...

        class Gate(BaseSensorOperator):
            def poke(self, context):
                self.skip(context["dag_run"], context["logical_date"], self.downstream_list)
                return True

        class Shell(BashOperator):
            def execute(self, context):
                command = ["bash", "-c", self.bash_command]
                return self.subprocess_hook.run_command(command, env=self.get_env(context)).output

        Gate(task_id="gate") >> task(print, task_id="after")()
        Shell(task_id="shell", bash_command="echo $" + NAMES["AIRFLOW_CONTEXT_TASK_ID"]["env_var_format"])
    """
    run = bundle.run(body, imports=AIRFLOW_2)
    assert run["shell"] == "shell" and run.outcomes.keys() == {"gate", "shell"}


def test_a_mapped_operator_takes_the_arguments_of_its_mixins(bundle):
    body = """
        from airflow.models import BaseOperator

        class Selecting:
            def __init__(self, select=None, prefix=""):
                self.text = prefix + select

        class Build(Selecting, BaseOperator):
            def __init__(self, **kwargs):
                Selecting.__init__(self, kwargs.pop("select"), kwargs.pop("prefix"))
                BaseOperator.__init__(self, **kwargs)

            def execute(self, context):
                return self.text

        Build.partial(task_id="build", prefix="+").expand(select=["a", "b"])
    """
    assert bundle.run(body, imports=AIRFLOW_2)["build"] == ["+a", "+b"]


def test_a_connection_can_be_changed_and_its_new_secrets_are_masked(monkeypatch):
    hidden = set()
    monkeypatch.setattr(masking, "hide_all", hidden.update)
    made = Connection("c", "http", host="h")
    made.set_password("a-new-password")
    made.set_extra('{"password": "a-new-token"}')
    assert made.to_dict(prune_empty=True) == {
        "conn_id": "c",
        "conn_type": "http",
        "host": "h",
        "password": "a-new-password",
        "extra": {"password": "a-new-token"},
    }
    assert hidden >= {"a-new-password", "a-new-token"}


def test_a_connection_is_tested_by_its_hook(monkeypatch):
    works, why = Connection("c", "unheard_of").test_connection()
    assert not works and "unheard_of" in why

    class Hook:
        def test_connection(self):
            return True, "fine"

    monkeypatch.setenv("AIRFLOW_CONN_C", "mine://host")
    monkeypatch.setattr(Connection, "get_hook", lambda self, hook_params=None: Hook())
    assert Connection.get("c").test_connection() == (True, "fine")
    assert isinstance(asyncio.run(BaseHook.aget_hook("c")), Hook)


def test_a_prepared_virtualenv_keeps_the_other_files_of_its_folder(tmp_path):
    (tmp_path / "lock").touch()
    (tmp_path / "wanted.txt").write_text("pytest")
    python = prepare_virtualenv(str(tmp_path), None, True, None, str(tmp_path / "wanted.txt"), index_urls=[])
    prefix = subprocess.check_output([python, "-c", "import sys, pytest; print(sys.prefix)"], text=True)
    assert prefix.strip() == str(tmp_path) and (tmp_path / "lock").exists()


def test_of_two_dags_with_one_id_in_a_file_the_last_counts(bundle):
    parsed = bundle.parse(AIRFLOW_2 + "for name in 'ab':\n    with DAG('d'): DummyOperator(task_id=name)")
    assert [one.task_id for made in parsed.dags for one in made.tasks] == ["b"]
    assert "takes its place" in parsed.warnings[0]


def test_a_cron_expression_that_is_never_due_means_no_schedule(bundle):
    (made,) = bundle.parse(AIRFLOW_2 + "made = DAG('d', schedule='0 0 31 2 *', start_date='2024-01-01')").dags
    assert made.header.schedule.timetable.kind == "NullTimetable"


def test_a_start_date_without_a_zone_leaves_the_zone_to_default_args(bundle):
    source = """
import datetime, pendulum
defaults = {"start_date": pendulum.datetime(2024, 1, 1, tz="Asia/Tokyo")}
made = DAG("d", schedule="@daily", start_date=datetime.datetime(2024, 2, 1), default_args=defaults)
"""
    first = loaded(bundle, AIRFLOW_2 + source)["d"].next_dagrun_info(None)
    assert first.logical_date.isoformat() == "2024-02-01T15:00:00+00:00"


def test_a_subclass_of_dag_sees_each_task_join(bundle):
    source = """
class Careful(DAG):
    def add_task(self, task):
        task.retries += 2
        super().add_task(task)
with Careful("d"):
    DummyOperator(task_id="a", retries=1)
"""
    assert loaded(bundle, AIRFLOW_2 + source)["d"].get_task("a").retries == 3


def test_an_executor_of_airflows_only_warns(bundle):
    parsed = bundle.define("DummyOperator(task_id='a', executor='KubernetesExecutor')", imports=AIRFLOW_2)
    assert parsed.dags[0].tasks[0].executor is None and "KubernetesExecutor" in parsed.warnings[0]


@pytest.mark.parametrize(
    "body",
    [
        "with TaskGroup('Load the data', prefix_group_id=False): DummyOperator(task_id='a')",
        "from airflow.models import Pool\nDummyOperator(task_id='a', pool=Pool.DEFAULT_POOL_NAME)",
        "from airflow.lineage.entities import File\nDummyOperator(task_id='a', outlets=[File('/f')])",
        "from airflow.utils.trigger_rule import TriggerRule as R\nassert R.is_valid('always') and not R.is_valid('x')",
        "from airflow.sensors.external_task import ExternalTaskSensor as S\nS.template_fields + ['more']",
        "from airflow.models import ImportError\nfrom airflow.models.xcom import LazyXComAccess",
    ],
)
def test_what_loads_in_airflow_loads(bundle, body):
    assert bundle.define(body, imports=AIRFLOW_2).error is None


def test_a_group_ends_with_its_last_work_whatever_else_its_teardown_follows(bundle):
    source = """
with DAG("d"):
    with TaskGroup("g", prefix_group_id=False) as g:
        name, work, clean = (DummyOperator(task_id=one) for one in ("name", "work", "clean"))
        name >> work >> clean.as_teardown()
        name >> clean
    g >> DummyOperator(task_id="after")
"""
    assert loaded(bundle, AIRFLOW_2 + source)["d"].get_task("after").upstream_task_ids == {"work"}


def test_a_setup_may_have_any_trigger_rule(bundle):
    body = """
        failing = task(lambda: 1 / 0, task_id="failing")()
        failing >> task(lambda: 1, task_id="prepare", trigger_rule="all_done")().as_setup() >> task(int)()
    """
    assert bundle.run(body, imports=AIRFLOW_2)["int"] == 0


@pytest.mark.parametrize(("imports", "inner"), [(AIRFLOW_2, "load__1"), ("from airflow.sdk import *\n", "load")])
def test_a_nested_group_is_numbered_as_in_its_release(bundle, imports, inner):
    source = """
with DAG("d"), TaskGroup("load"):
    TaskGroup("load", add_suffix_on_collision=True)
"""
    assert list(loaded(bundle, imports + source)["d"].task_group_dict) == ["load", f"load.{inner}"]


def test_a_setups_block_has_airflows_edges(bundle):
    source = """
def e(name):
    return DummyOperator(task_id=name)
with DAG("d"):
    early = e("early")
    with e("down").as_teardown(setups=e("up")):
        e("free"), early >> e("tied")
        with e("inner_down").as_teardown(setups=e("inner_up")):
            e("inner")
        e("late")
"""
    made = loaded(bundle, AIRFLOW_2 + source)["d"]
    assert made.get_task("up").downstream_task_ids == {"free", "inner_up", "down"}
    assert made.get_task("down").upstream_task_ids == {"up", "free", "tied", "inner_down"}


@pytest.mark.parametrize(
    ("edges", "upstream"),
    [
        ("first >> Label('out') >> after", {"last"}),
        ("first.output >> Label('out') >> after", {"last"}),
        ("first >> TaskGroup('empty') >> after", set()),
        ("with first.as_setup() >> context_wrapper([last.as_teardown()]): after = e('work')", {"first"}),
    ],
)
def test_edges_are_those_of_airflow_2(bundle, edges, upstream):
    source = f"""
from airflow.decorators.setup_teardown import context_wrapper
from airflow.utils.edgemodifier import Label
def e(name):
    return DummyOperator(task_id=name)
with DAG("d"):
    with TaskGroup("g", prefix_group_id=False):
        first, last = e("first"), e("last")
        first >> last
    after = e("after")
    {edges}
assert after.upstream_task_ids == {upstream!r}
"""
    loaded(bundle, AIRFLOW_2 + source)


def test_an_end_date_without_a_zone_is_in_the_default_one(bundle):
    source = """
import datetime, pendulum
made = DAG("d", start_date=pendulum.datetime(2024, 1, 1, tz="Asia/Tokyo"), end_date=datetime.datetime(2024, 2, 1))
"""
    assert loaded(bundle, AIRFLOW_2 + source)["d"].end_date.isoformat() == "2024-02-01T00:00:00+00:00"
