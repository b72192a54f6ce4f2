from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from rayflow.client.execution_api import REPEAT_HEADER, ExecutionApi
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError, RayflowError
from rayflow.model.protocol.tokens import attempt_token
from rayflow.model.protocol.work import RunRequest
from rayflow.store.db.installation import get_installation
from tests.server.history import add_try, end_attempt, end_run


@pytest.fixture(scope="module", autouse=True)
def dags(site):
    for dag_id in ("caller", "daily", "target"):
        site.add_dag(dag_id)


@pytest.fixture
def attempt(site):
    return add_try(site, site.trigger("caller"), "only", "running")


@pytest.fixture
def api(site, attempt):
    api = ExecutionApi(f"{site.url}/execution", outage_seconds=60)
    with site.database.read() as conn:
        api.token = attempt_token(get_installation(conn).signing_key, attempt)
    return api


def test_task_gets_secrets_in_the_clear(site, api):
    site.call("POST", "/connections", {"connection_id": "dw", "conn_type": "postgres", "password": "hunter22"})
    api.set_variable("api_token", "tok-1234", "for the CRM")
    assert (api.get_variable("api_token"), api.get_connection("dw").password) == ("tok-1234", "hunter22")
    api.delete_variable("api_token")
    assert (api.get_variable("api_token"), api.get_connection("nope")) == (None, None)


def test_token_lasts_as_long_as_its_attempt(site, api, attempt):
    assert api.get_variable("anything") is None
    end_attempt(site, attempt)
    with pytest.raises(RayflowError, match="attempt has ended"):
        api.get_variable("anything")


def test_no_other_token_stands_for_an_attempts(site, api):
    other = add_try(site, site.trigger("caller"), "only", "running")
    for token in (f"{other}.{api.token.partition('.')[2]}", site.http.headers["Authorization"].split()[1]):
        api.token = token
        with pytest.raises(RayflowError, match="not valid here"):
            api.get_variable("anything")


def test_task_reads_other_runs(site, api):
    first, second = (site.trigger("daily", dag_run_id=f"day_{d}", logical_date=f"2024-01-0{d}T00:00:00Z") for d in "12")
    add_try(site, first, "only", "success", values={"total": "7"})
    end_run(site, first)
    assert (
        api.pull("daily", "day_1", "only", "total", None) == api.pull("daily", "day_1", None, "total", -1) == {-1: "7"}
    )
    assert api.pull("daily", second.run_id, "only", "total", None) == {}
    assert api.pull_prior("daily", "day_2", "only", "total") == {-1: "7"}
    assert api.previous_run("daily", "day_2", "success") == api.get_run("daily", "day_1")
    assert api.get_run("daily", "day_1").logical_date == datetime(2024, 1, 1, tzinfo=UTC)
    assert api.previous_run("daily", "day_2", "failed") is api.get_run("daily", "day_3") is None
    assert [(one.task_id, one.state) for one in api.task_instances("daily", "day_1")] == [("only", "success")]


def test_task_triggers_a_run_once_even_if_its_request_is_repeated(site, api):
    assert api.trigger_run(RunRequest("target", "once", conf={"a": 1})).state == "queued"
    with pytest.raises(ConflictError, match="'once'"):
        api.trigger_run(RunRequest("target", "once"))
    request = {"dag_id": "target", "run_id": "once", "run_after": "2024-01-01T00:00:00Z"}
    headers = {"Authorization": f"Bearer {api.token}", REPEAT_HEADER: "1"}
    assert site.http.post(f"{site.url}/execution/trigger_run", json={"request": request}, headers=headers).is_success
    assert [run.get()["conf"] for run in site.runs("target")] == [{"a": 1}]


def test_bad_arguments_raise_in_the_task(api):
    with pytest.raises(NotFoundError, match="no DAG 'nope'"):
        api.trigger_run(RunRequest("nope"))
    for key in ("a\0b", "\ud800", ""):
        with pytest.raises(InvalidError):
            api.set_variable(key, "value", None)


def test_call_waits_for_a_restart_of_the_server(site, api):
    api.set_variable("kept", "yes", None)
    site.server.kill()
    site.server.wait()
    with ThreadPoolExecutor() as pool:
        value = pool.submit(api.get_variable, "kept")
        site.server = site.spawn("api-server")
        assert value.result() == "yes"
