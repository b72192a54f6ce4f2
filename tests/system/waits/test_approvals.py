from contextlib import closing

import pytest
from sqlalchemy import select

from rayflow.store.db import schema
from rayflow.store.db.database import Database
from tests.deployment import eventually


def question(run, task_id):
    return f"{run.path}/taskInstances/{task_id}/-1/hitlDetails"


def answer(rayflow, run, task_id, option, **params):
    run.wait_for(task_id, "awaiting_input")
    rayflow.call("PATCH", question(run, task_id), {"chosen_options": [option], "params_input": params})


def test_answers_approve_reject_and_choose_a_branch(rayflow, start):
    run = start("""
        def after(name):
            return EmptyOperator(task_id=name)
        form = {"note": Param({}, type="object"), "size": 3}
        ApprovalOperator(task_id="yes", subject="Ship {{ dag.dag_id }}?", params=form) >> after("shipped")
        ApprovalOperator(task_id="no", subject="?", assigned_users=["admin"]) >> after("held")
        ApprovalOperator(task_id="strict", subject="?", fail_on_reject=True, retries=3)
        ways = dict(options=["Left", "right"], options_mapping={"Left": "left"})
        HITLBranchOperator(task_id="way", subject="?", **ways) >> [after("left"), after("right")]
    """)
    # To the SDK's own decoder, this would be code to run.
    note = {"__rayflow__": "pickle", "value": "AAAA"}
    answer(rayflow, run, "yes", "Approve", note=note)
    for task_id, option in (("no", "Reject"), ("strict", "Reject"), ("way", "Left")):
        answer(rayflow, run, task_id, option)
    run.wait()
    unusual = {name: state for name, state in run.states().items() if state != "success"}
    assert unusual == {"held": "skipped", "strict": "failed", "right": "skipped"}
    assert rayflow.get(question(run, "yes"))["subject"] == f"Ship {run.dag_id}?"
    assert "admin chose: Approve" in run.log("yes")
    assert "AAAA" in str(run.value("yes"))


def test_a_question_that_runs_out_of_time_takes_its_defaults_or_fails(rayflow, start):
    run = start("""
        options = dict(subject="?", options=["a", "b"], response_timeout=0.2)
        lenient = HITLOperator(task_id="lenient", defaults="b", params={"size": 3}, **options)
        task(lambda given: [given["chosen_options"], given["params_input"]], task_id="read")(lenient.output)
        HITLOperator(task_id="strict", **options)
        HITLOperator(task_id="unfilled", defaults="b", params={"why": Param()}, **options)
    """)
    run.wait()
    assert run.value("read") == [["b"], {"size": 3}]
    shown = rayflow.get(question(run, "lenient"))
    assert (shown["response_received"], shown["chosen_options"], shown["responded_by_user"]) == (True, ["b"], None)
    assert "HITLTimeoutError: Nobody answered in time" in run.log("strict")
    assert "its param 'why' has no default" in run.log("unfilled")


def test_a_function_asks_one_question_after_another(rayflow, start):
    run = start("""
        @task
        def ask():
            return [request_input(subject=subject, options=["a", "b"])["chosen_options"] for subject in ("1", "2")]
        ask()
    """)
    answer(rayflow, run, "ask", "b")
    eventually(lambda: rayflow.get(question(run, "ask"))["subject"] == "2")
    answer(rayflow, run, "ask", "a")
    assert (run.wait(), run.value("ask"), run.instance("ask")["try_number"]) == ("success", [["b"], ["a"]], 1)


def test_sensitive_fields_reach_the_task_and_nobody_else(rayflow, start):
    run = start("""
        @task
        def ask():
            form = {"code": Param(type="string", format="password", maxLength=20), "api_token": "default" + "-hush"}
            first = request_input(subject="1", options=["a"], params=form)["params_input"]
            request_input(subject="2", options=["a"])
            print(first)
            return [text.upper() for text in first.values()]
        ask()
    """)
    run.wait_for("ask", "awaiting_input")
    path, seen = question(run, "ask"), []
    for given, status in (({}, 400), ({"code": "hush" * 9}, 400), ({"code": "typed-hush", "api_token": "***"}, 200)):
        reply = rayflow.http.patch(path, json={"chosen_options": ["a"], "params_input": given})
        assert reply.status_code == status
        seen += [reply.text, rayflow.get(path)]
    eventually(lambda: rayflow.get(path)["subject"] == "2")
    with (
        closing(
            Database(rayflow.environ.get("RAYFLOW__DATABASE__SQL_ALCHEMY_CONN", f"sqlite:///{rayflow.home}/rayflow.db"))
        ) as database,
        database.read() as conn,
    ):
        for table in (schema.question, schema.trigger, schema.task_instance, schema.event_log):
            seen += map(tuple, conn.execute(select(table)))
    answer(rayflow, run, "ask", "a")
    assert (run.wait(), run.value("ask")) == ("success", ["TYPED-HUSH", "DEFAULT-HUSH"])
    assert "'code': '***'" in run.log("ask") and "hush" not in str([seen, run.log("ask")])


@pytest.mark.slow
def test_a_cached_task_asks_again_in_the_next_run(rayflow, start):
    run = start("ApprovalOperator(task_id='ask', subject='?', cache=True)")
    answer(rayflow, run, "ask", "Approve")
    run.wait()
    again = rayflow.trigger(run.dag_id)
    answer(rayflow, again, "ask", "Reject")
    assert (again.wait(), again.value("ask")["chosen_options"]) == ("success", ["Reject"])
