"""A team's own tests and scripts, which import `airflow` in a process that Rayflow did not start."""

import os
import subprocess
import sys

import pytest

DAG_FILE = """
from airflow.decorators import dag, task
from airflow.models import Variable
from airflow.operators.bash import BashOperator
from lib import helper

@dag(schedule_interval="@daily")
def sales():
    @task
    def total():
        return helper.price() * int(Variable.get("count", 1))
    total() >> BashOperator(task_id="upload", bash_command="exit 1")

made = sales()
if __name__ == "__main__":
    run = made.test(mark_success_pattern="upload")
    print(run.state, run.get_task_instance("total").xcom_pull("total"))
"""
TEST_FILE = """
from unittest import mock
from airflow.models import DagBag, Variable
from airflow.operators.bash import BashOperator
from airflow.utils.db import initdb

initdb()

def test_sales():
    bag = DagBag(dag_folder="dags", include_examples=False)
    assert bag.import_errors == {} and [one.task_num for one in bag.dagbag_stats] == [2]
    assert isinstance(bag.dags["sales"].get_task("upload"), BashOperator)
    Variable.set("count", 3)
    with mock.patch("lib.helper.price", return_value=7):
        run = bag.get_dag("sales").test(mark_success_pattern="upload")
    assert (run.state, run.get_task_instance("total").xcom_pull("total")) == ("success", 21)

def test_a_file_is_imported_like_any_module():
    from sales import made
    assert made.catchup and BashOperator(task_id="t", bash_command="echo hi").execute({}) == "hi"
"""


@pytest.fixture
def python(bundle):
    bundle.write("dags/sales.py", DAG_FILE)
    bundle.write("dags/lib/helper.py", "def price():\n    return 2")
    bundle.write("tests/test_sales.py", TEST_FILE)
    bundle.write("site/airflow/__init__.py", "print('the real Airflow')")
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAYFLOW", "AIRFLOW", "PYTEST"))
    }
    environment = inherited | {"PYTHONPATH": str(bundle.root / "site"), "RAYFLOW_HOME": str(bundle.root / "home")}

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=bundle.root, env=environment, capture_output=True, text=True, check=False)

    return run


def test_pytest_tests_rayflow_though_airflow_is_installed(python):
    done = python("-m", "pytest", "-s", "-p", "no:hypothesispytest", "-p", "no:schemathesis", "tests")
    assert "2 passed" in done.stdout and "the real Airflow" not in done.stdout, done.stdout


def test_a_dag_file_tests_itself(python):
    done = python("-m", "rayflow.airflow", "dags/sales.py")
    assert done.stdout == "success 2\n", done.stderr


def test_it_is_an_error_if_airflow_itself_came_first(python):
    assert "Airflow itself has been imported already" in python("-c", "import airflow, rayflow.airflow").stderr
