import shutil
import signal
from functools import partial

import pytest

from rayflow.bundles.snapshots.checkouts import materialize
from rayflow.storage.files import Storage
from tests.deployment import PASSWORD, eventually
from tests.server.history import add_try
from tests.server.site import Site, dag_source


def version(site, dag_id):
    return site.dag(dag_id)["latest_dag_version"]["version_number"]


def described(site, dag_id, text):
    return site.until(lambda: (site.dag(dag_id) or {}).get("description") == text)


@pytest.fixture
def own_site(tmp_path):
    with Site(tmp_path, dag_processor__min_file_process_interval=0.2) as running:
        yield running


def test_edit_makes_a_version_only_when_the_dag_differs_and_earlier_runs_keep_their_code(site):
    first = site.add_dag("edited")
    run = site.trigger("edited")
    site.write("edited.py", dag_source("edited") + "# a comment")
    site.until(lambda: site.dag("edited")["last_parsed_time"] != first["last_parsed_time"])
    assert version(site, "edited") == 1
    assert site.trigger("edited").get()["bundle_version"] != run.get()["bundle_version"] == first["bundle_version"]

    site.write("edited.py", dag_source("edited", "description='new'"))
    described(site, "edited", "new")
    assert version(site, "edited") == 2
    assert run.get()["dag_versions"][0]["version_number"] == 1


@pytest.mark.parametrize(
    ("name", "file", "content", "expression"),
    [
        ("module", "lib/words.py", "TEXT = '{}'", "__import__('lib.words').words.TEXT"),
        ("plugin", "../plugins/extra_words.py", "TEXT = '{}'", "__import__('extra_words').TEXT"),
        ("data", "conf/text.yaml", "{}", "open(__file__.replace('data.py', 'conf/text.yaml')).read()"),
    ],
)
def test_change_to_what_a_file_reads_parses_it_again(site, name, file, content, expression):
    site.write(f"{name}.py", dag_source(name, f"description={expression}"))
    site.error_in(f"{name}.py")
    for text in ("one", "two"):
        site.write(file, content.format(text))
        described(site, name, text)


def test_new_file_in_a_listed_folder_parses_again(site):
    site.write("tables/a.json", "")
    listing = "' '.join(sorted(__import__('os').listdir(__file__.replace('lists.py', 'tables'))))"
    site.add_dag("lists", f"description={listing}")
    site.write("tables/b.json", "")
    described(site, "lists", "a.json b.json")


USES = """
    import subprocess
    from pathlib import Path
    from rayflow import *

    with DAG("uses"):
        @task
        def work():
            from uses_lib import lazy
            subprocess.run(["python", Path(__file__).parent / "tools" / "fit.py"])
            return "first"
        work()
        BashOperator(task_id="job", bash_command="".join(["uses", "_job", ".sh"]))
"""


def test_an_edit_of_any_file_that_a_task_uses_makes_a_version_and_no_other_does(site):
    used = {
        "uses_lib/lazy.py": "from . import deep\nx = 'first'",
        "uses_lib/deep.py": "x = 'first'",
        "tools/fit.py": "print('first')",
        "uses_job.sh": "echo first; {% include 'parts/more.sh' %}",
        "uses.py": USES,
    }
    for name, content in used.items():
        site.write(name, content)
    site.await_dag("uses")
    site.write("uses_lib/unused.py", "x = 1")
    site.write("tools/other.py", "x = 1")
    site.add_dag("bystander")
    edits = {name: content.replace("first", "second") for name, content in used.items()} | {"parts/more.sh": "new"}
    for number, (name, content) in enumerate(edits.items(), 2):
        site.write(name, content)
        assert site.until(lambda: (now := version(site, "uses")) >= number and now) == number, name  # noqa: B023
    shown = site.get("/dagSources/uses", version_number=site.trigger("uses").get()["dag_versions"][0]["version_number"])
    assert ('return "second"' in shown["content"], version(site, "bystander")) == (True, 1)


def test_a_try_shows_the_files_and_the_version_that_it_ran_and_a_viewer_only_the_dags_file(site):
    site.write(".env", "PASSWORD=hunter2")
    site.add_dag("ran", "description='old'")
    run = site.trigger("ran")
    add_try(site, run, "only", "failed", snapshot_id=(snapshot_id := run.get()["bundle_version"]))
    site.write("ran.py", dag_source("ran", "description='new'"))
    described(site, "ran", "new")
    site.call("POST", f"{run.path}/clear", {"dry_run": False, "run_on_latest_version": True})
    numbers = [one["version_number"] for one in (run.tries("only")[0]["dag_version"], *run.get()["dag_versions"])]
    assert numbers == [1, 2]
    code, page = site.url + run.attempts("only")[0]["code_url"], f"/dags/ran?tab=code&snapshot={snapshot_id}"
    assert snapshot_id in site.http.get(f"{site.url}/dags/ran/runs/{run.run_id}/tasks/only?tab=attempts").text
    assert (
        "dags/.env" in site.get(code)["files"] and "hunter2" in site.http.get(f"{site.url}{page}&file=dags/.env").text
    )
    site.call("POST", "/users", {"username": "reader", "password": PASSWORD, "role": "viewer"})
    token = site.call("POST", f"{site.url}/auth/token", {"username": "reader", "password": PASSWORD})["access_token"]
    get = partial(site.http.get, headers={"Authorization": f"Bearer {token}"})
    assert (get(code).json()["files"], "'old'" in get(f"{code}/dags/ran.py").text) == (["dags/ran.py"], True)
    assert [
        get(url).status_code for url in (site.url + page, f"{code}/dags/.env", f"{site.url}{page}&file=dags/.env")
    ] == [200, 403, 403]


