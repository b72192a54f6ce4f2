"""A large file or project holds up no other."""

import threading
from pathlib import Path
from queue import SimpleQueue

import pytest
from sqlalchemy import func, select

from rayflow.bundles.snapshots.checkouts import Checkouts
from rayflow.bundles.snapshots.manifests import Entry, Snapshot
from rayflow.model.bundles import DAG_FOLDER
from rayflow.model.dag_spec import DagHeader, DagSpec
from rayflow.processor.copies import Copies
from rayflow.processor.parse_results import ParseResults
from rayflow.processor.parsing.parse import Reads, Result
from rayflow.processor.sources.bundles import Revision
from rayflow.store.db import schema
from rayflow.store.definitions import dags
from tests.core.harness import task
from tests.scheduler.harness import every
from tests.server.site import Site


def parsed(results, snapshot_id, task_id="only", **counts):
    """Each file, by its name, defines so many DAGs."""
    files = {file: Entry(snapshot_id, False) for file in counts}
    revision = Revision(Snapshot(snapshot_id, files), Path(), frozenset(files), {})
    results.advance(revision, revision.change_from(results.revision))
    for file, count in counts.items():
        ids = (f"{file.removeprefix('copy_of_')}_{number}" for number in range(count))
        specs = [DagSpec(DagHeader(dag_id, file, every(None)), (task(task_id),)) for dag_id in ids]
        results.add(file, Result(specs, None), Reads({file}))


def count_versions(database):
    with database.read() as conn:
        return conn.scalar(select(func.count()).select_from(schema.dag_version))


def launchable(database, dag_id):
    with database.read() as conn:
        return dags.launchable(conn, dag_id)


def save_all(results):
    while results.has_unsaved:
        results.save()


@pytest.fixture
def results(database, monkeypatch):
    monkeypatch.setattr("rayflow.processor.parse_results.DAGS_AT_ONCE", 5, raising=False)
    return ParseResults(database, DAG_FOLDER, paused_at_creation=False)


def test_a_large_file_is_saved_in_parts_and_each_version_runs_with_its_own_code(database, results):
    parsed(results, "old", large=20, small=1)
    results.save()
    assert count_versions(database) == 6
    assert launchable(database, "small_0").snapshot_id == launchable(database, "large_0").snapshot_id == "old"
    save_all(results)
    assert count_versions(database) == 21

    parsed(results, "new", "renamed", large=19)
    results.save()
    assert [launchable(database, f"large_{number}").snapshot_id for number in (4, 5)] == ["new", "old"]
    save_all(results)
    assert launchable(database, "large_18").snapshot_id == "new" and launchable(database, "large_19").is_stale


def test_a_large_file_gets_its_ids_in_parts_once_another_has_given_them_up(database, results):
    parsed(results, "both", large=30, copy_of_large=30)
    save_all(results)
    assert launchable(database, "large_29").file == "large"
    revision = Revision(results.revision.snapshot, Path(), frozenset({"copy_of_large"}), {})
    results.advance(revision, revision.change_from(results.revision))
    results.save()
    assert launchable(database, "large_29").is_stale
    save_all(results)
    found = launchable(database, "large_29")
    assert (found.file, found.is_stale, found.error) == ("copy_of_large", False, None)


def test_a_project_that_is_slow_to_copy_holds_up_no_other(tmp_path):
    may_go_on, wakings = threading.Event(), SimpleQueue()

    class Contents:
        def manifest(self, snapshot_id):
            return {snapshot_id: Entry(snapshot_id, False)}

        def fetch(self, digests):
            assert "slow" not in digests or may_go_on.wait(30)

        def read(self, digest):
            return b""

    copies = Copies(Checkouts(tmp_path, Contents()), lambda: wakings.put(None), 2)
    assert [copies.take("slow"), copies.take("quick")] == [None, None]
    wakings.get(timeout=30)
    assert [copies.take("slow"), copies.take("quick")] == [None, tmp_path / "quick"]
    may_go_on.set()
    wakings.get(timeout=30)
    assert copies.take("slow") == tmp_path / "slow"


@pytest.mark.slow
def test_a_file_that_leaks_as_it_is_parsed_is_an_import_error(tmp_path):
    with Site(tmp_path, dag_processor__max_parse_mib=200, core__dagbag_import_timeout=10) as site:
        site.write("leaky.py", "import rayflow, time  # dag\nballast = b'x' * 300 * 2**20\ntime.sleep(600)")
        assert "took more than 200 MiB of memory" in site.error_in("leaky.py")


def test_a_dag_that_comes_back_to_a_large_file_never_runs_with_code_that_lacks_it(database, results):
    for snapshot_id, count in (("first", 20), ("lacking", 2)):
        parsed(results, snapshot_id, large=count)
        save_all(results)
    parsed(results, "restored", large=20)
    while results.has_unsaved:
        results.save()
        found = [launchable(database, f"large_{number}") for number in range(2, 20)]
        assert {one.snapshot_id for one in found if not one.is_stale} <= {"restored"}
    assert not any(one.is_stale for one in found)
