from datetime import UTC, datetime, timedelta

import pytest

from tests.sdk.harness import states, value

TRIGGERS = """
import asyncio
class Yields(BaseTrigger):
    def __init__(self, what):
        self.what = what
    async def run(self):
        if self.what == "raise":
            raise OSError("no route")
        if self.what == "never":
            await asyncio.Event().wait()
        events = {"success": TaskSuccessEvent, "failed": TaskFailedEvent, "skipped": TaskSkippedEvent}
        if self.what in events:
            yield events[self.what](xcoms={"from_trigger": 1})
        elif self.what != "nothing":
            yield "not an event" if self.what == "text" else TriggerEvent(self.what)
class Defers(BaseOperator):
    def __init__(self, what, timeout=None, method="resume", **kwargs):
        super().__init__(task_id=kwargs.pop("task_id", "t"), **kwargs)
        self.what, self.limit, self.method = what, timeout, method
    def execute(self, context):
        self.defer(trigger=Yields(self.what), method_name=self.method, timeout=self.limit, kwargs={"kept": {1, 2}})
    def resume(self, context, event, kept):
        return [event, kept]
class Senses(Defers, BaseSensorOperator):
    pass
"""


def test_an_event_and_the_kept_arguments_come_back_as_they_went(bundle):
    run = bundle.test("Defers((date(2024, 1, 2), b'x'))", before=TRIGGERS)
    assert value(run, "t") == [(datetime(2024, 1, 2).date(), b"x"), {1, 2}]


@pytest.mark.parametrize(
    ("task", "state", "said"),
    [
        ("Defers('success')", "success", ""),
        ("Defers('skipped')", "skipped", "its trigger skipped it"),
        ("Defers('failed')", "failed", "trigger failed it"),
        ("Defers('raise')", "failed", "failed: OSError: no route"),
        ("Defers('nothing')", "failed", "ended without yielding an event"),
        ("Defers('text')", "failed", "must yield a TriggerEvent"),
        ("Defers('x', method='typo')", "failed", "has no such method"),
        ("Defers('never', timeout=0.01)", "failed", "did not fire within its timeout"),
        ("Defers('never', execution_timeout=0.2)", "failed", "ran past its execution_timeout"),
        ("Senses('never', timeout=0.01, retries=5)", "failed", "AirflowSensorTimeout"),
        ("Senses('never', timeout=0.01, soft_fail=True)", "skipped", "soft_fail"),
        ("Senses('raise', never_fail=True)", "skipped", "no route"),
    ],
)
def test_each_way_that_a_deferral_ends(bundle, caplog, task, state, said):
    run = bundle.test(task, before=TRIGGERS)
    assert [(ti.state, ti.try_number) for ti in run.get_task_instances()] == [(state, 1)]
    assert said in caplog.text
    assert value(run, "t", "from_trigger") == (1 if task[8:-2] in ("success", "skipped", "failed") else None)


def test_start_from_trigger_does_without_execute_and_renders_the_triggers_arguments(bundle):
    body = """
        from airflow.triggers.base import StartTriggerArgs
        class Starts(Defers):
            template_fields = ["what"]
            start_from_trigger = True
            start_trigger_args = StartTriggerArgs(f"{__name__}.Yields", "resume", {"what": ""}, {"kept": 0})
            execute = None
        Starts("{{ ds }}")
    """
    assert value(bundle.test(body, before=TRIGGERS), "t") == ["2024-02-28", 0]


@pytest.mark.parametrize(
    ("options", "state", "tries"),
    [
        ("", "failed", 3),
        ("soft_fail=True", "failed", 3),
        ("never_fail=True", "skipped", 1),
        ("silent_fail=True, timeout=0.05", "failed", 1),
    ],
)
def test_a_poke_that_raises(bundle, options, state, tries):
    run = bundle.test(
        f"PythonSensor(task_id='s', python_callable=lambda: 1 / 0, poke_interval=0.01, retries=2, {options})"
    )
    assert [(ti.state, ti.try_number) for ti in run.get_task_instances()] == [(state, tries)]


def test_a_rescheduled_sensor_keeps_its_try_and_counts_its_pokes(bundle):
    run = bundle.test("""
        @task.sensor(mode="reschedule", poke_interval=0)
        def third(label, ti, task_reschedule_count):
            return PokeReturnValue(task_reschedule_count == 2, [label, ti.try_number])
        third.expand(label=["a"])
    """)
    assert value(run, "third") == [["a", 1]]


def test_backoff_grows_with_the_wait_up_to_max_wait_and_never_passes_the_timeout(bundle):
    def pause(options, waited):
        began = datetime.now(UTC)
        sensor = f"PythonSensor(task_id='s', python_callable=bool, mode='reschedule', poke_interval=10, {options})"
        outcome = bundle.run(sensor, order={"first_started_at": began - timedelta(seconds=waited)}).outcomes["s"]
        return (outcome.due_at - began).total_seconds() if outcome.due_at else outcome.error

    assert 10 <= pause("", 1000) < 60
    assert 750 <= pause("exponential_backoff=True", 1000) < 1060
    assert 200 <= pause("exponential_backoff=True, max_wait=200", 1000) < 250
    assert pause("exponential_backoff=True, timeout=1100", 1000) == pytest.approx(100, abs=0.1)
    assert "AirflowSensorTimeout" in pause("timeout=999", 1000)


