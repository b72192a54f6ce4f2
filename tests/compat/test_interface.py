"""Every name that Airflow has can be imported, and what Rayflow lacks fails where it is used."""

import inspect
from importlib import import_module

import pytest

from rayflow import DAG, BaseOperator, DagBag, dag, task
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.compat import interface
from rayflow.compat.missing import is_provider
from rayflow.compat.names import BY_NAME, NAMES, _places
from rayflow.sdk.bases.operator import COMMON
from rayflow.sdk.definitions.task_arguments import TaskArguments


def leads_to_a_provider(module, name):
    while moved := interface.recorded().get(module, {}).get(name):
        if name in NAMES.get(module, ()):
            return False
        module, _, name = moved.rpartition(".")
        if is_provider(module):
            return True
    return False


def test_every_recorded_name_can_be_imported(tmp_path):
    failures, count = [], 0
    with CodeScope(tmp_path) as scope, scope.importing(tmp_path):
        for module, names in interface.recorded().items():
            for name in names.keys() - {interface.ANY_NAME}:
                if not leads_to_a_provider(module, name) and name not in ("DAGS_FOLDER", "PLUGINS_FOLDER"):
                    count += 1
                    try:
                        getattr(import_module(module), name)
                    except Exception as error:
                        failures.append(f"{module}.{name}: {error}")
    assert failures == [] and count > 5000


def test_each_name_that_is_found_by_name_is_one_that_airflow_has():
    recorded = {name for names in interface.recorded().values() for name in names}
    assert _places(BY_NAME).keys() - recorded == set()


def test_what_is_only_imported_or_declared_stops_no_file(bundle):
    parsed = bundle.parse("""
        from abc import ABC
        from typing import Optional
        from airflow import DAG, settings
        from airflow.decorators.task_group import task_group as from_its_module
        from airflow.decorators import task_group
        from airflow.exceptions import AirflowException, PoolNotFound
        from airflow.models import DagModel, Log, Pool, XCom
        from airflow.operators.subdag import SubDagOperator
        from airflow.ti_deps.deps.base_ti_dep import BaseTIDep
        from airflow.utils.retries import retry_db_transaction
        from airflow.utils.session import NEW_SESSION, provide_session
        from airflow.www.auth import has_access

        class Mine(BaseTIDep, ABC): ...

        @has_access([])
        @retry_db_transaction
        @provide_session
        def unused(pool: Optional[Pool], logs: list[Log] | None, session: settings.Session = NEW_SESSION): ...

        assert issubclass(PoolNotFound, AirflowException) and task_group is from_its_module
        assert not isinstance(unused, SubDagOperator) and not hasattr(Pool, "get_pools")
        made = DAG("d")
    """)
    assert parsed.error is None and len(parsed.dags) == 1


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("from airflow.operators.subdag import SubDagOperator as S\nS(task_id='s')", "Use a TaskGroup"),
        ("from airflow.models import Pool\nPool.get_pools()", "cannot reach Rayflow's database"),
        ("from airflow import settings\nsettings.Session().query", "cannot reach Rayflow's database"),
        ("from airflow.models import DagRun\nDagRun.external_trigger.is_(False)", "cannot reach Rayflow's database"),
        ("from airflow.models import DagRun\nDagRun.find('d')", "only in a task"),
        ("from airflow.sdk import CronPartitionTimetable as T\nT('@daily')", "does not support asset partitions"),
        ("from airflow.settings import SQL_ALCHEMY_CONN as URL\nf'{URL}'", "Cannot use airflow.settings.SQL_ALCHEMY"),
        ("from airflow.settings import CAN_FORK\nif CAN_FORK: pass", "Cannot use airflow.settings.CAN_FORK"),
        ("from airflow.jobs.job import Job\nclass Mine(Job): ...\nMine()", "Cannot use airflow.jobs.job.Job"),
        ("from airflow.utils.retries import retry_db_transaction as r\nr(print)()", "retry_db_transaction"),
    ],
)
def test_using_what_rayflow_lacks_names_it(bundle, source, advice):
    assert advice in bundle.parse(source).error


def test_an_import_that_is_never_used_does_not_disturb_a_cached_task(bundle):
    imports = "from airflow.models import Pool\nfrom rayflow import *\n"
    assert bundle.run("task(lambda: Pool is None, task_id='t', cache=True)()", imports=imports)["t"] is False


def test_a_helper_module_may_have_the_name_of_its_folder(bundle):
    bundle.write("dags/dags.py", "NAME = 'hello'")
    parsed = bundle.parse("from airflow import DAG\nfrom dags import NAME\nmade = DAG(NAME)")
    assert [one.header.dag_id for one in parsed.dags] == ["hello"]


@pytest.mark.parametrize(
    ("sign", "own"), [("import airflow.operators.dummy", "2.11.2"), ("import airflow.sdk", "3.3.2")]
)
def test_a_bundles_code_sees_its_own_release_and_a_library_airflow_3(bundle, monkeypatch, sign, own):
    bundle.write("site/a_library.py", "def seen():\n    import airflow\n    return airflow.__version__")
    monkeypatch.syspath_prepend(bundle.root / "site")
    source = "from airflow.version import version\nmade = airflow.DAG('d', f'{version} {a_library.seen()}')"
    bundle.write("dags/main.py", f"{sign}\nimport a_library\n{source}")
    assert DagBag(bundle.root / "dags").dags["d"].description == f"{own} 3.3.2"


def parameters(function):
    return inspect.signature(function).parameters.keys()


def test_the_declared_arguments_of_a_task_are_those_that_it_takes():
    assert TaskArguments.__annotations__.keys() == COMMON - {"task_id", "provide_context", "replicas"}
    for function in (BaseOperator, BaseOperator.__init__, task):
        assert parameters(function) >= {"task_id", *TaskArguments.__annotations__}


def test_every_operator_and_dag_shows_all_of_its_arguments(tmp_path):
    with CodeScope(tmp_path):
        found = {
            getattr(import_module(module), name)
            for module, names in NAMES.items()
            for name in names
            if "Op" in name or "Sensor" in name
        }
        from airflow import DAG as Older
        from airflow.decorators import dag as older_dag
        from airflow.sdk import DAG as Newer
    for operator in (one for one in found if isinstance(one, type) and issubclass(one, BaseOperator)):
        assert parameters(operator.__init__) >= operator._own_arguments, operator
    named = parameters(DAG) - {"unknown"}
    for function in (Older, Older.__init__, older_dag, Newer, Newer.__init__, dag):
        assert parameters(function) >= named
    assert "schedule_interval" in parameters(Older) and "schedule_interval" not in parameters(Newer)


@pytest.mark.parametrize(("default", "first"), [("datetime(2024, 1, 1)", 2020), ("'2024-01-01'", 2024)])
def test_a_task_may_start_before_the_date_of_default_args_in_airflow_2(bundle, default, first):
    imports = "from datetime import *\nfrom airflow import DAG\nfrom airflow.operators.empty import EmptyOperator\n"
    body = "EmptyOperator(task_id='early', start_date='2020-01-01')\nEmptyOperator(task_id='usual')"
    (made,) = bundle.define(body, f"default_args={{'start_date': {default}}}", imports).dags
    assert made.header.schedule.start_date.year == first
    assert {one.task_id: one.start_date.year if one.start_date else first for one in made.tasks}["usual"] == 2024
