import socket
import subprocess
import sys
from unittest import mock

import pytest
from aiosmtpd.controller import Controller

from rayflow.model.protocol.callbacks import DagCallback, TaskCallback
from rayflow.model.protocol.work import InstanceSummary
from rayflow.model.states import Cause, RunState, TaskState
from rayflow.sdk.values.encoding import EncodedItems
from tests.sdk.harness import DATE, IMPORTS

NOTING = """
def note(event):
    def callback(context):
        Variable.set(event, f"{context['ti'].task_id} {context['ti'].state} {context.get('exception')!r}")
    return callback
EVENTS = ("execute", "success", "retry", "failure", "skipped")
NOTES = {f"on_{event}_callback": note(event) for event in EVENTS}
"""


@pytest.mark.parametrize(
    ("statement", "try_number", "state", "retryable", "notes"),
    [
        ("pass", 1, "success", True, {"success": "t success None"}),
        ("raise AirflowSkipException", 1, "skipped", True, {"skipped": "t skipped None"}),
        ("raise KeyError(1)", 1, "failed", True, {"retry": "t up_for_retry KeyError(1)"}),
        ("raise KeyError(1)", 2, "failed", True, {"failure": "t failed KeyError(1)"}),
        ("raise AirflowFailException", 1, "failed", False, {"failure": "t failed AirflowFailException()"}),
        ("raise SystemExit(3)", 2, "failed", True, {"failure": "t failed SystemExit(3)"}),
    ],
)
def test_how_a_task_ends_decides_its_outcome_and_callbacks(bundle, statement, try_number, state, retryable, notes):
    body = f"@task(retries=1, **NOTES)\ndef t(): {statement}\nt()"
    outcome = bundle.run(body, imports=IMPORTS + NOTING, try_number=try_number).outcomes["t"]
    assert (outcome.state, outcome.retryable) == (state, retryable)
    assert bundle.runtime.variables == {"execute": "t running None", **notes}


def test_a_failure_logs_the_authors_frames_only(bundle, caplog):
    run = bundle.run("@task\ndef t(): 1 / 0\nt()")
    assert run.error("t") == "ZeroDivisionError: division by zero"
    assert 'main.py", line 5, in t' in caplog.text and "rayflow/sdk" not in caplog.text


def test_a_failing_callback_changes_nothing_and_the_next_still_runs(bundle):
    body = "task(lambda: 1, task_id='t', on_success_callback=[lambda c: 1 / 0, note('success')])()"
    assert bundle.run(body, imports=IMPORTS + NOTING)["t"] == 1
    assert "success" in bundle.runtime.variables


STOPPABLE = """
    import time
    from rayflow.sdk.exceptions import TaskTerminated

    class Job(BaseOperator):
        def execute(self, context):
            try:
                {action}
            except Exception:
                return "swallowed"
        def on_kill(self):
            Variable.set("killed", "yes")

    Job(task_id="t", execution_timeout=timedelta(seconds=0.05))
"""


@pytest.mark.parametrize(
    ("action", "cause"), [("time.sleep(60)", Cause.TIMEOUT), ("raise TaskTerminated", Cause.STOPPED)]
)
def test_a_timeout_or_a_stop_cannot_be_swallowed_and_calls_on_kill(bundle, action, cause):
    assert bundle.run(STOPPABLE.format(action=action)).outcomes["t"].cause == cause
    assert bundle.runtime.variables == {"killed": "yes"}


def test_each_attempt_has_its_own_operator_and_arguments(bundle):
    run = bundle.run("""
        import threading
        MISSING = object()

        @task
        def t(n, seen, lock, marker):
            seen["items"].append(n)
            return [seen, marker is MISSING]

        t.partial(seen={"items": []}, lock=threading.Lock(), marker=MISSING).expand(n=[1, 2])
    """)
    assert run["t"] == [[{"items": [1]}, True], [{"items": [2]}, True]]


