import sqlite3
from contextlib import closing

import pytest

from rayflow.model.bundles import DAG_FOLDER, Reading
from rayflow.operations.dags.airflow_releases import local_reading
from rayflow.settings import load_settings
from rayflow.store.db.database import Database
from rayflow.store.definitions import airflow_releases
from tests.server.site import Site
from tests.store.test_dumps import DUMPS


def daily(dag_id, module="airflow", argument="schedule"):
    return f"from {module} import DAG\nmade = DAG({dag_id!r}, {argument}='@daily', start_date='2026-01-01')"


def catches_up(site, dag_id):
    return site.until(lambda: site.dag(dag_id))["catchup"]


@pytest.mark.slow
def test_a_folder_waits_for_a_decision_and_then_keeps_it(tmp_path):
    with Site(tmp_path) as site:
        site.write("plain.py", daily("plain"))
        assert "starts no runs until it is known which Airflow" in site.error_in("plain.py")
        refused = site.http.post("/dags/plain/dagRuns", json={"logical_date": None})
        assert refused.status_code == 400 and "airflow_version" in refused.text

        site.write("new.py", daily("new", "airflow.sdk"))
        site.until(lambda: not site.errors())
        assert not catches_up(site, "plain")

        (site.folder / "dags" / "new.py").unlink()
        site.write("old.py", daily("old", argument="schedule_interval"))
        assert not catches_up(site, "old") and not catches_up(site, "plain")
        assert local_reading(load_settings(site.environ), site.folder / "dags").airflow_version == 3

        with site.database.write() as conn:
            airflow_releases.record_imported(conn, 2, ["plain"])
        assert catches_up(site, "plain")


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"a": 2, "b": 2, "native": None}, Reading(2, "upgrade")),
        ({"a": 2, "b": 3}, Reading(None, "upgrade", {"a": 2, "b": 3})),
        ({"native": None}, Reading()),
    ],
)
def test_an_upgrade_keeps_the_reading_of_each_dag(tmp_path, versions, expected):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old, old:
        old.executescript((DUMPS / "0001.sql").read_text(encoding="utf-8"))
        for number, (dag_id, version) in enumerate(versions.items(), 100):
            header = f'{{"airflow_version": {version}}}' if version else "{}"
            columns = "dag_id, file, version_id, is_paused, is_stale"
            old.execute(f"INSERT INTO dag ({columns}) VALUES (?, 'dags/x.py', ?, 0, 0)", (dag_id, number))
            old.execute("INSERT INTO dag_version VALUES (?, ?, 1, '', '', ?, '', 0)", (number, dag_id, header))
    with closing(Database(f"sqlite:///{tmp_path / 'old.db'}")) as database:
        database.migrate()
        with database.write() as conn:
            assert airflow_releases.get_reading(conn, DAG_FOLDER) == expected
            decided = airflow_releases.decide_once(conn, DAG_FOLDER, Reading(3))
    for dag_id, version in versions.items():
        assert version is None or decided.exceptions.get(dag_id, decided.version) == version
