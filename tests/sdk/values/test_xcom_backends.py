import json
import uuid

import pytest

from rayflow.sdk.values.xcom_backends import XComDecoder

IMPORTS = """\
from pathlib import Path
from airflow.sdk import DAG, task
from airflow.providers.standard.operators.bash import BashOperator
"""
BACKENDS = """
import json, uuid, zlib
from pathlib import Path
from airflow.models.xcom import BaseXCom as Older
from airflow.sdk.bases.xcom import BaseXCom
from airflow.utils.json import XComDecoder, XComEncoder

SHELF = Path(__file__).parents[1] / "shelf"

def shelve(name, value):
    SHELF.mkdir(exist_ok=True)
    (SHELF / name).write_text(json.dumps(value, cls=XComEncoder))
    return name

def fetch(name):
    return json.loads((SHELF / name).read_text(), cls=XComDecoder)

class Airflow3(BaseXCom):
    @staticmethod
    def serialize_value(value, *, key=None, task_id=None, map_index=None, **others):
        return BaseXCom.serialize_value(shelve(f"{task_id} {key} {map_index}", value))

    @staticmethod
    def deserialize_value(result):
        assert result.value.endswith(f"{result.key} {result.map_index}")
        return fetch(BaseXCom.deserialize_value(result))

class Airflow2(Older):
    @staticmethod
    def serialize_value(value):
        return json.dumps(shelve(uuid.uuid4().hex, value)).encode()

    @staticmethod
    def deserialize_value(result):
        return fetch(json.loads(result.value.decode()))

class Compressing(Older):
    @staticmethod
    def serialize_value(value, **where):
        return zlib.compress(Older.serialize_value(value))

    @staticmethod
    def deserialize_value(result):
        result.value = zlib.decompress(result.value)
        return Older.deserialize_value(result)
"""


@pytest.fixture(autouse=True)
def backends(bundle, configure):
    bundle.write("plugins/shelves.py", BACKENDS)
    configure(CORE__XCOM_BACKEND="shelves.Airflow3")


@pytest.mark.parametrize("backend, version", [("Airflow3", 3), ("Airflow2", 2), ("Compressing", 2)])
def test_values_go_through_the_backend_however_they_are_passed(bundle, configure, backend, version):
    configure(CORE__XCOM_BACKEND=f"shelves.{backend}", CORE__AIRFLOW_VERSION=version)
    body = """
        @task(multiple_outputs=True)
        def source(ti):
            ti.xcom_push("pushed", {1, 2})
            assert ti.xcom_pull(key="pushed") == {1, 2}
            return {"name": "a"}

        @task
        def check(whole, name, doubled, rendered, ti):
            assert (whole, name, list(doubled), rendered) == ({"name": "a"}, "a", [2, 4], "a")
            assert ti.xcom_pull("double", map_indexes=1) == 4 and ti.xcom_pull(["source"], key="pushed") == [{1, 2}]

        made = source()
        doubled = task(lambda n: 2 * n, task_id="double").expand(n=task(lambda: [1, 2], task_id="numbers")())
        check(made, made["name"], doubled, "{{ ti.xcom_pull('source')['name'] }}")
    """
    run = bundle.run(body, imports=IMPORTS)
    assert run["check"] is None
    if backend != "Compressing":
        assert json.loads((bundle.root / "shelf" / run["numbers"]).read_text()) == [1, 2]


def test_a_file_is_stored_by_rayflow_with_what_it_holds(bundle):
    body = """
        @task
        def make():
            (file := Path(__file__).with_name("made.txt")).write_text("content")
            return {"file": file}

        task(lambda given: given["file"].read_text(), task_id="read")(make())
    """
    assert bundle.run(body, imports=IMPORTS)["read"] == "read return_value -1"
    assert {file.name: file.read_text() for file in (bundle.root / "shelf").iterdir()} == {
        "read return_value -1": '"content"'
    }


def test_trigger_text_is_still_kept_out_of_commands(bundle):
    body = """
        given = task(lambda dag_run: dag_run.conf["x"], task_id="given")()
        given >> BashOperator(task_id="t", bash_command="echo {{ ti.xcom_pull('given') }}")
    """
    assert "conf['x']" in bundle.run(body, imports=IMPORTS, conf={"x": "a; touch f"}).error("t")


def test_no_result_is_reused_from_a_backend(bundle):
    outcome = bundle.run("task(lambda: 1, task_id='t', cache=True)()", order={"cache": "use"}).outcomes["t"]
    assert "Not cached, because [core] xcom_backend" in outcome.cache_reason


@pytest.mark.parametrize("path, cause", [("no.such.Backend", "cannot be imported"), ("pathlib.Path", "is no BaseXCom")])
def test_a_backend_that_cannot_be_used_fails_the_task_by_name(bundle, configure, path, cause):
    configure(CORE__XCOM_BACKEND=path)
    error = bundle.run("task(lambda: 1, task_id='t')()").error("t")
    assert f"[core] xcom_backend names {path}" in error and cause in error


def test_what_a_backend_stored_in_airflow_is_read_as_it_was_there():
    def tagged(name, data):
        return {"__classname__": name, "__version__": 1, "__data__": data}

    stored = json.dumps({"pair": tagged("builtins.tuple", [1, tagged("uuid.UUID", "0" * 32)])})
    assert json.loads(stored, cls=XComDecoder) == {"pair": (1, uuid.UUID(int=0))}