def test_a_method_used_as_the_callable_sees_the_rendered_copy(bundle):
    run = bundle.run("""
        class Report(PythonOperator):
            template_fields = ("day",)
            def __init__(self, day, **kwargs):
                super().__init__(python_callable=self.report, **kwargs)
                self.day = day
            def report(self):
                return self.day
        Report(task_id="t", day="{{ ds }}")
    """)
    assert run["t"] == "2024-02-28"


def test_ordered_callbacks_run_without_the_task(bundle):
    body = "task(lambda: Variable.set('ran', 1), task_id='t', **NOTES)()\nEmptyOperator(task_id='last')"
    [dag] = bundle.define(body, "on_failure_callback=note('dag')", IMPORTS + NOTING).dags
    bundle.runtime.instances = [
        InstanceSummary("t", -1, TaskState.FAILED, 1),
        InstanceSummary("last", -1, TaskState.SUCCESS, 1, DATE, DATE),
    ]
    assert (
        bundle.run_dag(dag, only="t", callback=TaskCallback("t", -1, 1, TaskState.UP_FOR_RETRY, "it died")).state
        == "success"
    )
    assert bundle.run_dag(dag, callback=DagCallback(RunState.FAILED, "it died")).state == "success"
    assert bundle.runtime.variables == {"retry": "t up_for_retry AirflowException('it died')", "dag": "t failed None"}


def test_a_notifier_is_rendered_anew_for_each_attempt(bundle):
    bundle.run("""
        class Tell(BaseNotifier):
            template_fields = ("text",)
            text = "index {{ ti.map_index }}"
            def notify(self, context):
                Variable.set(self.text, "told")
        task(lambda n: n, task_id="t", on_success_callback=Tell()).expand(n=[1, 2])
    """)
    assert list(bundle.runtime.variables) == ["index 0", "index 1"]


def test_a_failure_is_mailed_unless_that_is_turned_off(bundle, configure):
    received = []

    class Inbox:
        async def handle_DATA(self, server, session, envelope):
            received.append(envelope)
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Controller(Inbox(), hostname="127.0.0.1", port=port)
    server.start()
    configure(SMTP__SMTP_HOST="127.0.0.1", SMTP__SMTP_PORT=port, SMTP__SMTP_STARTTLS=False)
    try:
        bundle.run(
            "t = task(lambda: 1 / 0, task_id='t')\nt(); t.override(retries=1, email_on_retry=False)()",
            "default_args={'email': 'a@example.com; b@example.com'}",
        )
    finally:
        server.stop()
    [mail] = received
    assert mail.rcpt_tos == ["a@example.com", "b@example.com"]
    assert b"d.t failed in run_1" in mail.content


def test_pulls_of_a_mapped_task_by_index_and_in_full(bundle):
    run = bundle.run("""
        @task
        def read(ti):
            ti.xcom_push("own", (1,))
            pull = ti.xcom_pull
            mapped = [pull("m"), pull("m", map_indexes=1), pull("m", map_indexes=[2, 0])]
            return [*mapped, pull("none", default=0), pull(key="own")]
        task(lambda n: n * 10, task_id="m").expand(n=[1, 2, 3]) >> read()
    """)
    assert run["read"] == [[10, 20, 30], 20, [30, 10], 0, (1,)]


@pytest.mark.parametrize(("imports", "expected"), [("airflow.sdk", [1, None]), ("airflow", [1])])
def test_a_missing_value_holds_its_place_in_airflow_3_only(bundle, imports, expected):
    body = "task(lambda: 1, task_id='a')() >> task(lambda ti: ti.xcom_pull(['a', 'b']), task_id='t')()"
    assert bundle.run(body, imports=f"{IMPORTS}from {imports} import DAG\n")["t"] == expected


def test_a_dict_annotation_splits_the_value_and_a_missing_key_is_explained(bundle):
    run = bundle.run("""
        @task
        def split() -> "dict[str, Unimported]": return {"a": 1}
        @task
        def whole(): return {"a": 1}
        @task
        def echo(value): return value
        echo(split()["a"]); echo(whole()["a"])
    """)
    assert run["echo"] == 1
    assert "multiple_outputs=True" in run.error("echo__1")


