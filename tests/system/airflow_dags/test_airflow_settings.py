"""An installation that has an airflow.cfg, a secrets backend, policies and listeners."""

import json
import textwrap

import pytest

from rayflow import DAG, Client, Variable, task
from tests.deployment import Deployment, eventually

pytestmark = pytest.mark.slow

FILES = {
    "airflow.cfg": """
        [core]
        executor = CeleryExecutor
        dags_are_paused_at_creation = False
        [database]
        sql_alchemy_conn = postgresql://airflow:hunter2@nowhere/airflow
        [secrets]
        backend = vault.Counting
        backend_kwargs = {"variables_file_path": "variables.json"}
    """,
    "variables.json": '{"api_key": "from-the-backend"}',
    "plugins/vault.py": """
        from airflow.secrets.local_filesystem import LocalFilesystemBackend

        class Counting(LocalFilesystemBackend):
            lookups = 0

            def get_variable(self, key):
                Counting.lookups += 1
                return str(Counting.lookups) if key == "lookups" else super().get_variable(key)
    """,
    "config/airflow_local_settings.py": """
        from airflow.exceptions import AirflowClusterPolicyViolation

        def dag_policy(dag):
            if dag.dag_id == "refused":
                raise AirflowClusterPolicyViolation("It has no owner")

        def task_policy(task):
            task.retries, task.retry_delay = 1, 0

        def task_instance_mutation_hook(task_instance):
            if task_instance.try_number >= 1 and task_instance.task_id == "moves":
                task_instance.queue = "elsewhere"
    """,
    "plugins/listens.py": """
        import os
        from airflow.listeners import hookimpl
        from airflow.plugins_manager import AirflowPlugin

        def tell(dag_id, what):
            with open(f"{os.environ['AIRFLOW_HOME']}/{dag_id}.told", "a") as told:
                print(what, file=told)

        class Listener:
            @hookimpl
            def on_task_instance_failed(self, task_instance):
                tell(task_instance.dag_id, f"{task_instance.task_id} {task_instance.state}")

            @hookimpl
            def on_dag_run_running(self, dag_run):
                tell(dag_run.dag_id, "started")

            @hookimpl
            def on_dag_run_success(self, dag_run):
                tell(dag_run.dag_id, "succeeded")

            @hookimpl
            def on_dag_run_failed(self, dag_run, msg):
                tell(dag_run.dag_id, msg)

        class Plugin(AirflowPlugin):
            name = "listens"
            listeners = [Listener()]
            menu_links = ["a link"]
    """,
    "dags/own.py": """
        import os, time
        from airflow.sdk import DAG, BaseOperator, Variable, task
        from waits import Asks

        class Waits(BaseOperator):
            def execute(self, context):
                self.defer(trigger=Asks(), method_name="resume")

            def resume(self, context, event):
                return event

        with DAG("secrets"):
            Waits(task_id="waits")

            @task
            def reads():
                print(Variable.get("api_key"))
                return "hunter2" in str(dict(os.environ))

            reads()

        with DAG("refused"):
            pass

        with DAG("troubled"):
            task(lambda ti: time.sleep(60) if ti.queue == "elsewhere" else os._exit(1), task_id="moves")()
    """,
    "dags/waits.py": """
        from airflow.sdk import Variable
        from airflow.triggers.base import BaseTrigger, TriggerEvent

        class Asks(BaseTrigger):
            def serialize(self):
                return "waits.Asks", {}

            async def run(self):
                yield TriggerEvent(len(Variable.get("api_key")))
    """,
    "other/dags/theirs.py": """
        from rayflow import DAG, Variable, task

        with DAG("theirs"):
            task(lambda task: [task.retries, len(Variable.get("api_key"))], task_id="t")()
    """,
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("settings"), FILES)
    other = json.dumps([{"name": "other", "kwargs": {"path": str(folder / "other/dags")}}])
    deployment = Deployment(folder, core__executor="LocalExecutor", dag_processor__dag_bundle_config_list=other)
    deployment.environ |= {"AIRFLOW_HOME": str(folder), "AIRFLOW_CONFIG": str(folder / "airflow.cfg")}
    with deployment:
        yield deployment
    assert not deployment.processes()