def test_changed_template_reaches_new_runs(site):
    site.write("scripts/job.sh", "echo one")
    site.add_dag("templated", body="BashOperator(task_id='job', bash_command='scripts/job.sh')")
    site.write("scripts/job.sh", "echo two")

    def script():
        snapshot = site.dag("templated")["bundle_version"]
        root = materialize(Storage(str(site.home / "storage")), snapshot, site.folder / "copies")
        return (root / "dags/scripts/job.sh").read_text()

    site.until(lambda: script() == "echo two")


@pytest.mark.parametrize(("damage", "status"), [("deleted", 404), ("broken", 400), ("emptied", 404), ("ignored", 404)])
def test_lost_dag_starts_no_runs_keeps_its_history_and_comes_back(site, damage, status):
    file, ignore_file = f"{damage}/dag.py", f"{damage}/.airflowignore"
    site.write(file, dag_source(damage))
    site.unpause(damage)
    run = site.trigger(damage)
    match damage:
        case "deleted":
            shutil.rmtree(site.dags / damage)
        case "ignored":
            site.write(ignore_file, "dag.py")
        case _:
            site.write(file, "import rayflow  # dag" + ("\n(" if damage == "broken" else ""))
    site.until(lambda: not site.dag(damage))
    refusal = site.http.post(f"/dags/{damage}/dagRuns", json={})
    assert (refusal.status_code, file in refusal.text) == (status, True)
    assert site.get("/dags", dag_id_pattern=damage)["dags"] == []
    assert run.states() == {"only": None}

    site.write(file, dag_source(damage))
    site.write(ignore_file, "")
    assert not site.until(lambda: site.dag(damage))["is_paused"]
    assert (version(site, damage), len(site.runs(damage)), file in site.errors()) == (1, 1, False)


def test_renamed_file_keeps_its_dag(site):
    site.add_dag("moves")
    (site.dags / "moves.py").rename(site.dags / "销售 report.py")
    site.until(lambda: (site.dag("moves") or {}).get("relative_fileloc") == "销售 report.py")
    assert "销售 report.py" not in site.errors()


def test_fixing_a_file_that_hangs_does_not_wait_for_it(own_site):
    started = own_site.folder / "started"
    own_site.write("slow.py", f"import time  # rayflow dag\nopen('{started}', 'w')\ntime.sleep(600)")
    eventually(started.exists)
    own_site.add_dag("slow")
    assert "timed out" not in own_site.output("dag-processor")


def test_routine_parse_follows_variables_and_outside_files_but_not_the_clock(own_site):
    (outside := own_site.folder / "outside.txt").write_text("one")
    own_site.add_dag("reads_outside", f"description=open('{outside}').read()")
    own_site.add_dag("follows", "description=Variable.get('mood', 'calm')")
    first = own_site.add_dag("drifts", "start_date=(now := __import__('pendulum').now('Asia/Tokyo')), doc_md=str(now)")
    own_site.call("POST", "/variables", {"key": "mood", "value": "busy"})
    outside.write_text("two")
    described(own_site, "follows", "busy")
    described(own_site, "reads_outside", "two")
    own_site.until(lambda: own_site.dag("drifts")["last_parsed_time"] != first["last_parsed_time"])
    assert version(own_site, "drifts") == 1


def test_restart_makes_no_version_and_notices_what_went_meanwhile(site):
    first = site.add_dag("stays", body="[EmptyOperator(task_id=name) for name in {'a', 'b', 'c', 'd', 'e', 'f'}]")
    site.add_dag("goes")
    site.processor.terminate()
    assert site.processor.wait() == 0
    (site.dags / "goes.py").unlink()
    site.processor = site.spawn("dag-processor")
    site.until(lambda: site.dag("stays")["last_parsed_time"] != first["last_parsed_time"])
    assert (version(site, "stays"), site.dag("goes")) == (1, None)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_processor(own_site, ending):
    started = own_site.folder / "started"
    source = f"""
        import subprocess, time  # rayflow dag
        subprocess.Popen(["sleep", "600"])
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("{started}", "w")
        time.sleep(600)
    """
    own_site.write("spawns.py", source)
    eventually(started.exists)
    own_site.processor.send_signal(ending)
    eventually(lambda: [process.pid for process in own_site.processes()] == [own_site.server.pid], 10)


def test_flipping_the_folders_link_switches_revision(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "dag.py").write_text(dag_source("synced", f"description={name!r}"))
    (tmp_path / "current").symlink_to("one")
    with Site(tmp_path, core__dags_folder=tmp_path / "current") as site:
        described(site, "synced", "one")
        (tmp_path / "next").symlink_to("two")
        (tmp_path / "next").replace(tmp_path / "current")
        described(site, "synced", "two")
