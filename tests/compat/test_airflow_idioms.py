"""What real Airflow files do beyond the documented basics."""

from datetime import timedelta

import pytest

from rayflow import DagBag
from rayflow.model.protocol.work import InstanceSummary
from rayflow.model.states import Cause, TaskState
from tests.sdk.harness import DATE, run_summary, value

AIRFLOW_2 = """\
from datetime import *
import time
from airflow import DAG
from airflow.decorators import task
from airflow.models import BaseOperator, Param, TaskInstance
from airflow.operators.bash import BashOperator
from airflow.operators.python import PythonOperator, ShortCircuitOperator, get_current_context
from airflow.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.utils.timeout import timeout
"""


def test_every_attempt_can_make_and_execute_an_operator_of_its_own(bundle):
    body = """
        @task
        def work(n, **context):
            TriggerDagRunOperator(task_id="inner", trigger_dag_id=f"child_{n}", dag=d).execute(context)
            return BashOperator(task_id="inner", bash_command=f"echo {n}", dag=d).execute(context), d.task_ids
        work.expand(n=[1, 2])
    """
    assert bundle.run(body, imports=AIRFLOW_2)["work"] == [("1", ["work"]), ("2", ["work"])]
    assert [request.dag_id for request in bundle.runtime.requests] == ["child_1", "child_2"]


@pytest.mark.parametrize(
    "own_limit", ["with timeout(60): time.sleep(30)", "with timeout(0.1): pass\n    time.sleep(30)"]
)
def test_a_tasks_own_time_limit_leaves_its_execution_timeout_in_force(bundle, own_limit):
    run = bundle.run(f"@task(execution_timeout=0.2)\ndef slow():\n    {own_limit}\nslow()", imports=AIRFLOW_2)
    assert run.outcomes["slow"].cause == Cause.TIMEOUT and "execution_timeout" in run.error("slow")


def test_the_previous_run_has_dates_and_task_instances(bundle):
    bundle.runtime.previous = run_summary("before", "success", logical_date=DATE - timedelta(days=1))
    bundle.runtime.instances = [InstanceSummary("look", -1, TaskState.SKIPPED, 1)]
    body = """
        @task
        def look(ti, dag_run):
            return dag_run.get_previous_dagrun().execution_date.day, ti.previous_ti.state, ti.previous_ti.run_id
        look()
    """
    assert bundle.run(body, imports=AIRFLOW_2)["look"] == (27, "skipped", "before")


@pytest.mark.parametrize("call", ["TaskInstance(task)", "dag.create_dagrun()", "ti.set_state('success')"])
def test_reaching_for_the_database_says_what_to_use_instead(bundle, call):
    run = bundle.run(f"task(lambda task, dag, ti, ds: {call}, task_id='t')()", imports=AIRFLOW_2)
    assert "dag_run.get_task_instances or the REST API" in run.error("t")


def test_the_neighbouring_ticks_of_a_schedule(bundle):
    command = "echo {{ dag.previous_schedule(execution_date) | ts }} {{ dag.following_schedule(execution_date) | ds }}"
    arguments = "schedule_interval='30 6 * * *', start_date=datetime(2024, 1, 1)"
    run = bundle.run(f"BashOperator(task_id='t', bash_command={command!r})", arguments, AIRFLOW_2)
    assert run["t"] == "2024-02-27T06:30:00+00:00 2024-02-29"


def test_a_functions_arguments_join_the_context_without_displacing_its_entries(bundle):
    body = """
        @task
        def load(table, task):
            return get_current_context()["table"], get_current_context()["task"].task_id, task
        load(table="orders", task="mine")
    """
    assert bundle.run(body, imports=AIRFLOW_2)["load"] == ("orders", "load", "mine")


def test_a_mapped_task_that_returns_dicts_gives_each_key_as_a_list(bundle):
    body = """
        @task
        def square(n) -> dict: return {"area": n * n}
        @task
        def total(areas): return sum(areas)
        total(square.expand(n=[2, 3])["area"])
    """
    assert bundle.run(body)["total"] == 13


def test_a_constructor_can_read_its_default_args(bundle):
    body = """
        class Load(BaseOperator):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.label = kwargs["default_args"]["team"]

            def execute(self, context):
                return self.label, self.retries
        Load(task_id="t")
    """
    assert bundle.run(body, "default_args={'team': 'ml', 'retries': 2}", AIRFLOW_2)["t"] == ("ml", 2)


def test_a_short_circuit_keeps_its_false_value_in_airflow_2(bundle):
    assert bundle.run("ShortCircuitOperator(task_id='t', python_callable=lambda: 0)", imports=AIRFLOW_2)["t"] == 0


