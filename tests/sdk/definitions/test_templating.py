from datetime import timedelta

import pytest

from rayflow.model.protocol.work import ConnectionRecord
from rayflow.model.states import RunType
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.secrets.connections import Connection
from tests.sdk.harness import DATE, IMPORTS, run_summary

ECHO = IMPORTS + "@task\ndef echo(value): return value\n"
AIRFLOW_2 = ECHO + "from airflow import DAG\n"


def test_airflow_2_dates_follow_the_schedule(bundle):
    start = DATE.replace(hour=0, minute=0)
    run = bundle.run(
        "echo('{{ prev_ds }} {{ execution_date | ds }} {{ next_ds_nodash }} {{ tomorrow_ds }} {{ ts_nodash }}')",
        "schedule_interval='0 0 * * 3', start_date=datetime(2024, 1, 1)",
        AIRFLOW_2,
        run_type=RunType.SCHEDULED,
        logical_date=start,
        data_interval_start=start,
        data_interval_end=start + timedelta(days=7),
    )
    assert run["echo"] == "2024-02-21 2024-02-28 20240306 2024-02-29 20240228T000000"


def test_only_an_airflow_3_run_can_lack_dates(bundle):
    body = "echo('{{ ds }}'); task(lambda ds: [ds], task_id='t')()"
    assert bundle.run(body, imports=AIRFLOW_2, logical_date=None)["echo"] == "2024-02-28"
    run = bundle.run(body, imports=ECHO + "from airflow.sdk import DAG\n", logical_date=None)
    assert "'ds' is undefined" in run.error("echo") and run["t"] == [None]


def test_the_previous_run_is_fetched_only_if_it_is_used(bundle):
    bundle.runtime.previous = run_summary("before", "success", start_date=DATE - timedelta(days=2))
    bundle.run("task(lambda **context: context['ds'], task_id='t')()")
    assert bundle.runtime.asked_for_previous == 0
    run = bundle.run("task(lambda **c: (c['logical_date'] - c['prev_start_date_success']).days, task_id='t')()")
    assert run["t"] == 2


def test_templates_are_found_in_nested_values_and_objects(bundle):
    run = bundle.run(
        """
        class Query:
            template_fields = ("day",)
            day = "{{ ds }}"
            def __init__(self): self.table = "orders"
        t = task(lambda nested, query: [nested, query.day], task_id="t")
        t({"a": ("{{ 1 + 1 }}", literal("{{ kept }}"))}, Query())
        """
    )
    assert run["t"] == [{"a": ("2", "{{ kept }}")}, "2024-02-28"]


def test_files_macros_filters_and_plugin_macros(bundle):
    bundle.write("dags/sql/q.sql", "{% include 'head.sql' %} {{ team | shout }} {{ macros.tools.double(2) }}")
    bundle.write("dags/sql/head.sql", "select {{ ds }}")
    bundle.write(
        "plugins/tools.py",
        """
        from airflow.plugins_manager import AirflowPlugin
        def double(n): return 2 * n
        class Tools(AirflowPlugin):
            name, macros = "tools", [double]
        """,
    )
    run = bundle.run(
        "echo.override(templates_exts=['.sql'])('q.sql'); echo.override(templates_exts=['.sql'])('none.sql')",
        "template_searchpath='dags/sql', user_defined_macros={'team': 'ops'}, "
        "user_defined_filters={'shout': str.upper}",
        ECHO,
    )
    assert run["echo"] == "select 2024-02-28 OPS 4"
    assert "wrap it in literal()" in run.error("echo__1")


def test_native_rendering_gives_objects_and_still_refuses_unknown_names(bundle):
    run = bundle.run(
        "echo('{{ params.sizes }}'); echo('{{ nope }}')",
        "render_template_as_native_obj=True, params={'sizes': [1]}",
        ECHO,
    )
    assert run["echo"] == [1]
    assert "'nope' is undefined" in run.error("echo__1")


