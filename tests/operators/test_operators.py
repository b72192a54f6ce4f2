import sys
import zipfile
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from rayflow.model.states import RunType
from tests.deployment import eventually, is_alive
from tests.sdk.harness import DATE, IMPORTS

CHILDREN = IMPORTS + "e = lambda name: EmptyOperator(task_id=name)\n"


@pytest.mark.parametrize(
    ("choice", "skipped"), [("'a'", {"b", "g.x"}), (["b", "g"], {"a", "join"}), (None, {"a", "b", "g.x", "join"})]
)
def test_a_branch_skips_the_children_that_no_chosen_task_leads_to(bundle, choice, skipped):
    body = f"""
        with TaskGroup("g") as g: e("x")
        a, join = e("a"), e("join")
        task.branch(lambda: {choice}, task_id="t")() >> [a, e("b"), g, join, e("tidy").as_teardown()]
        a >> join
    """
    assert set(bundle.run(body, imports=CHILDREN).outcomes["t"].skip) == skipped


@pytest.mark.parametrize(("ignore_rules", "skipped"), [(True, {"child", "grandchild"}), (False, {"child"})])
def test_a_short_circuit_spares_teardowns(bundle, ignore_rules, skipped):
    body = f"""
        gate = task.short_circuit(lambda: 0, task_id="t", ignore_downstream_trigger_rules={ignore_rules})()
        gate >> e("child") >> e("grandchild") >> e("tidy").as_teardown()
    """
    assert set(bundle.run(body, imports=CHILDREN).outcomes["t"].skip) == skipped


@pytest.mark.parametrize(
    ("operator", "arguments", "chosen"),
    [
        ("BranchDayOfWeekOperator", "week_day={'monday', 'Wednesday'}", "yes"),
        ("BranchDayOfWeekOperator", "week_day='Thursday'", "no"),
        ("BranchDateTimeOperator", "target_lower=time(22), target_upper=time(7)", "yes"),
        ("BranchDateTimeOperator", "target_lower=time(7), target_upper=time(22)", "no"),
        ("BranchDateTimeOperator", "target_lower=None, target_upper=datetime(2024, 3, 1)", "yes"),
    ],
)
def test_branching_on_the_logical_date(bundle, operator, arguments, chosen):
    common = "task_id='t', follow_task_ids_if_true='yes', follow_task_ids_if_false='no', use_task_logical_date=True"
    assert bundle.run(f"{operator}({common}, {arguments}) >> [e('yes'), e('no')]", imports=CHILDREN)["t"] == chosen


@pytest.mark.parametrize(("hours_ago", "skipped"), [(1, ()), (25, ("publish",))])
def test_latest_only_skips_in_superseded_runs(bundle, hours_ago, skipped):
    end = datetime.now(UTC) - timedelta(hours=hours_ago)
    dates = {"logical_date": end - timedelta(1), "data_interval_start": end - timedelta(1), "data_interval_end": end}
    body = "LatestOnlyOperator(task_id='t') >> e('publish')"
    run = bundle.run(body, "schedule=timedelta(1)", CHILDREN, run_type=RunType.SCHEDULED, **dates)
    assert run.outcomes["t"].skip == skipped


def test_run_if_and_skip_if_decide_from_the_context(bundle):
    run = bundle.run("""
        @task.run_if(lambda context: context["ti"].map_index > 0)
        @task.skip_if(lambda context: context["ti"].map_index > 1)
        @task
        async def t(n): return n
        t.expand(n=[5, 6, 7])
    """)
    assert [outcome.state for outcome in run.outcomes.values()] == ["skipped", "success", "skipped"]
    assert run.outcomes["t[1]"].values[0].data == "6"


def test_bash_exit_codes_environment_and_scripts(bundle):
    bundle.write("dags/job.sh", "echo {{ ds }}")
    run = bundle.run("""
        BashOperator(task_id="env", bash_command='echo first; echo "$A $AIRFLOW_CTX_TASK_ID"', env={"A": "{{ 1 }}"})
        BashOperator(task_id="skips", bash_command="exit 99")
        BashOperator(task_id="fails", bash_command="echo why; exit 3")
        BashOperator(task_id="long", bash_command="#" * 200_000 + "\\necho end")
        task.bash(lambda name: name, task_id="script")("job.sh")
        task.bash(lambda: "echo '{\\"n\\": 1}'", task_id="split", multiple_outputs=True, output_processor=eval)()
    """)
    assert (run["env"], run["long"], run["script"]) == ("1 env", "end", "2024-02-28")
    assert run.outcomes["skips"].state == "skipped"
    assert "exited with code 3. Its last line was: why" in run.error("fails")
    assert [value.key for value in run.outcomes["split"].values] == ["n", "return_value"]


def test_a_command_that_times_out_takes_its_children_with_it(bundle):
    bundle.run(
        "BashOperator(task_id='t', bash_command='sleep 60 & echo $! >pid; wait', cwd=d.folder, execution_timeout=0.3)"
    )
    pid = int((bundle.root / "dags/pid").read_text())
    eventually(lambda: not is_alive(pid), 10)


def test_a_function_runs_in_another_interpreter_with_its_arguments_and_helpers(bundle):
    bundle.write("dags/helper.py", "NAME = 'helper'")
    run = bundle.run(f"""
        @task.external_python(python={sys.executable!r})
        def t(pair: date, ds, **context):
            import os, helper
            return pair, ds, context["params"], helper.NAME, os.getpid() != {psutil.Process().pid}

        @task.external_python(python={sys.executable!r})
        def broken(): raise KeyError("inside")

        t((1, 2)); broken()
    """)
    assert run["t"] == ((1, 2), "2024-02-28", {}, "helper", True)
    assert "KeyError: 'inside'" in run.error("broken")


def test_a_virtualenv_has_its_requirements_and_nothing_else_and_can_be_kept(bundle):
    wheel = bundle.root / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "ANSWER = 42")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    bundle.write("dags/requirements.txt", str(wheel))
    run = bundle.run("""
        @task.virtualenv(
            requirements="requirements.txt", index_urls=[], system_site_packages=False, venv_cache_path=d.folder
        )
        def t(logical_date):
            import importlib.util, sys, tiny
            return tiny.ANSWER, importlib.util.find_spec("pendulum"), logical_date, sys.prefix

        @task.virtualenv
        def sharing():
            import pendulum
            return pendulum.__name__

        t(); t(); sharing()
    """)
    assert run["t"][:3] == (42, None, DATE) and run["t"] == run["t__1"]
    assert run["sharing"] == "pendulum"


TRIGGER = "TriggerDagRunOperator(task_id='t', trigger_dag_id='child', trigger_run_id='of_{{ run_id }}', %s)"


@pytest.mark.parametrize(("last_state", "outcome"), [("success", "success"), ("failed", "failed")])
def test_a_triggered_run_is_waited_for(bundle, last_state, outcome):
    bundle.runtime.states = ["running", last_state]
    run = bundle.run(TRIGGER % "conf={'day': '{{ ds }}'}, execution_date='{{ ts }}', wait_for_completion=True")
    [request] = bundle.runtime.requests
    assert (request.run_id, request.conf, request.logical_date) == ("of_run_1", {"day": "2024-02-28"}, DATE)
    assert run.outcomes["t"].state == outcome and not bundle.runtime.states


@pytest.mark.parametrize(("options", "state"), [("", "failed"), ("skip_when_already_exists=True", "skipped")])
def test_triggering_a_run_that_exists(bundle, options, state):
    bundle.runtime.runs = {"of_run_1"}
    assert bundle.run(TRIGGER % options).outcomes["t"].state == state