def started(site, dag_id):
    eventually(lambda: site.http.get(f"/dags/{dag_id}").is_success)
    return site.trigger(dag_id)


def await_told(site, dag_id, *expected):
    file = site.folder / f"{dag_id}.told"
    eventually(lambda: file.exists() and sorted(file.read_text().splitlines()) == sorted(expected))


def test_the_start_names_what_has_no_effect_once(site):
    output = site.output()
    assert output.count("[core] executor; [database] sql_alchemy_conn") == output.count("menu_links") == 1


def test_tasks_and_triggers_get_a_backends_secrets_and_no_credentials(site):
    run = started(site, "secrets")
    assert run.wait() == "success"
    assert (run.value("waits"), run.value("reads")) == (len("from-the-backend"), False)
    assert "***" in run.log("reads") and "from-the-backend" not in run.log("reads")
    await_told(site, "secrets", "started", "succeeded")
    (error,) = site.get("/importErrors")["import_errors"]
    assert "'refused'" in error["stack_trace"] and "It has no owner" in error["stack_trace"]


def test_listeners_hear_of_a_death_and_of_a_mark_and_a_retry_changes_its_queue(site):
    run = started(site, "troubled")
    await_told(site, "troubled", "started", "moves up_for_retry")
    run.wait_for("moves", "running")
    assert run.instance("moves")["queue"] == "elsewhere"
    site.call("PATCH", "/dags/troubled/dagRuns/" + run.run_id + "/taskInstances/moves", {"new_state": "failed"})
    await_told(site, "troubled", "started", "moves up_for_retry", "moves failed", "task_failure")


def test_another_bundle_is_under_the_installations_extensions(site):
    run = started(site, "theirs")
    assert (run.wait(), run.value("t")) == ("success", [1, len("from-the-backend")])
    await_told(site, "theirs", "started", "succeeded")


def test_so_is_a_submitted_dag(site):
    with DAG("submitted") as dag:
        task(lambda task: [task.retries, Variable.get("lookups")], task_id="t")()
    with Client(site.url, token=site.http.headers["Authorization"].split()[1]) as client:
        assert client.submit(dag, project=False).result("t") == [1, "1"]
        with pytest.raises(Exception, match="It has no owner"):
            client.submit(DAG("refused"), project=False)
    await_told(site, "submitted", "started", "succeeded")


def test_no_attempt_sees_what_a_backend_did_for_another(tmp_path):
    """Both would be proved to leave no trace, and to load alike each time, if Variables came from the store."""
    glue = """
        from rayflow import DAG, Variable, task

        with DAG("glue"):
            task(lambda n: Variable.get("lookups"), task_id="t").expand(n=[1, 2, 3])
    """
    large = """
        from rayflow import DAG, Variable, task

        KEY = Variable.get("api_key")
        with DAG("large"):
            task(lambda: KEY[0], task_id="t")()
        with DAG("rest"):
            [task(print, task_id=f"t{number}")() for number in range(50)]
    """
    write(tmp_path, {name: FILES[name] for name in ("plugins/vault.py", "variables.json")})
    write(tmp_path, {"dags/glue.py": glue, "dags/large.py": large})
    backend = {
        "secrets__backend": "vault.Counting",
        "secrets__backend_kwargs": '{"variables_file_path": "variables.json"}',
    }
    with Deployment(
        tmp_path, core__executor="SequentialExecutor", core__dags_are_paused_at_creation=False, **backend
    ) as site:
        run = started(site, "glue")
        assert (run.wait(), [run.value("t", map_index=index) for index in range(3)]) == ("success", ["1"] * 3)
        for letter in "ab":
            (tmp_path / "variables.json").write_text(json.dumps({"api_key": letter * 10}))
            run = started(site, "large")
            assert (run.wait(), run.value("t")) == ("success", letter)