def test_data_is_never_rendered(bundle):
    run = bundle.run(
        """
        class Twice(BaseOperator):
            template_fields = ("text",)
            def __init__(self, text, **kwargs):
                super().__init__(**kwargs)
                self.text = f"{{{{ ds }}}} {text}"
            def execute(self, context):
                self.render_template_fields(context)
                return self.text

        given = echo("{{ dag_run.conf.text }}")
        listed = echo.override(task_id="listed")([given])
        echo.override(task_id="mapped").expand(value=listed)
        Twice.partial(task_id="twice").expand(text=listed)
        BashOperator.partial(task_id="bash", bash_command='echo "$X"').expand(env=listed.map(lambda x: {"X": x}))
        task.bash(lambda text: "echo {{ ds }} " + text.upper(), task_id="built")(given)
        """,
        imports=ECHO,
        conf={"text": "{{ 6 + 1 }}"},
    )
    assert run["listed"] == run["mapped"] == run["bash"] == ["{{ 6 + 1 }}"]
    assert run["twice"] == [run["built"]] == ["2024-02-28 {{ 6 + 1 }}"]


def test_conf_overrides_params_and_is_checked_against_a_tasks_own(bundle):
    body = """
        task(lambda params, task: [params, task.params["a"]], task_id="t", params={"b": 2})()
        task(lambda: 1, task_id="strict", params={"a": Param(1, maximum=3)})()
    """
    run = bundle.run(body, "params={'a': 1, 'b': 1, 'c': 1}", conf={"a": 5})
    assert run["t"] == [{"a": 5, "b": 2, "c": 1}, 5]
    assert "Invalid value for param 'a'" in run.error("strict")


def test_the_arguments_of_a_dag_function_are_params(bundle):
    [dag] = bundle.parse(ECHO + "@dag\ndef d(a, b=2): echo([a, b, f'{b}!'])\nd(1)").dags
    assert bundle.run_dag(dag, conf={"b": 7})["echo"] == [1, 7, "7!"]


def test_secrets_are_hidden_wherever_they_come_from(bundle, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_API_KEY", "from-env")
    monkeypatch.setenv("AIRFLOW_CONN_WEB", "http://me:p%40ss@example.com?token=tok-1&region=eu")
    bundle.runtime.variables = {"api_key": "shadowed", "site": "harbour", "db": '{"host": "h", "password": "nested"}'}
    bundle.runtime.connections = {"db": ConnectionRecord("db", "postgres", host="h", password="stored")}
    run = bundle.run(
        "echo('{{ var.value.api_key }} {{ var.value.site }} {{ var.json.db.host }} "
        "{{ conn.web.login }} {{ conn.db.host }}')",
        imports=ECHO,
    )
    assert run["echo"] == "from-env harbour h me h"
    assert bundle.runtime.hidden == {"from-env", "nested", "p@ss", "tok-1", "stored"}


def test_a_missing_variable_is_a_key_error_that_says_where_to_set_it(bundle):
    assert "AIRFLOW_VAR_SITE" in bundle.define("Variable.get('site')").error
    assert bundle.define("try: Variable.get('site')\nexcept KeyError: pass").error is None


@pytest.mark.parametrize(
    "fields",
    [
        {"conn_type": "google_cloud", "login": "a@b", "password": "p:/?#", "host": "Host", "port": 1, "schema": "s"},
        {"conn_type": "http", "host": "https://example.com", "schema": "", "extra": '{"nested": {"n": 1}}'},
        {"conn_type": "sqlite", "host": "/data/file.db", "schema": "", "extra": '{"mode": "ro"}'},
    ],
)
def test_a_connection_survives_its_uri(fields):
    original = Connection("c", **fields)
    assert Connection.from_text("c", original.get_uri()).as_record() == original.as_record()


def test_a_malformed_connection_does_not_show_its_password():
    with pytest.raises(AirflowException) as raised:
        Connection.from_text("c", "postgres://me:hunter2/x@host")
    assert "hunter2" not in str(raised.value)
