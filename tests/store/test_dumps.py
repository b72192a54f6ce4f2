"""What each schema stored must open whole under the latest. `python -m tests.store.test_dumps` dumps the latest."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import func, select

from rayflow.model.dag_spec import ValueRef
from rayflow.model.envelopes import read_envelope
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import load_settings
from rayflow.store.db import copying, schema
from rayflow.store.db.database import Database, known_revisions
from tests.core.harness import task
from tests.scheduler.fake_executor import fail, succeed
from tests.scheduler.harness import Scheduler

DUMPS = Path(__file__).parent / "dumps"
KEY = {"RAYFLOW__CORE__FERNET_KEY": "A" * 43 + "="}


def secrets_store_of(database, home):
    return SecretsStore(database, load_settings(KEY | {"RAYFLOW_HOME": str(home)}))


@pytest.mark.parametrize("revision", known_revisions())
def test_a_dump_migrates_whole_and_its_failed_run_can_be_finished(revision, database, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((DUMPS / f"{revision}.sql").read_text(encoding="utf-8"))
        names = {name for (name,) in old.execute("SELECT name FROM sqlite_master")} & schema.metadata.tables.keys()
        counts = {name: old.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for name in names}
    source = Database(f"sqlite:///{tmp_path / 'old.db'}")
    source.migrate()
    copying.copy_all(source, database)
    with database.read() as conn:
        assert {
            name: conn.scalar(select(func.count()).select_from(schema.metadata.tables[name])) for name in names
        } == counts
    assert secrets_store_of(database, tmp_path).get_variable("名前") == "secret"
    scheduler = Scheduler(database, tmp_path, None)
    (run,) = scheduler.runs("d")
    scheduler.clear(run, "b")
    assert (scheduler.state(run), scheduler.executor.started[0].inputs[0].values) == ("success", {-1: "[1, 2]"})
    scheduler.close()


def test_the_values_of_a_run_with_a_conf_that_an_upgrade_finds_unfinished_are_untrusted(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((DUMPS / "0001.sql").read_text(encoding="utf-8") + "UPDATE dag_run SET end_date = NULL;")
    with closing(Database(f"sqlite:///{tmp_path / 'old.db'}")) as database:
        database.migrate()
        with database.read() as conn:
            envelope, text = read_envelope(conn.scalar(select(schema.xcom.c.data)))
    assert (envelope.origin, text) == ("the conf", "[1, 2]")


def dump(home):
    database = Database(f"sqlite:///{home}/new.db")
    database.migrate()
    secrets_store_of(database, home).set_variable("名前", "secret", None)
    scheduler = Scheduler(database, home, None)
    scheduler.behaviour |= {"a": succeed([1, 2]), "b": fail(log="a line\n")}
    scheduler.deploy("d", task("a"), task("b", "a", inputs=(ValueRef("a"),)), tags=("example",))
    scheduler.trigger("d", conf={"size": 2})
    with closing(sqlite3.connect(f"{home}/new.db")) as conn:
        (DUMPS / f"{known_revisions()[-1]}.sql").write_text("\n".join(conn.iterdump()) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dump(Path(folder))
