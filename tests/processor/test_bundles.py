import io
import json
import subprocess
import zipfile
from datetime import UTC, datetime, timedelta

import pytest

from rayflow import DAG, Client
from rayflow.bundles.snapshots.archives import zipped
from rayflow.model.errors import ConflictError
from rayflow.operations.maintenance.history import HistoryCleaner
from rayflow.timetables import DataInterval, Timetable
from tests.deployment import PASSWORD
from tests.server.site import Site, dag_source
from tests.server.trials import add_trials

AIRFLOW_DAG = """
from airflow import DAG
from datetime import datetime
made = DAG({!r}, schedule_interval="@daily", start_date=datetime(2020, 1, 1))
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(repository, files):
    write(repository, files)
    for command in ("init -qb main", "add .", "-c user.name=a -c user.email=a@example.com commit -qm change"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True, capture_output=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    top = tmp_path_factory.mktemp("bundles")
    imports = "from include.names import A\nfrom policy import B\nfrom config import C\n"
    project = {"include/names.py": "A = 'a'", "config/policy.py": "B = 'b'", "dags/config.py": "C = 'c'"}
    project |= {
        "dags/x.py": imports + dag_source("astro", "description=A + B + C"),
        "dags/y.py": AIRFLOW_DAG.format("as_3"),
    }
    write(top / "数据 team", project)
    write(top / "owned", {"x.py": dag_source("owned")})
    commit(top / "repo", {"flows/x.py": dag_source("from_git", "description='one'")})
    in_git = {"repo_url": str(top / "repo"), "tracking_ref": "main", "subdir": "flows", "refresh_interval": 0.2}
    bundles = [
        {"name": "team", "kwargs": {"path": str(top / "数据 team" / "dags"), "airflow_version": 3}},
        {"name": "git", "classpath": "airflow.providers.git.bundles.git.GitDagBundle", "kwargs": in_git},
        {"name": "owned", "team_name": "speech", "kwargs": {"path": str(top / "owned")}},
        {"name": "lost", "kwargs": {"repo_url": str(top / "nowhere")}},
    ]
    with Site(top, dag_processor__dag_bundle_config_list=json.dumps(bundles), dag_processor__max_file_mib=1) as running:
        yield running


def test_each_folder_has_its_own_imports_and_airflow_version(site):
    site.write("x.py", AIRFLOW_DAG.format("as_2"))
    astro, as_2, as_3 = (site.until(lambda name=name: site.dag(name)) for name in ("astro", "as_2", "as_3"))
    assert (astro["description"], astro["bundle_name"], as_2["bundle_name"]) == ("abc", "team", "dags-folder")
    assert (as_2["catchup"], as_3["catchup"]) == (True, False)
    assert [dag["dag_id"] for dag in site.get("/dags", bundle_name="team")["dags"]] == ["as_3", "astro"]


def test_a_bundle_is_read_only_once_its_team_exists_and_its_runs_are_that_teams(site):
    errors = site.until(lambda: site.get("/importErrors", bundle_name="owned")["import_errors"])
    assert "There is no team 'speech'" in errors[0]["stack_trace"] and site.dag("owned") is None
    site.call("PUT", "/teams/speech", {"gpus": 1})
    assert site.until(lambda: site.dag("owned"))["team"] == site.trigger("owned").get()["team"] == "speech"
    assert site.get("/importErrors", bundle_name="owned")["import_errors"] == []
    assert "bundles in the settings (owned)" in site.http.delete("/teams/speech").text


@pytest.mark.slow
def test_a_run_of_a_git_bundle_has_its_commit_though_the_dag_keeps_its_version(site):
    def started_at_head():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=site.folder / "repo", text=True).strip()
        return site.until(lambda: (run := site.trigger("from_git")).get()["git_commit"] == head and run), head

    site.until(lambda: site.dag("from_git"))
    first, old = started_at_head()
    commit(site.folder / "repo", {"flows/names.txt": "a"})
    second, new = started_at_head()
    add_trials(site.database, second, "fit", [({}, {"loss": [1]})])
    HistoryCleaner(site.database).delete_records(datetime.now(UTC))
    assert (first.get()["git_commit"], first.get()["git_dirty"]) == (old, False)
    assert first.get()["dag_versions"] == second.get()["dag_versions"]
    assert [trial["git_commit"] for trial in site.get("/dags/from_git/compare")["trials"]] == [new]


def test_git_bundle_follows_its_ref_and_keeps_its_dags_when_a_commit_is_refused(site):
    def errors(bundle):
        return [error["stack_trace"] for error in site.get("/importErrors", bundle_name=bundle)["import_errors"]]

    assert site.until(lambda: site.dag("from_git"))["description"] == "one"
    commit(site.folder / "repo", {"flows/x.py": dag_source("from_git", "description='two'")})
    site.until(lambda: site.dag("from_git")["description"] == "two")
    assert "'one'" in site.get("/dagSources/from_git", version_number=1)["content"]
    (site.folder / "repo" / "flows" / "key").symlink_to(site.home)
    commit(site.folder / "repo", {})
    assert "leaves the repository" in site.until(lambda: errors("git"))[0]
    assert site.dag("from_git")["description"] == "two"
    assert "Cannot fetch" in site.until(lambda: errors("lost"))[0]


def test_upload_is_replaced_and_deleted_as_a_whole(site):
    for dag_id in ("first_upload", "second_upload"):
        source = b"\xef\xbb\xbf" + dag_source(dag_id).replace("\n", "\r\n").encode()
        assert site.http.put("/bundles/我的", content=zipped({"dags\\子 目录\\a.py": source})).is_success
        assert site.until(lambda dag_id=dag_id: site.dag(dag_id))["relative_fileloc"] == "子 目录/a.py"
    assert not site.dag("first_upload")
    site.call("DELETE", "/bundles/我的")
    site.until(lambda: not site.dag("second_upload"))


def link():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        (member := zipfile.ZipInfo("a.py")).external_attr = 0o120777 << 16
        archive.writestr(member, "../b.py")
    return buffer.getvalue()


BAD_UPLOADS = {
    "up": (zipped({"../a.py": b""}), 400, "leaves the bundle"),
    "drive": (zipped({"C:\\a.py": b""}), 400, "leaves the bundle"),
    "link": (link(), 400, "is a link"),
    "bomb": (zipped({"a.py": bytes(2 << 20)}), 413, "max_file_mib"),
    "venv": (zipped({"a.py": b"", "env/pyvenv.cfg": b""}), 400, "installed packages"),
    "text": (b"no zip", 400, "not a zip"),
    "team": (zipped({"a.py": b""}), 409, "from the settings"),
}


@pytest.mark.parametrize("name", BAD_UPLOADS)
def test_bad_upload_is_refused_and_leaves_no_bundle(site, name):
    content, status, cause = BAD_UPLOADS[name]
    reply = site.http.put(f"/bundles/{name}", content=content)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert {"name": name, "kind": "upload"} not in site.get("/bundles")["bundles"]


def test_deployed_timetable_answers_and_a_file_takes_over_only_a_submitted_id(site):
    class Weekly(Timetable):
        def infer_manual_data_interval(self, *, run_after):
            return DataInterval(run_after - timedelta(days=7), run_after)

        def next_dagrun_info(self, *, last_automated_data_interval, restriction):
            return None

    client = Client(site.url, password=PASSWORD)
    client.deploy(DAG("shipped", schedule=Weekly(), start_date=datetime(2020, 1, 1)))
    run = client.trigger("shipped").info()
    assert run.data_interval_end - run.data_interval_start == timedelta(days=7)
    client.submit(DAG("tried_out"))
    site.write("later.py", dag_source("tried_out") + dag_source("shipped"))
    assert "already used" in site.error_in("later.py")
    assert (site.dag("tried_out")["bundle_name"], site.dag("tried_out")["is_paused"]) == ("dags-folder", True)
    with pytest.raises(ConflictError, match=r"later\.py"):
        client.submit(DAG("tried_out"))
