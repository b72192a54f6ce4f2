import json

import pytest

from rayflow import DagBag
from rayflow.bundles.extension_files import plugin_files
from rayflow.settings import settings
from tests.sdk.harness import states

IMPORTS = """\
from airflow.sdk import DAG, Asset, task
from airflow.exceptions import AirflowSkipException
from airflow.providers.standard.operators.bash import BashOperator
"""
PLUGIN = """
import json, sys
from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

def tell(*parts):
    with open({log!r}, "a") as log:
        print(json.dumps(parts, default=str), file=log)

{hooks}

class Plugin(AirflowPlugin):
    name = "listens"
    listeners = [sys.modules[__name__], *globals().get("OTHERS", ())]
"""
TASK_HOOKS = """
@hookimpl
def on_task_instance_running(previous_state, task_instance, session):
    tell("running", task_instance.task_id, previous_state, task_instance.try_number)

@hookimpl
def on_task_instance_success(task_instance):
    tell("success", task_instance.task_id, task_instance.state, task_instance.xcom_pull(task_instance.task_id))

@hookimpl
def on_task_instance_failed(previous_state, task_instance, error):
    tell("failed", task_instance.task_id, task_instance.state, repr(error))

@hookimpl
def on_task_instance_skipped(previous_state, task_instance):
    tell("skipped", task_instance.task_id)
"""


@pytest.fixture
def listen(bundle):
    """Call it with the source of some hooks. It returns a function that gives what they have told."""

    def listen(hooks, name="listens.py"):
        log = bundle.root / "told"
        bundle.write(f"plugins/{name}", PLUGIN.format(log=str(log), hooks=hooks))
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    return listen


def test_each_try_and_the_run_are_told_of_with_either_releases_arguments(bundle, listen):
    run_hooks = """
@hookimpl
def on_dag_run_running(dag_run, msg):
    tell("run", dag_run.state, msg)

@hookimpl
def on_dag_run_failed(dag_run, msg):
    tell("run", dag_run.state, msg, bool(dag_run.end_date))
"""
    told = listen(TASK_HOOKS + run_hooks)
    body = """
        @task(trigger_rule="all_done")
        def skips():
            raise AirflowSkipException

        @task(retries=1, retry_delay=0, trigger_rule="all_done")
        def fails():
            raise ValueError("no")

        task(lambda: 1, task_id="works")() >> skips() >> fails()
    """
    bundle.test(body, imports=IMPORTS)
    assert told() == [
        ["run", "running", "started"],
        ["running", "works", "queued", 1],
        ["success", "works", "success", 1],
        ["running", "skips", "queued", 1],
        ["skipped", "skips"],
        ["running", "fails", "queued", 1],
        ["failed", "fails", "up_for_retry", "ValueError('no')"],
        ["running", "fails", "queued", 2],
        ["failed", "fails", "failed", "ValueError('no')"],
        ["run", "failed", "task_failure", True],
    ]


def test_a_listener_that_fails_stops_neither_the_task_nor_another_listener(bundle, listen, caplog):
    broken = """
class Queries:
    @hookimpl
    def on_task_instance_running(self, session):
        session.query()

class WantsMore:
    @hookimpl
    def on_task_instance_success(self, colour): ...

OTHERS = [Queries(), WantsMore()]
"""
    told = listen(TASK_HOOKS + broken)
    assert states(bundle.test("task(lambda: 1, task_id='t')()", imports=IMPORTS)) == {"t": "success"}
    assert [entry[0] for entry in told()] == ["running", "success"]
    assert "session.query: DAG code cannot reach" in caplog.text and "colour" in caplog.text


def test_asset_hooks_hear_of_a_tasks_events_between_the_start_and_the_stop(bundle, listen):
    hooks = "".join(
        f"@hookimpl\ndef {hook}({name}):\n    tell({hook!r}, {shown})\n"
        for hook, name, shown in (
            ("on_starting", "component", ""),
            ("on_dataset_changed", "dataset", "dataset.uri"),
            ("on_asset_event_emitted", "asset_event", "asset_event.source_task_id"),
            ("before_stopping", "component", ""),
        )
    )
    told = listen(hooks)
    bundle.test("task(lambda: 1, task_id='t', outlets=[Asset('s3://lake/a')])()", imports=IMPORTS)
    assert told() == [
        ["on_starting"],
        ["on_dataset_changed", "s3://lake/a"],
        ["on_asset_event_emitted", "t"],
        ["before_stopping"],
    ]


def test_what_a_listener_reads_of_the_conf_does_not_count_against_a_command(bundle, listen):
    told = listen("@hookimpl\ndef on_task_instance_running(task_instance):\n    tell({**task_instance.dag_run.conf})")
    body = "BashOperator(task_id='t', bash_command='echo a; echo b')"
    finished = bundle.test(body, imports=IMPORTS, run_conf={"x": "a; echo b"})
    assert (states(finished), told()) == ({"t": "success"}, [[{"x": "a; echo b"}]])


@pytest.mark.parametrize("name", ["json.py", "my plugin-1.py", "team/__init__.py", "team/deep/listens.py"])
def test_a_plugin_is_found_whatever_its_file_is_called(bundle, listen, name):
    listen(TASK_HOOKS, name)
    bundle.define("pass", imports=IMPORTS)
    assert len(DagBag(bundle.root / "dags").dags["d"]._extensions.hooks) == 4


def test_only_files_that_define_a_plugin_and_are_not_ignored_are_imported(bundle):
    bundle.write("plugins/base.py", "class Ours(AirflowPlugin): ...")
    bundle.write("plugins/heir.py", "class Theirs(\n    Mixin, base.Ours\n): ...")
    bundle.write("plugins/off.py", "class Off(AirflowPlugin): ...")
    bundle.write("plugins/operators.py", "class Operator(BaseOperator): ...")
    bundle.write("plugins/.airflowignore", "off.py")
    assert plugin_files(bundle.root / "plugins", settings().core) == ("plugins/base.py", "plugins/heir.py")


def test_a_task_that_is_stopped_during_a_listener_does_not_begin(bundle, listen):
    imports = "from airflow.exceptions import AirflowTaskTerminated\n"
    listen(imports + "@hookimpl\ndef on_task_instance_running():\n    raise AirflowTaskTerminated")
    assert states(bundle.test("task(lambda: 1, task_id='t')()", imports=IMPORTS)) == {"t": "failed"}
