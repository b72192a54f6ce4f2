"""What provider packages build on. tests/providers runs the packages themselves."""

import sys
from datetime import UTC, datetime

from rayflow.compat.utilities import renew_from_kt
from rayflow.timetables import CronDataIntervalTimetable, CronTriggerTimetable, Timetable
from rayflow.timetables.cron_mixin import CronMixin
from tests.sdk.harness import IMPORTS, states, value

BASES = """
from airflow.providers.common.compat.sdk import (
    BaseOperatorLink, DecoratedOperator, ResumableJobMixin, XCom, redact, task_decorator_factory
)
"""


def test_links_are_kept_however_the_task_ends_and_one_that_fails_harms_nothing(bundle):
    body = """
        class Broken(BaseOperatorLink):
            name = "Broken"
        class Job(BaseOperatorLink):
            name = "The job"
            def get_link(self, operator, *, ti_key):
                return f"https://example.com/{XCom.get_value(key='job', ti_key=ti_key)}"
        class Submit(BaseOperator):
            operator_extra_links = (Broken(), Job())
            def execute(self, context):
                context["ti"].xcom_push("job", self.task_id)
                assert self.task_id == "good"
        Submit(task_id="good"), Submit(task_id="bad")
    """
    spec = bundle.define(body, imports=IMPORTS + BASES).dags[0]
    assert spec.tasks[0].links == (("Broken", "_link_Broken"), ("The job", "_link_Job"))
    run = bundle.test(body, before=BASES)
    assert states(run) == {"good": "success", "bad": "failed"}
    assert [value(run, name, "_link_Job") for name in ("good", "bad")] == [
        "https://example.com/good",
        "https://example.com/bad",
    ]


def test_a_retry_finds_its_job_again_and_success_forgets_it(bundle):
    body = """
        class Remote(ResumableJobMixin, BaseOperator):
            def execute(self, context):
                return self.execute_resumable(context), context["task_state_store"].get(self.external_id_key)
            def submit_job(self, context): return f"job of try {context['ti'].try_number}"
            def get_job_status(self, job, context): return self.task_id
            def is_job_active(self, status): return status in ("running", "not_durable")
            def is_job_succeeded(self, status): return status == "done"
            def poll_until_complete(self, job, context):
                assert context["ti"].try_number > 1 and self.task_id != "done"
            def get_job_result(self, job, context): return job
        for name in ("running", "done", "lost", "not_durable"):
            Remote(task_id=name, retries=1, durable=name != "not_durable")
    """
    run = bundle.test(body, before=BASES)
    jobs = [value(run, name) for name in ("running", "done", "lost", "not_durable")]
    assert jobs == [(f"job of try {number}", None) for number in (1, 1, 2, 2)]


def test_a_providers_decorator_leaves_the_function_to_its_operator(bundle):
    body = """
        class Elsewhere(BaseOperator):
            def execute(self, context):
                return self.get_python_source().splitlines()[0], self.op_kwargs
        class Decorated(DecoratedOperator, Elsewhere):
            pass
        def work(n, day):
            raise AssertionError
        task_decorator_factory(work, decorated_operator_class=Decorated).partial(day="{{ ds }}").expand(n=[1])
    """
    assert bundle.run(body, imports=IMPORTS + BASES)["work"] == [("def work(n, day):", {"day": "2024-02-28", "n": 1})]


def test_a_log_call_takes_keywords_and_redact_hides_what_is_known(bundle, caplog):
    body = """
        @task
        def work(task):
            mask_secret("open sesame")
            task.log.warning("Started %s", "it", share="5%")
            return redact({"note": "say open sesame", "api_key": "k", "size": 1})
        work()
    """
    assert bundle.run(body, imports=IMPORTS + BASES)["work"] == {"note": "say ***", "api_key": "***", "size": 1}
    assert "Started it share='5%'" in caplog.text


def test_a_custom_timetable_has_the_helpers_of_a_cron_one():
    class Own(CronMixin, Timetable):
        pass

    tick = datetime(2024, 3, 31, 4, tzinfo=UTC)
    for kind in (Own, CronDataIntervalTimetable, CronTriggerTimetable):
        timetable = kind("0 6 * * *", timezone="Europe/Berlin")
        assert timetable._align_to_next(tick) == timetable._align_to_prev(tick) == tick
        assert timetable._get_prev(tick).to_datetime_string() == "2024-03-30 05:00:00"
        assert timetable._get_next(tick).to_datetime_string() == "2024-04-01 04:00:00"
        assert (timetable._expression, timetable._timezone.name) == ("0 6 * * *", "Europe/Berlin")


def test_a_module_that_a_provider_has_moved_is_still_found(bundle):
    source = """
        from airflow.utils.deprecation_tools import add_deprecated_classes
        add_deprecated_classes({"former": {"Ratio": "fractions.Fraction", "*": "math"}}, "email")
        from email.former import Ratio, floor
        assert floor(Ratio(7, 2)) == 3
    """
    assert bundle.parse(source).error is None
    del sys.modules["email.former"]


def test_a_kerberos_ticket_is_asked_of_kinit(configure, capfd):
    configure(KERBEROS__KINIT_PATH="echo", KERBEROS__CCACHE="tickets")
    assert renew_from_kt("me", "my.keytab") == 0
    assert capfd.readouterr().out == "-k -t my.keytab -c tickets me\n"