@pytest.mark.parametrize(("value", "message"), [("'abc'", "must be a list"), (None, "not None"), ([1, 2, 3], "is 2")])
def test_a_value_that_cannot_be_expanded_fails_the_task_that_gave_it(bundle, configure, value, message):
    configure(CORE__MAX_MAP_LENGTH=2)
    run = bundle.run(f"task(lambda x: x, task_id='m').expand(x=task(lambda: {value}, task_id='t')())")
    assert message in run.error("t")


def test_mapping_in_all_its_forms(bundle):
    run = bundle.run("""
        @task
        def echo(x, y=""): return x if y == "" else [x, y]
        named = lambda name: echo.override(task_id=name)
        words, table = named("words")(["a", "b"]), named("table")({"k": 1})
        upper = named("upper").expand(x=words.map(str.upper))
        named("product").expand(x=upper, y=[1, "{{ ds }}"])
        named("pairs").expand(x=table.concat(words.zip(table, fillvalue=0)))
        named("sets").expand_kwargs(words.map(lambda word: {"x": word, "y": 2}))
        PythonOperator.partial(task_id="classic", python_callable=lambda a, b: [a, b], op_kwargs={"b": table}).expand(
            op_args=words.map(lambda word: [word])
        )

        @task_group
        def group(x, y="default"): return echo(echo(x), y)
        named("gathered")(group.expand_kwargs([{"x": 1}, {"x": 2, "y": "{{ ds }}"}]))
    """)
    assert run["product"] == [["A", 1], ["A", "2024-02-28"], ["B", 1], ["B", "2024-02-28"]]
    assert run["pairs"] == [("k", 1), ("a", ("k", 1)), ("b", 0)]
    assert run["sets"] == [["a", 2], ["b", 2]]
    assert run["classic"] == [["a", {"k": 1}], ["b", {"k": 1}]]
    assert run["gathered"] == [[1, "default"], [2, "2024-02-28"]]


def test_the_map_label_can_use_what_the_task_put_in_the_context(bundle):
    bundle.run("""
        @task(map_index_template="{{ city }}")
        def t(name): get_current_context()["city"] = name.title()
        t.expand(name=["oslo"])
    """)
    assert (bundle.runtime.map_label, bundle.runtime.rendered["op_kwargs"]) == ("Oslo", {"name": "oslo"})


@pytest.mark.parametrize("mapping", ["expand(city=found.map(lambda one: one['city']))", "expand_kwargs(found)"])
def test_a_template_reads_the_mapped_arguments_which_stay_unrendered(bundle, mapping):
    run = bundle.run(f"""
        found = task(lambda: [dict(city=dict(name="oslo")), dict(city=dict(name="{{{{ ds }}}}"))], task_id="t")()
        @task
        def save(city, path): return [city["name"], path]
        save.partial(path="out/{{{{ task.op_kwargs.city.name }}}}.json").{mapping}
    """)
    assert run["save"] == [["oslo", "out/oslo.json"], ["{{ ds }}", "out/{{ ds }}.json"]]


def test_the_attempts_of_a_map_split_their_input_once_between_them(bundle):
    with mock.patch.object(EncodedItems, "__init__", autospec=True, side_effect=EncodedItems.__init__) as split:
        run = bundle.run("task(lambda x: x, task_id='m').expand(x=task(lambda: [*range(50)], task_id='t')())")
    assert (run["m"], split.call_count) == ([*range(50)], 1)


def test_a_plain_task_imports_nothing_heavy():
    program = """
import sys, datetime
from rayflow import DAG, task
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.model.protocol.work import Order, RunInfo
from rayflow.sdk.execution.task_runner import run_attempt
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.sealing import Keyring
from unittest.mock import Mock
del sys.modules["asyncio"]
with DAG("d") as d: task(lambda ds: ds, task_id="t")()
runtime = Mock(storage=SealingStorage("nowhere", Keyring(Mock())))
assert run_attempt(d, "t", RunInfo(1, "d", "r", "manual", datetime.datetime.now()), Order(1, -1, 1, 0), runtime).values
heavy = {"cryptography", "pendulum", "jinja2", "jsonschema", "asyncio", "croniter", "ray", "sqlalchemy"}
print(*heavy & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
