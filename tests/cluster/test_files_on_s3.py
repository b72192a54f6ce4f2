"""Files as values with storage on S3, and the reader on another node than the writer."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.extras import needs
from tests.stored_files import BODY, HELPERS, check_readers

pytestmark = [pytest.mark.slow, needs("moto", "s3fs")]

# An hour cannot be waited out, and the times of objects cannot be set.
CLEAN = """
from datetime import timedelta
from rayflow.cli.main import app
from rayflow.operations.maintenance import storage_gc
storage_gc.GRACE = timedelta(0)
app(["db", "clean", "--clean-before-timestamp", "2000-01-01", "--yes"])
"""


@pytest.fixture
def rayflow(rayflow_on_s3):
    return rayflow_on_s3


def test_a_folder_is_uploaded_once_fetched_once_and_removed_with_its_run(rayflow, cluster, s3, start, own_home):
    def clean():
        subprocess.run([sys.executable, "-c", CLEAN], env=rayflow.environ, check=True)

    run = start(BODY, before=HELPERS + "WRITER, READER = ({'label_selector': {'zone': zone}} for zone in 'ab')")
    assert run.wait() == "success"
    pack = f"storage/{run.value('train', 'model')['value']['pack']}"
    parts = {f"{pack}-0": 1, f"{pack}-1": 1}
    assert Counter(s3.requests("PUT", pack)) == Counter(s3.requests("GET", pack)) == parts
    assert run.attempts("train")[0]["node"] != run.attempts("relay")[0]["node"] == cluster.gpu_node
    model = check_readers(rayflow, run)
    weights = rayflow.http.get(f"{run.path}/taskInstances/relay/files/0/download", params={"path": "weights.bin"})
    assert weights.content == (model / "weights.bin").read_bytes()

    clean()
    assert s3.keys(pack) == list(parts)
    rayflow.call("DELETE", run.path)
    clean()
    assert s3.keys("storage/values/") == []


def test_a_local_task_stores_a_file_that_a_ray_task_reads(start):
    run = start("""
        made = task(lambda: Path("f").write_text("made") and Path("f"), task_id="a", executor="LocalExecutor")()
        task(lambda path: path.read_text(), task_id="b", label_selector={"zone": "b"})(made)
    """)
    assert (run.wait(), run.value("b")) == ("success", "made")


def test_a_dir_is_fetched_with_a_connection_and_again_only_where_it_changed(rayflow, s3, deploy):
    for key, data in {"a": b"old", "deep/b": b"same", "hollow/": b""}.items():
        s3.put(f"lake/{key}", data)
    s3.put("unread", b"data")
    extra = json.dumps({"endpoint_url": s3.url})
    connection = {"connection_id": "lake", "conn_type": "aws", "login": "me", "password": "hunter22", "extra": extra}
    rayflow.call("POST", "/connections", connection)
    dag_id = deploy("""
        @task(label_selector={"zone": "b"})
        def read(folder):
            paths = Path(folder).rglob("*")
            found = {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in paths}
            return found, folder.version(), folder
        task(lambda file: None, task_id="ignore")(File("s3://rayflow/unread"))
        read(Dir("s3://rayflow/lake", conn_id="lake"))
    """)

    def read():
        run = rayflow.trigger(dag_id)
        assert run.wait() == "success", run.log("read")
        return run.value("read")["value"]

    found, version, passed_on = read()
    assert found == {"a": "old", "deep": False, "deep/b": "same", "hollow": False}
    assert passed_on == {"__rayflow__": "dir", "value": "s3://rayflow/lake", "conn_id": "lake"}
    s3.put("lake/a", b"new")
    found, new_version, _ = read()
    assert found["a"] == "new" and new_version != version
    assert Counter(s3.requests("GET", "lake/")) == {"lake/a": 2, "lake/deep/b": 1}
    assert s3.requests("GET", "unread") == []
