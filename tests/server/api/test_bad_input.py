import json

import pytest

RUNS = "/dags/strict/dagRuns"
TASKS = f"{RUNS}/known/taskInstances"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module", autouse=True)
def strict(site):
    site.add_dag("strict", "params={'rows': Param(type='integer', minimum=1)}")
    site.trigger("strict", dag_run_id="known", conf={"rows": 1})


BAD_RUNS = {
    "cut_short": (b'{"conf": ', 422, "not valid JSON"),
    "not_utf8": (b'{"note": "\xe9"}', 422, "not valid JSON"),
    "nan": (b'{"conf": {"rows": NaN}}', 422, "not valid JSON"),
    "overflow": (b'{"conf": {"rows": 1, "x": 1e999}}', 422, "out of range"),
    "long_number": (b'{"conf": {"rows": %s}}' % (b"9" * 5000), 422, "out of range"),
    "surrogate": (b'{"conf": {"rows": "\\ud800"}}', 422, "not valid JSON"),
    "nul": (b'{"note": "a\\u0000"}', 422, "NUL"),
    "deep": (b'{"conf": {"a": %s}}' % (b"[" * 100 + b"]" * 100), 422, "nested"),
    "bottomless": (b"[" * 500_000, 422, "nested"),
    "huge": (b'{"note": "%s"}' % (b"x" * 2**20), 413, "max_body_mib"),
    "empty": (b"", 422, "required"),
    "list": (b"[]", 422, "body"),
    "unknown_field": (b'{"config": {}}', 422, "config"),
    "conf_as_text": (b'{"conf": "{}"}', 422, "conf"),
    "missing_param": (b"{}", 400, "'rows' has no default"),
    "bad_param": (b'{"conf": {"rows": 0}}', 400, "'rows': 0 is less than the minimum"),
    "bad_date": (b'{"logical_date": "2024-02-30T00:00:00Z"}', 422, "logical_date"),
    "no_zone": (b'{"logical_date": "2024-02-03T00:00:00"}', 422, "timezone"),
    "far_date": (b'{"logical_date": "0001-01-01T00:00:00+05:00"}', 422, "outside the years"),
    "half_interval": (
        b'{"conf": {"rows": 1}, "data_interval_end": "2024-02-03T00:00:00Z"}',
        400,
        "data_interval_start",
    ),
    "shell_in_id": (b'{"conf": {"rows": 1}, "dag_run_id": "a; touch f"}', 400, "cannot be a run id"),
    "path_in_id": (b'{"conf": {"rows": 1}, "dag_run_id": ".."}', 400, "cannot be a run id"),
    "reserved_id": (b'{"conf": {"rows": 1}, "dag_run_id": "scheduled__x"}', 400, "reserved"),
    "taken_id": (b'{"conf": {"rows": 1}, "dag_run_id": "known"}', 409, "'known'"),
}


@pytest.mark.parametrize("name", BAD_RUNS)
def test_bad_trigger_names_its_cause_and_makes_no_run(site, name):
    body, status, cause = BAD_RUNS[name]
    reply = site.http.post(RUNS, content=body, headers=JSON)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert site.get(RUNS)["total_entries"] == 1


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/dags/nope", 404, "no DAG 'nope'"),
        ("/dags/nope/dagRuns", 404, "no DAG 'nope'"),
        ("/dags/strict/tasks/nope", 404, "no task 'nope'"),
        (f"{RUNS}/nope/taskInstances", 404, "no run 'nope'"),
        (f"{RUNS}/nope/wait", 404, "no run 'nope'"),
        (f"{TASKS}/nope", 404, "no task 'nope'"),
        (f"{TASKS}/only/3", 404, "no map index 3"),
        (f"{TASKS}/only/logs/9", 404, "no try 9"),
        (f"{TASKS}/only/xcomEntries/nope", 404, "no XCom 'nope'"),
        ("/variables/nope", 404, "no variable 'nope'"),
        ("/connections/nope", 404, "no connection 'nope'"),
        ("/pools/nope", 404, "no pool 'nope'"),
        ("/importErrors/99999999999999999999", 404, "no import error"),
        ("/dags/%ED%A0%80", 404, "no DAG"),
        ("/dags/a%00", 422, "NUL"),
        ("/dags?dag_id_pattern=%00", 422, "NUL"),
        ("/dags?limit=-1", 422, "limit"),
        ("/dags?offset=99999999999999999999", 422, "offset"),
        ("/dags?order_by=colour", 400, "Cannot order by 'colour'"),
        (f"{RUNS}?state=asleep", 422, "state"),
        (f"{RUNS}?start_date_gte=yesterday", 422, "start_date_gte"),
        (f"{TASKS}/only/99999999999999999999", 422, "map_index"),
        (f"{TASKS}/only/logs/0?token=x", 400, "token"),
    ],
)
def test_bad_url_names_its_cause(site, path, status, cause):
    reply = site.http.get(path)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("PATCH", "/dags/strict?update_mask=owners", {"is_paused": True}, 400, "owners"),
        ("POST", "/variables", {"key": "", "value": "x"}, 400, "1 to 250"),
        ("POST", "/variables", {"key": "k" * 9000, "value": "x"}, 400, "1 to 250"),
        ("POST", "/connections", {"connection_id": "c", "conn_type": "x", "extra": "[]"}, 422, "JSON object"),
        ("POST", "/connections", {"connection_id": "c", "conn_type": "x", "port": 2**40}, 422, "port"),
        ("POST", "/pools", {"name": "p", "slots": -2}, 422, "slots"),
        ("DELETE", "/pools/default_pool", None, 400, "cannot be deleted"),
    ],
)
def test_bad_change_names_its_cause(site, method, path, body, status, cause):
    reply = site.http.request(method, path, json=body)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text


@pytest.mark.parametrize(
    ("encoding", "headers"),
    [("utf-8-sig", JSON), ("utf-8", {}), ("utf-8", {"Content-Type": "application/x-www-form-urlencoded"})],
)
def test_json_is_read_as_curl_and_windows_send_it(site, encoding, headers):
    body = json.dumps({"key": "sent", "value": "café"}, ensure_ascii=False).encode(encoding)
    assert site.http.post("/variables", content=body, headers=headers).json().get("value") == "café"
    site.call("DELETE", "/variables/sent")


def test_a_pattern_that_backtracks_is_refused_and_others_work_on(site):
    site.add_dag("named", "params={'name': Param('a', type='string', pattern='^(a+)+$')}")
    replies = [
        site.http.post("/dags/named/dagRuns", json={"conf": {"name": name}}, timeout=20)
        for name in ("a" * 48 + "!", "b", "aaa")
    ]
    assert [reply.status_code for reply in replies] == [400, 400, 200]
    assert "param 'name'" in replies[0].text
    assert "limit" in replies[0].text
    assert "does not match" in replies[1].text


def test_a_graph_with_too_many_arrows_is_not_drawn(site):
    layer = "[EmptyOperator(task_id=f'{}{{n}}') for n in range(160)]"
    site.add_dag("dense", body=f"cross_downstream({layer.format('a')}, {layer.format('b')})")
    assert "Too large to draw" in site.http.get(f"{site.url}/dags/dense?tab=graph").text
