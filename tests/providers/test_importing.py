import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from rayflow.bundles.loading.code_scope import CodeScope, parse_file
from tests.deployment import environment

PROVIDERS = "amazon cncf.kubernetes common.sql docker http postgres sftp slack smtp sqlite ssh"
# A transfer to another system needs that system's provider or library.
NEEDS_MORE = re.compile(r"Install the package|provider to be installed|No module named '(bson|sagemaker_studio)'")


def test_every_module_imports_and_its_operators_serialize(tmp_path):
    command = [sys.executable, "-P", Path(__file__).with_name("sweep.py"), *PROVIDERS.split()]
    env = environment(tmp_path) | {"AWS_EC2_METADATA_DISABLED": "true"}
    found = json.loads(subprocess.check_output(command, env=env)).values()
    assert not {name: why for one in found for name, why in one["failures"].items() if not NEEDS_MORE.search(why)}
    assert sum(one["modules"] for one in found) > 230
    assert sum(one.get("serialized", 0) for one in found) > 280


def test_a_provider_stays_loaded_when_the_next_runs_code_is(tmp_path):
    def load():
        with CodeScope(tmp_path):
            return import_module("airflow.providers.sqlite.hooks.sqlite")

    assert load() is load()


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from airflow.providers.postgres.operators.postgres import PostgresOperator", "SQLExecuteQueryOperator"),
        ("from airflow.providers.sqlite.operators.sqlite import SqliteOperator", "SQLExecuteQueryOperator"),
        ("from airflow.providers.http.operators.http import SimpleHttpOperator", "operators.http.HttpOperator"),
        ("import airflow.providers.cncf.kubernetes.operators.kubernetes_pod", "operators.pod.KubernetesPodOperator"),
        ("import airflow.providers.snowflake.hooks.snowflake", "package apache-airflow-providers-snowflake"),
        ("from airflow.sdk import task; task.pyspark", "package apache-airflow-providers-apache-spark"),
        ("from airflow.sdk import Connection; Connection('c', 'mysql').get_hook()", "no provider package"),
    ],
)
def test_what_is_missing_is_named(tmp_path, statement, advice):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/old.py").write_text(statement)
    assert advice in parse_file(tmp_path, "dags/old.py").error
