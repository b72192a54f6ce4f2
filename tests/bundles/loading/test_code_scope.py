import pickle
import sys

import pytest

from rayflow import DagBag
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.compat.names import NAMES

NATIVE = "from rayflow import DAG\n"
AIRFLOW_2 = "from airflow import DAG\n"
AIRFLOW_3 = "from airflow.sdk import DAG\n"
DAILY = "import datetime\nd = DAG('d', schedule='@daily', start_date=datetime.datetime(2024, 1, 1))"


def defaults_of(parsed):
    header = parsed.dags[0].header
    return header.airflow_version, header.schedule.timetable.kind, header.schedule.catchup, header.max_active_tasks


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        (NATIVE, (None, "CronDataIntervalTimetable", True, None)),
        (AIRFLOW_2, (2, "CronDataIntervalTimetable", True, 16)),
        (AIRFLOW_3, (3, "CronTriggerTimetable", False, 16)),
        (AIRFLOW_2 + "import airflow.providers.standard.operators.bash\n", (3, "CronTriggerTimetable", False, 16)),
        ("from shared import DAG\n", (3, "CronTriggerTimetable", False, 16)),
    ],
)
def test_a_file_of_a_snapshot_that_has_no_reading_is_read_by_its_own_imports(bundle, imports, expected):
    bundle.write("dags/shared.py", AIRFLOW_3)
    assert defaults_of(bundle.parse(imports + DAILY)) == expected


def test_settings_override_how_a_file_is_read(bundle, configure):
    configure(CORE__AIRFLOW_VERSION=3)
    assert defaults_of(bundle.parse(AIRFLOW_2 + DAILY)) == (3, "CronTriggerTimetable", False, 16)
    configure(SCHEDULER__CREATE_CRON_DATA_INTERVALS=True, SCHEDULER__CATCHUP_BY_DEFAULT=True)
    assert defaults_of(bundle.parse(AIRFLOW_2 + DAILY)) == (3, "CronDataIntervalTimetable", True, 16)


def test_an_airflow_2_dag_with_no_schedule_runs_daily_and_one_with_none_does_not(bundle):
    source = (
        AIRFLOW_2
        + "a = DAG('a', start_date='2024-01-01')\nb = DAG('b', schedule_interval=None, start_date='2024-01-01')"
    )
    kinds = [dag.header.schedule.timetable.kind for dag in bundle.parse(source).dags]
    assert kinds == ["DeltaDataIntervalTimetable", "NullTimetable"]


def test_an_airflow_1_file_loads_and_runs(bundle):
    parsed = bundle.parse("""
        import airflow
        from airflow.models import BaseOperator
        from airflow.operators.bash_operator import BashOperator
        from airflow.operators.dummy_operator import DummyOperator
        from airflow.operators.python_operator import PythonOperator
        from airflow.utils.decorators import apply_defaults
        from airflow.utils.trigger_rule import TriggerRule

        class Stage(BaseOperator):
            template_fields = "key"

            @apply_defaults
            def __init__(self, bucket="", key="", *args, **kwargs):
                super(Stage, self).__init__(*args, **kwargs)
                self.bucket, self.key = bucket, key

            def execute(self, context):
                return f"{self.bucket}/{self.key}"

        args = {"start_date": airflow.utils.dates.days_ago(2), "bucket": "lake", "sla": 60, "provide_context": True}
        dag = airflow.DAG("old", default_args=args, schedule_interval="@hourly", concurrency=3, default_view="graph")
        stage = Stage(task_id="stage", key="{{ execution_date.year }}/{{ yesterday_ds }}", dag=dag)
        say = BashOperator(task_id="say", bash_command="echo hi", xcom_push=True, task_concurrency=1, dag=dag)
        read = PythonOperator(
            task_id="read", python_callable=lambda ds, **kw: [ds, kw["ti"].xcom_pull("say")], provide_context=True
        )
        dag >> read
        stage >> say >> read >> DummyOperator(task_id="end", trigger_rule=TriggerRule.NONE_FAILED_OR_SKIPPED)
    """)
    assert parsed.warnings == ["sla has no effect: SLAs were removed in Airflow 3"]
    [dag] = parsed.dags
    assert (dag.header.max_active_tasks, dag.tasks[1].max_active_tis_per_dag) == (3, 1)
    assert dag.tasks[-1].trigger_rule == "none_failed_min_one_success"
    run = bundle.run_dag(dag)
    assert (run["stage"], run["read"]) == ("lake/2024/2024-02-27", ["2024-02-28", "hi"])


def test_every_airflow_name_resolves(bundle):
    source = "".join(f"from {module} import {', '.join(names)}\n" for module, names in NAMES.items() if names)
    assert bundle.parse(source).error is None


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from airflow.operators.bash import BashOperater", "Did you mean 'BashOperator'?"),
        ("from airflow.operators.bash import Variable", "Variable is in airflow.sdk"),
        ("import airflow.operators.pyhton", "Did you mean 'airflow.operators.python'?"),
        ("import airflow.providers.cncf.kubernetes.operators", "apache-airflow-providers-cncf-kubernetes"),
        ("from airflow.hooks.postgres_hook import PostgresHook", "apache-airflow-providers-postgres"),
        ("import airflow.hooks.never_hook", "moved to a provider package"),
    ],
)
def test_a_missing_airflow_name_says_what_to_do(bundle, statement, advice):
    assert advice in bundle.parse(statement).error


