import os
import shutil
from contextlib import closing

import pytest

from rayflow.settings import settings
from rayflow.store.db.database import Database
from tests.deployment import Deployment
from tests.postgres import NO_POSTGRES, find_programs, throwaway_postgres

pytest.register_assert_rewrite("tests.project_cases")
pytest_plugins = ["tests.dag_fixtures"]
# They need environments of their own, which `make test-providers` and `make test-airflow` build.
collect_ignore = ["providers", "real_airflow"]

LONG_GROUPS = ("clusters", "RayExecutor", "LocalExecutor", "test_pages", "test_templates", "test_shared_loads")
# The other faults come with leases of 2 s or with a busy neighbour.
FAULTS_WITH_DEFAULT_LEASES = ("test_restarts", "test_retention")


def pytest_configure(config):
    # Or a developer's own ~/airflow/airflow.cfg would be read.
    os.environ["AIRFLOW_CONFIG"] = os.devnull
    if os.environ.get("CI") and not find_programs():
        raise pytest.UsageError(f"{NO_POSTGRES}, which CI does not allow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share an installation go to the same process."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        installation = params.get("rayflow") or params.get("move")
        has_own_ray = item.path.parent.name in ("cluster", "standalone")
        if item.path.parent.name == "chaos" and item.path.stem not in FAULTS_WITH_DEFAULT_LEASES:
            item.add_marker(pytest.mark.alone)
        item.add_marker(pytest.mark.xdist_group(installation or ("clusters" if has_own_ray else item.path.stem)))
    if hasattr(config, "workerinput"):
        # The long groups spend much of their time waiting, so they start first and the others fill in.
        items.sort(key=lambda item: item.get_closest_marker("xdist_group").args[0] not in LONG_GROUPS)


def pytest_terminal_summary(terminalreporter):
    if not find_programs():
        terminalreporter.write_line(NO_POSTGRES, yellow=True)


@pytest.fixture(autouse=True)
def no_tracebacks(request):
    """Blame a test for what the shared deployments that it uses log while it runs."""
    # Fixtures of a wider scope have been set up by now.
    shared = {one for one in request.node.funcargs.values() if isinstance(one, Deployment)}
    for deployment in shared:
        deployment.check_log("between the test before and this one")
    yield
    for deployment in shared:
        deployment.check_log("during this test")


@pytest.fixture(scope="session")
def postgres():
    if not find_programs():
        pytest.skip(NO_POSTGRES)
    with throwaway_postgres() as server:
        yield server


def migrated(url):
    with closing(Database(url)) as database:
        database.migrate()
    return url


@pytest.fixture(scope="session")
def migrated_postgres(postgres):
    return migrated(postgres.new_database())


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    file = tmp_path_factory.mktemp("migrated") / "test.db"
    migrated(f"sqlite:///{file}")
    return file


@pytest.fixture(params=["postgres", "sqlite"])
def database_url(request, tmp_path):
    """An empty database of each kind. For `database` it is a copy of a migrated one, which is quicker to make."""
    is_copy = "database" in request.fixturenames
    if request.param == "postgres":
        like = request.getfixturevalue("migrated_postgres") if is_copy else None
        return request.getfixturevalue("postgres").new_database(like)
    if is_copy:
        shutil.copy(request.getfixturevalue("migrated_sqlite"), tmp_path / "test.db")
    return f"sqlite:///{tmp_path / 'test.db'}"


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        yield database


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """For a client in this process, which keeps the files of results in its home."""
    monkeypatch.setenv("RAYFLOW_HOME", str(tmp_path / "client"))
    settings.cache_clear()
    yield tmp_path / "client"
    settings.cache_clear()