def test_a_start_date_on_a_task_alone_makes_an_airflow_2_dag_daily(bundle):
    body = "BashOperator(task_id='t', bash_command='true', start_date=datetime(2024, 1, 1))"
    schedule = bundle.define(body, imports=AIRFLOW_2).dags[0].header.schedule
    assert (schedule.timetable.kind, schedule.catchup) == ("DeltaDataIntervalTimetable", True)


def test_a_default_may_fail_its_schema_only_where_every_run_is_triggered(bundle):
    params = "params={'table': Param('', type='string', minLength=1)}"
    assert bundle.define("pass", params, AIRFLOW_2).error is None
    assert "Invalid value for param 'table'" in bundle.define("pass", f"schedule='@daily', {params}", AIRFLOW_2).error


def test_what_cannot_be_honoured_is_named_when_the_file_is_read(bundle):
    assert "as another user" in bundle.define("task(lambda: 1, task_id='t', run_as_user='root')()").error
    assert "not the text 'False'" in bundle.define("pass", "catchup='False'").error
    [warning] = bundle.define("EmptyOperator(task_id='t', executor_config={'pod_override': 1})").warnings
    assert warning.startswith("The rest of a pod's settings has no effect")


def test_the_subprocess_hook_gives_the_exit_code_and_the_last_line(bundle):
    imports = AIRFLOW_2 + "from airflow.hooks.subprocess import SubprocessHook\n"
    body = "task(lambda: tuple(SubprocessHook().run_command(['sh', '-c', 'echo a; echo b; exit 3'])), task_id='t')()"
    assert bundle.run(body, imports=imports)["t"] == (3, "b")


def test_a_template_file_saved_on_windows_reads_like_any_other(bundle):
    bundle.write("dags/say.sh", "\ufeffecho a\r\necho {{ ds }}\r\n")
    body = "BashOperator(task_id='t', bash_command='say.sh')"
    assert bundle.run(body)["t"] == "2024-02-28"
    assert bundle.runtime.rendered["bash_command"] == "echo a\necho 2024-02-28"
    (bundle.root / "dags/say.sh").write_bytes("echo é".encode("cp1252"))
    assert "'say.sh' must be saved as UTF-8" in bundle.run(body).error("t")


@pytest.mark.parametrize(
    "rule", [r".*_old\.py", "team/.*", "^team/", "old|older", "*_old.py", "team/", "**/*_old.*", "sales_old.*"]
)
def test_an_ignore_file_may_hold_airflow_2_expressions_or_airflow_3_globs(bundle, rule):
    bundle.write("dags/.airflowignore", f".*\n{rule}")
    for name in ("sales", "team/sales_old"):
        bundle.write(f"dags/{name}.py", f"from airflow import DAG\nd = DAG({name.replace('/', '.')!r})")
    assert DagBag(bundle.root / "dags").dag_ids == ["sales"]


def test_a_dagbag_can_be_filled_one_file_at_a_time(bundle):
    bundle.write("dags/one.py", "from airflow import DAG\nd = DAG('one')")
    bundle.write("dags/two.py", "from airflow import DAG\nd = DAG('two')")
    bag = DagBag(bundle.root / "dags", collect_dags=False)
    for _ in range(2):
        assert [dag.dag_id for dag in bag.process_file(bundle.root / "dags/one.py")] == ["one"]
    assert (bag.dag_ids, bag.import_errors) == (["one"], {})


def test_airflow_2_pulls_under_any_key_when_it_is_given_none(bundle):
    body = """
        push = PythonOperator(task_id="push", python_callable=lambda ti: ti.xcom_push("named", 7))
        push >> PythonOperator(task_id="pull", python_callable=lambda ti: ti.xcom_pull("push", key=None))
    """
    imports = "from airflow import DAG\nfrom airflow.operators.python import PythonOperator\n"
    assert value(bundle.test(body, imports=imports), "pull") == 7


@pytest.mark.parametrize("folder", ["plugins", "dags/plugins"])
def test_an_example_finds_its_sibling_which_may_be_a_weight_rule(bundle, folder):
    bundle.write(
        f"{folder}/weights.py",
        """
        from airflow.task.priority_strategy import PriorityWeightStrategy
        class Falling(PriorityWeightStrategy):
            def get_weight(self, ti):
                return 10 - ti.try_number
        """,
    )
    task = bundle.tasks("EmptyOperator(task_id='t', weight_rule='airflow.example_dags.plugins.weights.Falling')")["t"]
    assert (task.weight_rule, task.priority_weight) == ("absolute", 9)
    assert "Copy it into the DAG folder" in bundle.parse("import airflow.example_dags.plugins.absent").error