def test_a_time_sensor_is_due_at_its_moment(bundle):
    run = bundle.run("""
        options = dict(mode="reschedule", poke_interval=10**9, timeout=10**10)
        DateTimeSensor(task_id="date", target_time="2050-{{ ds[5:] }}T01:00:00+01:00", **options)
        TimeDeltaSensor(task_id="delta", delta=timedelta(days=10_000), **options)
        TimeDeltaSensor(task_id="over", delta=timedelta(hours=1), deferrable=True)
        TimeSensor(task_id="midnight", target_time=time(0))
        DayOfWeekSensor(task_id="day", week_day="Wednesday", use_task_logical_date=True)
    """)
    expected = {"date": datetime(2050, 2, 28, tzinfo=UTC), "delta": datetime(2051, 7, 16, 6, 30, tzinfo=UTC)}
    for name, moment in expected.items():
        assert timedelta() <= run.outcomes[name].due_at - moment < timedelta(seconds=5)
    assert {run.outcomes[name].state for name in ("over", "midnight", "day")} == {"success"}


def test_a_bash_sensor_tells_waiting_from_failing_and_refuses_injection(bundle):
    run = bundle.run(
        """
        BashSensor(task_id="waits", bash_command="exit 3", retry_exit_code=3, mode="reschedule")
        BashSensor(task_id="fails", bash_command="exit 4", retry_exit_code=3)
        BashSensor(task_id="injected", bash_command="test -f {{ dag_run.conf['name'] }}")
        """,
        conf={"name": "x; true"},
    )
    assert run.outcomes["waits"].state == "up_for_reschedule"
    assert "code 4" in run.error("fails")
    assert "Refused" in run.error("injected")


def test_only_tasks_that_sleep_in_a_worker_are_marked_as_poking(bundle, configure):
    body = """
        from airflow.sensors.date_time import DateTimeSensorAsync
        FileSensor(task_id="file", filepath="x")
        FileSensor(task_id="rescheduled", filepath="x", mode="reschedule")
        FileSensor.partial(task_id="mapped").expand(filepath=["x"])
        FileSensor.partial(task_id="deferred", deferrable=True).expand(filepath=["x"])
        DateTimeSensorAsync.partial(task_id="async").expand(target_time=["2030-01-01"])
        TriggerDagRunOperator(task_id="parent", trigger_dag_id="x", wait_for_completion=True)
    """
    assert {name for name, task in bundle.tasks(body).items() if task.pokes} == {"file", "mapped", "parent"}
    configure(OPERATORS__DEFAULT_DEFERRABLE=True)
    assert not any(task.pokes for task in bundle.tasks(body).values())


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ("FileSensor(task_id='s', filepath='x', mode='async')", "mode must be poke or reschedule"),
        ("FileSensor(task_id='s', filepath='x', timeout=-1)", "timeout must be"),
        ("FileSensor(task_id='s', filepath='x', soft_fail=True, never_fail=True)", "not both"),
        ("ExternalTaskSensor(task_id='s', external_dag_id='x', failed_states=['skipped'])", "not a state of a run"),
        ("ExternalTaskSensor(task_id='s', external_dag_id='x', failed_states=['success'])", "in two of"),
        ("HITLOperator(task_id='s', subject='?', options=['a'], defaults='b')", "'b' is not one of the options"),
        ("HITLOperator(task_id='s', subject='?', options=[])", "one or more strings"),
    ],
)
def test_bad_arguments_are_named_when_the_file_is_read(bundle, task, said):
    assert said in bundle.define(task).error


def test_a_retry_policy_decides_by_the_error(bundle):
    run = bundle.run("""
        policy = ExceptionRetryPolicy([
            RetryRule("not.installed.Error", RetryAction.FAIL),
            RetryRule(LookupError, RetryAction.FAIL),
            RetryRule("builtins.ZeroDivisionError", retry_delay=timedelta(days=2)),
        ])
        for name, function in dict(fatal=lambda: {}[1], later=lambda: 1 / 0, usual=lambda: int("x")).items():
            task(function, task_id=name, retries=1, retry_policy=policy)()
    """)
    assert [outcome.retryable for outcome in run.outcomes.values()] == [False, True, True]
    assert run.outcomes["later"].due_at > datetime.now(UTC) + timedelta(days=1)
    assert run.outcomes["usual"].due_at is None


def test_the_states_of_tasks_can_be_asked_of_the_class(bundle):
    run = bundle.test("""
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance as TI
        @task
        def ask(run_id):
            counts = [TI.get_ti_count("d", states=["success"]), TI.get_dr_count("d", run_ids=[run_id, "other"])]
            return [TI.get_task_states("d", task_ids=["m"])[run_id], counts]
        task(lambda n: n, task_id="m").expand(n=[1, 2]) >> ask()
    """)
    assert value(run, "ask") == [{"m_0": "success", "m_1": "success"}, [2, 1]]


def test_state_outlasts_a_try_and_is_each_instances_own(bundle):
    run = bundle.test("""
        @task(retries=1)
        async def submit(job, task_state_store):
            if known := await task_state_store.aget("job"):
                return [known, task_state_store.get("expired", "gone")]
            task_state_store.set("job", job)
            task_state_store.set("expired", 1, retention=timedelta())
            raise OSError
        submit.expand(job=["a", "b"])
    """)
    assert set(states(run).values()) == {"success"}
    assert value(run, "submit") == [["a", "gone"], ["b", "gone"]]


def test_the_stored_dag_knows_who_may_answer(bundle):
    tasks = bundle.tasks("""
        ApprovalOperator(task_id="one", subject="?", assigned_users=[{"id": "ann", "name": "Ann"}, "bo"])
        ApprovalOperator.partial(task_id="many", assigned_users="ann").expand(subject=["a", "b"])
    """)
    assert [task.assigned_users for task in tasks.values()] == [("ann", "bo"), ("ann",)]