def test_an_installed_provider_is_used_and_an_installed_airflow_is_not(bundle, monkeypatch):
    bundle.write("site/airflow/__init__.py", "raise SystemExit('the real Airflow was imported')")
    bundle.write("site/airflow/providers/dbt/acme/__init__.py", "from airflow.models import BaseOperator as Acme")
    monkeypatch.syspath_prepend(bundle.root / "site")
    monkeypatch.setattr("rayflow.bundles.loading.code_scope._airflow_modules", {})
    parsed = bundle.parse(AIRFLOW_2 + "from airflow.providers.dbt.acme import Acme\nwith DAG('d'): Acme(task_id='a')")
    assert parsed.error is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 1\ndef broken(:", '"dags/main.py", line 2'),
        ("import sys\nsys.exit(3)", "SystemExit: 3"),
        ("import helper", '"dags/helper.py", line 1'),
        (NATIVE + "with DAG('d'): pass\nwith DAG('d'): pass", "Two DAGs have the id 'd'. The first is on line 2"),
        ("\0", "dags/main.py"),
    ],
)
def test_a_broken_file_gives_an_error_and_no_dags(bundle, source, expected):
    bundle.write("dags/helper.py", "1 / 0")
    parsed = bundle.parse(source)
    assert expected in parsed.error and not parsed.dags


def test_importing_from_another_dag_file_does_not_take_its_dags(bundle):
    bundle.write("dags/other.py", NATIVE + "TABLE = 'orders'\nwith DAG('other'): pass")
    parsed = bundle.parse(NATIVE + "from other import TABLE\nwith DAG(TABLE): pass")
    assert [dag.header.dag_id for dag in parsed.dags] == ["orders"]


def test_scopes_take_turns_without_sharing_modules_or_leaving_any(bundle):
    bundle.write("dags/lib/counter.py", "SEEN = []")
    bundle.write("plugins/late.py", "")
    bundle.write("dags/main.py", AIRFLOW_3 + "from lib import counter\nimport dags.lib.counter")
    before = (list(sys.path), list(sys.meta_path))
    first, second = CodeScope(bundle.root), CodeScope(bundle.root)
    with first:
        first.load("dags/main.py")
        sys.modules["lib.counter"].SEEN.append(1)
        __import__("late")
    with second:
        second.load("dags/main.py")
        assert sys.modules["lib.counter"].SEEN == [] and "late" not in sys.modules
    with first:
        assert sys.modules["lib.counter"].SEEN == [1]
    assert {"late", "lib", "lib.counter", "dags.lib.counter"} < first.modules.keys()
    assert not {"airflow", "airflow.sdk", *first.modules} & sys.modules.keys()
    assert (sys.path, sys.meta_path) == before
    assert not list(bundle.root.rglob("*.pyc"))


def test_a_class_of_a_dag_file_unpickles_in_a_scope_that_has_not_loaded_it(bundle):
    source = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass Row:\n  n: int"
    bundle.write("dags/v1.2/json.py", source)
    with CodeScope(bundle.root) as scope:
        scope.load("dags/v1.2/json.py")
        [module] = scope.modules.values()
        pickled = pickle.dumps(module.Row(7))
    with CodeScope(bundle.root):
        assert repr(pickle.loads(pickled)) == "Row(n=7)"


def test_a_dagbag_has_the_dags_and_the_errors_of_a_folder(bundle):
    bundle.write("flows/good.py", AIRFLOW_2 + "import names\nwith DAG(names.ID): pass")
    bundle.write("flows/names.py", "ID = 'good'")
    bundle.write("flows/bad.py", AIRFLOW_2 + "DAG()")
    bag = DagBag(dag_folder=bundle.root / "flows")
    assert bag.dag_ids == ["good"]
    assert list(bag.import_errors) == [str(bundle.root / "flows/bad.py")]


def test_dag_test_hands_over_its_files_and_keeps_the_airflow_names_in_force(bundle, monkeypatch):
    bundle.write("dags/main.py", AIRFLOW_2 + "with DAG('d'): pass")
    bundle.write("variables.json", '{"limits": {"top": 9}}')
    bundle.write("connections.env", "# comment\ndb=postgres://me@host/sales")
    monkeypatch.setattr(
        "rayflow.sdk.dag_extensions.run_test", lambda dag, **given: given | {"on": "airflow" in sys.modules}
    )
    given = (
        DagBag(bundle.root / "dags")
        .get_dag("d")
        .test(variable_file_path=bundle.root / "variables.json", conn_file_path=bundle.root / "connections.env")
    )
    assert (given["variables"], given["connections"]["db"].schema) == ({"limits": '{"top": 9}'}, "sales")
    assert given["on"] and given["logical_date"]
