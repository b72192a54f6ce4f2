import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from rayflow.model.deferral import Fired, Resumption
from rayflow.model.states import Cause
from tests.sdk.harness import DATE, IMPORTS, states

BEFORE = f"""{IMPORTS}
import signal, time
from contextlib import suppress
from rayflow.sdk.exceptions import AirflowRescheduleException

def spin():
    end = time.monotonic() + 20
    while time.monotonic() < end:
        time.sleep(0.01)
    Variable.set("uninterrupted", "yes")

def nap():
    time.sleep(20)
    Variable.set("uninterrupted", "yes")
"""
BLOCKED = """mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try: spin()
        finally: signal.pthread_sigmask(signal.SIG_SETMASK, mask)"""
ESCAPES = {
    "own alarm": "signal.alarm(60); signal.alarm(0); nap()",
    "own handlers": "[signal.signal(one, signal.SIG_IGN) for one in (signal.SIGALRM, signal.SIGURG)]; spin()",
    "caught": "with suppress(BaseException): nap()",
    "blocked": BLOCKED,
    "caught and rescheduled": (
        "with suppress(BaseException): nap()\n        raise AirflowRescheduleException(datetime.now(UTC))"
    ),
}


def limited(body):
    operator = f"class Slow(BaseOperator):\n    def execute(self, context):\n        {body}"
    return f"{operator}\nSlow(task_id='t', execution_timeout=0.1)"


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("escape", ESCAPES)
def test_a_task_cannot_escape_its_execution_timeout(bundle, escape):
    run = bundle.run(limited(ESCAPES[escape]), imports=BEFORE)
    assert run.outcomes["t"].cause is Cause.TIMEOUT and "past its execution_timeout" in run.error("t")
    assert bundle.runtime.get_variable("uninterrupted") is None


def test_a_test_run_in_another_thread_times_out_too(bundle):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(bundle.run, limited("spin()"), imports=BEFORE).result(10)
    assert run.outcomes["t"].cause is Cause.TIMEOUT


@pytest.mark.timeout(method="thread")
def test_a_tasks_own_alarm_rings_and_is_its_only_one(bundle):
    body = """
        @task(execution_timeout=20)
        def t():
            rung = []
            signal.signal(signal.SIGALRM, lambda *_: rung.append(1))
            earlier, _ = signal.setitimer(signal.ITIMER_REAL, 0.01)
            while not rung:
                time.sleep(0.01)
            return earlier
        t()
    """
    assert bundle.run(body, imports=BEFORE)["t"] == 0


@pytest.mark.parametrize(("option", "state"), [("soft_fail=True", "skipped"), ("retries=3", "failed")])
@pytest.mark.parametrize(
    "wait",
    [
        "self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=0.05)), method_name='execute', timeout=self.timeout)",
        "self.defer(trigger=TimeDeltaTrigger(timedelta(days=1)), method_name='execute')",
        "raise AirflowRescheduleException(datetime.now(UTC) + timedelta(days=1))",
    ],
)
def test_a_sensors_timeout_counts_from_its_first_attempt_however_it_waits(bundle, wait, option, state):
    body = f"""
        class Never(BaseSensorOperator):
            def execute(self, context, event=None):
                {wait}
        Never(task_id="t", timeout=0.2, {option})
    """
    finished = bundle.test(body, imports=BEFORE)
    assert (states(finished), finished.get_task_instance("t").try_number) == ({"t": state}, 1)


def test_the_wait_for_a_person_does_not_count_against_a_later_deferral(bundle):
    parsed = bundle.define("""
        class Asks(BaseOperator):
            def answered(self, context, event):
                self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="fired")
            def fired(self, context, event):
                return "done"
        Asks(task_id="t", execution_timeout=60)
    """)

    def resumed(resumption):
        return bundle.run_dag(parsed.dags[0], order={"resumption": resumption, "try_started_at": DATE})

    answer = Fired(json.dumps({"responded_at": DATE.isoformat()}))
    deferral = resumed(Resumption("answered", "{}", answer, is_question=True)).outcomes["t"].deferral
    assert resumed(replace(deferral.resumption, fired=Fired("[null, 1]")))["t"] == "done"
