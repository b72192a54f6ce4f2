import os
from contextlib import closing

import pytest
from typer.testing import CliRunner

from rayflow.cli.main import app
from rayflow.settings import settings
from tests.airflow_import.stand_in import KEY, StandIn
from tests.scheduler.conftest import scheduler as scheduler


@pytest.fixture
def airflow(tmp_path):
    with closing(StandIn(tmp_path / "airflow.db")) as airflow:
        yield airflow


@pytest.fixture
def rayflow(request, tmp_path):
    """Runs a command, on the test's database if it has one. A variable that is given as None is unset."""
    own = dict.fromkeys(name for name in os.environ if name.startswith(("RAYFLOW__", "AIRFLOW__")))
    own |= {"RAYFLOW_HOME": str(tmp_path), "RAYFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags")}
    if "database" in request.fixturenames:
        own["RAYFLOW__DATABASE__SQL_ALCHEMY_CONN"] = request.getfixturevalue("database_url")

    def run(*arguments, typed=None, **environ):
        settings.cache_clear()
        return CliRunner().invoke(app, list(map(str, arguments)), typed, own | environ, catch_exceptions=False)

    yield run
    settings.cache_clear()


@pytest.fixture
def run_import(rayflow, airflow):
    def run(*options, status=0, **environ):
        result = rayflow(
            "db", "import-airflow", airflow.url, "-y", *options, **{"AIRFLOW__CORE__FERNET_KEY": KEY} | environ
        )
        assert result.exit_code == status, result.output
        return result.output

    return run
