"""Running work outlives the control plane."""

import os
import signal

import pytest

from tests.deployment import eventually

WAITER = """
@task
def slow():
    with (SCRATCH / "starts").open("a") as file:
        print(os.getpid(), file=file)
    while not (SCRATCH / "go").exists():
        time.sleep(0.05)
    Variable.set("reached", "yes")
    return 20

task(lambda value: value + 1, task_id="after")(slow())
"""


@pytest.mark.slow
@pytest.mark.parametrize("component", ["scheduler", "api-server", "dag-processor"])
def test_a_task_runs_on_once_when_a_component_is_killed(rayflow, start, tmp_path, component):
    run = start(WAITER)
    run.wait_for("slow", "running")
    os.kill(old := rayflow.pid(component), signal.SIGKILL)
    (tmp_path / "go").touch()
    eventually(lambda: rayflow.pid(component) != old and rayflow.is_answering())
    assert (run.wait(), run.value("after")) == ("success", 21)
    assert len((tmp_path / "starts").read_text().split()) == len(run.tries("slow")) == 1


def test_a_new_scheduler_adopts_a_task_that_is_still_running(rayflow, start, tmp_path):
    run = start(WAITER)
    run.wait_for("slow", "running")
    os.kill(rayflow.pid("scheduler"), signal.SIGKILL)
    assert start("task(lambda: None, task_id='quick')()", suffix="_other").wait() == "success"
    assert run.instance("slow")["state"] == "running"
    (tmp_path / "go").touch()
    assert (run.wait(), run.value("after")) == ("success", 21)
    assert len((tmp_path / "starts").read_text().split()) == 1


@pytest.mark.slow
def test_no_mapped_item_is_lost_or_doubled_when_the_scheduler_is_killed(rayflow, start, tmp_path):
    run = start("""
        @task
        def item(number):
            with (SCRATCH / "starts").open("a") as file:
                print(number, file=file)
            if number == 140:
                os.kill(int(Path(os.environ["RAYFLOW_HOME"], "run/scheduler.pid").read_text()), signal.SIGKILL)
            return number
        task(lambda numbers: sum(numbers), task_id="total")(item.expand(number=range(300)))
    """)
    assert (run.wait(), run.value("total")) == ("success", sum(range(300)))
    assert sorted(map(int, (tmp_path / "starts").read_text().split())) == list(range(300))


def test_a_run_keeps_its_code_when_the_file_changes(rayflow, deploy, tmp_path):
    source = """
        @task
        def wait():
            while not (SCRATCH / "go").exists():
                time.sleep(0.05)
        wait() >> task(lambda: {!r}, task_id="tell")() >> EmptyOperator(task_id={!r})
    """
    dag_id = deploy(source.format("old", "first"))
    old = rayflow.trigger(dag_id)
    old.wait_for("wait", "running")
    deploy(source.format("new", "renamed"))
    eventually(lambda: "renamed" in str(rayflow.get(f"/dags/{dag_id}/tasks")))
    new = rayflow.trigger(dag_id)
    (tmp_path / "go").touch()
    assert [(run.wait(), run.value("tell")) for run in (old, new)] == [("success", "old"), ("success", "new")]


def test_a_run_whose_rows_the_database_refuses_fails_alone(rayflow, start, tmp_path):
    bystander = start(WAITER, suffix="_bystander")
    bystander.wait_for("slow", "running")
    culprit = start("""
        @task
        def poison(dag_run):
            from rayflow.model.protocol.work import Metric
            dag_run.runtime.log_metric(Metric("loss", 2**63, 1.0, datetime.now(UTC)))
        poison() >> EmptyOperator(task_id="after")
    """)
    assert culprit.wait() == "failed"
    assert "The scheduler could not go on with this run" in culprit.instance("after")["reason"]
    (tmp_path / "go").touch()
    assert (bystander.wait(), len(bystander.tries("slow"))) == ("success", 1)
    rayflow.forgive("Failing run number")


def test_keys_are_not_changed_under_a_running_api_server(rayflow):
    assert rayflow.spawn("rotate-signing-key").wait() == 1
    assert "Its API server is running" in rayflow.output("rotate-signing-key")
