import json

import pytest
from typer.testing import CliRunner

from rayflow.cli.main import app
from rayflow.settings import settings
from rayflow.store.db.dialects import is_postgres


@pytest.fixture
def rayflow(request, site):
    """Runs a command: through the server on Postgres, and straight on the database on SQLite, unless a test says."""
    way = getattr(request, "param", "url" if is_postgres(site.database.engine) else "database")
    environ = site.environ | ({"RAYFLOW_URL": site.url} if way == "url" else {})

    def run(*arguments, typed=None, **extra):
        return CliRunner().invoke(app, arguments, input=typed, env=environ | extra, catch_exceptions=False)

    settings.cache_clear()
    yield run
    settings.cache_clear()


def as_json(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
