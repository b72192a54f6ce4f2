"""A change and its entry commit together, so whatever keeps the entry from being written undoes the change."""

import json

import pytest
from sqlalchemy import select
from typer.testing import CliRunner

from rayflow.cli.main import app
from rayflow.operations.auth import audit
from rayflow.settings import settings
from rayflow.store.db import schema


@pytest.fixture
def command(site):
    settings.cache_clear()
    yield lambda line: CliRunner().invoke(app, line.split(), env=site.environ)
    settings.cache_clear()


@pytest.fixture(scope="module", autouse=True)
def audited(site):
    site.add_dag("audited")


def contents(site):
    tables = (schema.variable, schema.connection, schema.pool, schema.account, schema.dag_run, schema.event_log)
    with site.database.read() as conn:
        return [conn.execute(query).all() for query in (*map(select, tables), select(schema.dag.c.is_paused))]


@pytest.mark.parametrize(
    "line",
    [
        "variables set audited 1",
        "connections add audited --conn-type http",
        "pools set audited 1",
        "users create -u audited -p long-enough",
        "dags trigger audited",
        "dags unpause audited",
    ],
)
def test_no_change_is_kept_without_its_entry(site, command, monkeypatch, line):
    def crash(conn, action):
        raise RuntimeError("The process died here")

    before = contents(site)
    with monkeypatch.context() as patch:
        patch.setattr(audit, "record", crash)
        assert "died here" in str(command(line).exception)
    assert contents(site) == before
    assert command(line).exit_code == 0
    assert len(contents(site)[5]) == len(before[5]) + 1


def test_an_entry_names_the_run_that_its_transaction_made(site):
    run = site.trigger("audited", conf={"url": "pg://u:hidden@db"})
    (entry,) = site.get("/eventLogs", run_id=run.run_id)["event_logs"]
    assert json.loads(entry["extra"])["conf"] == {"url": "pg://u:***@db"}
