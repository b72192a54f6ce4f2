import logging
import os
import subprocess
import sys

import pytest

from rayflow.model.errors import InvalidError
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import settings
from rayflow.store.db.database import open_database
from tests.sdk.harness import states, value


def test_a_run_goes_to_its_end_in_this_process(bundle, tmp_path):
    before = dict(os.environ)
    run = bundle.test(
        """
        import os
        @task(retries=1, retry_delay=timedelta(days=1))
        def flaky(ti, params):
            assert ti.try_number == 2
            return list(range(params["n"]))
        @task
        def double(x, expanded_ti_count):
            return [2 * x, expanded_ti_count, os.getpid()]
        @task.branch
        def choose(doubles):
            return "left"
        choose(double.expand(x=flaky())) >> [EmptyOperator(task_id="left"), EmptyOperator(task_id="right")]
        BashOperator(task_id="past", bash_command="exit 1", depends_on_past=True)
        """,
        f"params={{'n': 1}}, on_failure_callback=lambda c: open({str(tmp_path / 'told')!r}, 'x').close()",
        run_conf={"n": 2},
    )
    assert run.state == "failed"
    assert (tmp_path / "told").exists()
    assert {name: state for name, state in states(run).items() if state != "success"} == {
        "right": "skipped",
        "past": "failed",
    }
    assert value(run, "double") == [[0, 2, os.getpid()], [2, 2, os.getpid()]]
    assert os.environ.keys() - before.keys() <= {"AIRFLOW_HOME"}
    assert not settings().home.exists()


def test_a_conf_that_breaks_the_params_is_refused(bundle):
    with pytest.raises(InvalidError, match="'n'"):
        bundle.test("EmptyOperator(task_id='a')", "params={'n': Param(1, type='integer')}", run_conf={"n": "x"})


def test_files_come_before_the_installation_which_is_left_as_it_was(bundle, tmp_path):
    secrets_store = SecretsStore(open_database(settings()), settings())
    for key in ("both", "stored"):
        secrets_store.set_variable(key, "installation", None)
    (tmp_path / "variables.json").write_text('{"both": "file"}')
    (tmp_path / "connections.env").write_text("dw=postgres://me:secret@host/db")
    run = bundle.test(
        """
        @task
        def read():
            seen = [Variable.get("both"), Variable.get("stored"), BaseHook.get_connection("dw").host]
            Variable.set("stored", "changed")
            return [*seen, Variable.get("stored")]
        read()
        """,
        variable_file_path=tmp_path / "variables.json",
        conn_file_path=tmp_path / "connections.env",
    )
    assert value(run, "read") == ["file", "installation", "host", "changed"]
    assert secrets_store.get_variable("stored") == "installation"


def test_sensors_and_triggers_leave_room_for_the_task_that_they_wait_for(bundle, tmp_path):
    run = bundle.test(f"""
        options = dict(filepath={str(tmp_path / "flag")!r}, poke_interval=0.01, timeout=30)
        FileSensor(task_id="poke", **options)
        FileSensor(task_id="reschedule", mode="reschedule", **options)
        FileSensor(task_id="deferred", deferrable=True, **options)
        BashOperator(task_id="write", bash_command="touch " + options["filepath"])
    """)
    assert set(states(run).values()) == {"success"}


def test_a_triggered_dag_runs_too(bundle):
    bundle.write(
        "dags/child.py", "from rayflow import *\nwith DAG('child') as dag:\n    task(lambda: 1 / 0, task_id='t')()"
    )
    run = bundle.test("""
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", wait_for_completion=True, deferrable=True)
        TriggerDagRunOperator(task_id="forget", trigger_dag_id="child")
    """)
    assert states(run) == {"start": "failed", "forget": "success"}


def test_an_interrupt_ends_the_test_and_not_only_the_task(bundle):
    with pytest.raises(KeyboardInterrupt):
        bundle.test("""
            @task(retries=3)
            def interrupted():
                raise KeyboardInterrupt
            interrupted()
        """)


def test_a_script_can_test_its_own_dag_with_its_own_trigger(bundle):
    bundle.write(
        "script.py",
        """
        from rayflow import *
        class Now(BaseTrigger):
            async def run(self):
                yield TriggerEvent("hunter22")
        class Defer(BaseOperator):
            def execute(self, context, event=None):
                if event is None:
                    self.defer(trigger=Now(), method_name="execute")
                mask_secret(event)
                self.log.info("The event is %s", event)
        with DAG("script") as dag:
            Defer(task_id="defer")
        print(dag.test().state)
        """,
    )
    done = subprocess.run([sys.executable, bundle.root / "script.py"], capture_output=True, text=True, check=True)
    assert done.stdout == "success\n"
    assert "The event is ***" in done.stderr


def test_a_question_gets_its_defaults(bundle, caplog):
    with caplog.at_level(logging.WARNING):
        run = bundle.test("""
            ApprovalOperator(task_id="lenient", subject="Go?", defaults="Approve", params={"n": 3})
            ApprovalOperator(task_id="strict", subject="Go?")
        """)
    assert states(run) == {"lenient": "success", "strict": "failed"}
    assert value(run, "lenient")["params_input"] == {"n": 3}
    assert "Nobody can answer in a test" in caplog.text


def test_child_tasks_run_as_they_are_submitted_with_their_retries(bundle):
    run = bundle.test(
        """
        from rayflow import log_metric
        @task
        def double(x):
            return 2 * x
        @task(retries=1)
        def flaky(x, ti):
            assert ti.try_number == 2
            log_metric("loss", x)
            return double.submit(x).result()
        @task
        def broken():
            raise ValueError
        @task
        def search(ti):
            ti.xcom_push("before", 1)
            trials = [flaky.submit(x) for x in (1, 2)]
            return [one.result() for one in trials], bool(broken.submit().exception()), trials[1].metrics()
        search()
        """
    )
    assert value(run, "search") == ([2, 4], True, {"loss": {0: 2}})
    assert run.get_task_instance("search").xcom_pull("search", key="before") == 1
