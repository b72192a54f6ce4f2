import html
import io
import re
import tarfile
from pathlib import Path

import pytest

from rayflow import DAG, File, task
from tests.stored_files import BODY, HELPERS, check_readers, client_of


def test_files_reach_other_tasks_the_client_the_api_and_the_page(rayflow, start, own_home):
    run = start(BODY, before=f"{HELPERS}\nWRITER = READER = {{}}")
    model = check_readers(rayflow, run)
    assert model.is_relative_to(own_home / "results")

    files = "/taskInstances/train/files"
    listed = [(one["name"], one["is_folder"], one["file_count"]) for one in run.get(files)["files"]]
    assert listed == [("final", True, 63), ("notes.txt", False, 1)]
    last = run.get(f"{files}/0/entries", key="model", offset=62)
    assert last == {"entries": [{"path": "weights.bin", "size": 9 * 2**20}], "total_entries": 63}

    def download(number, **query):
        return rayflow.http.get(f"{run.path}{files}/{number}/download", params=query)

    assert download(0, path="weights.bin").content == (model / "weights.bin").read_bytes()
    assert (download(1).text, download(1).headers["content-disposition"]) == (
        "notes",
        'attachment; filename="notes.txt"',
    )
    assert {download(2).status_code, download(0, path="../x").status_code, download(0, key="no").status_code} == {404}
    with tarfile.open(fileobj=io.BytesIO(download(0).content)) as archive:
        assert sorted(archive.getnames()) == sorted(["final", *(f"final/{path.name}" for path in model.iterdir())])
        assert archive.extractfile("final/latest").read() == (model / "weights.bin").read_bytes()
        assert archive.getmember("final/run.sh").mode == 0o755

    url = f"{rayflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/train"
    page = rayflow.http.get(url, params={"tab": "values"}).text
    assert "All 63 files" in page and "weights.bin" not in page and "<img src=x" not in page
    odd = rayflow.http.get(rayflow.url + html.unescape(re.search(r'href="([^"]*path=%3Cimg[^"]*)"', page)[1]))
    assert (odd.text, odd.headers["content-disposition"][:35]) == ("odd", "attachment; filename*=UTF-8''%3Cimg")
    assert "weights.bin" in rayflow.http.get(url, params={"tab": "values", "key": "model", "number": 0, "page": 2}).text


@pytest.mark.slow
def test_files_reach_a_replica_and_a_command_from_a_gang(start):
    run = start("""
        @task(num_workers=2, num_cpus=0.5)
        def train():
            if os.environ["RANK"] == "0":
                Path("model").write_text("weights")
            return Path("model")

        @task
        def batch(number):
            Path("batch").write_text(str(number))
            return File("batch")

        @actor
        class Server:
            def __init__(self, model):
                self.model = model

            def answer(self, batch):
                Path("answer").write_text(self.model.read_text() + Path(batch).read_text())
                return Path("answer")

        answers = Server(train()).answer.expand(batch=batch.expand(number=[1, 2]))
        answers >> BashOperator(task_id="bash", bash_command="cat {{ ti.xcom_pull('answer') | join(' ') }}")
    """)
    assert (run.wait(), run.value("bash")) == ("success", "weights1weights2")


@pytest.mark.slow
def test_a_submitted_dag_takes_a_file_and_gives_many_paths(rayflow, own_home, tmp_path):
    (tmp_path / "words.txt").write_text("a b")

    def split(source):
        for word in (words := Path(source).read_text().split()):
            Path(word).write_text(word.upper())
        return [*map(Path, words), "x" * 2**20]

    with DAG("splitting") as made:
        task(split)(File(tmp_path / "words.txt"))
    with client_of(rayflow) as client:
        run = client.submit(made)
        assert [path.read_text() for path in run.result("split")[:2]] == ["A", "B"]
    assert rayflow.get(f"/dags/splitting/dagRuns/{run.run_id}/taskInstances/split/files")["total_entries"] == 2
