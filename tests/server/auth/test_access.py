import re

import httpx
import pytest

from rayflow.bundles.snapshots.archives import zipped
from rayflow.model.protocol.tokens import attempt_token
from rayflow.server.execution_api import routes as execution_api
from rayflow.store.db.installation import get_installation
from rayflow.store.runs.dag_runs import get_run
from tests.deployment import PASSWORD
from tests.server.history import add_try
from tests.server.site import on_one_database

OPEN = {"/auth/token", "/api/v2/monitor/health", "/api/v2/version"}


@pytest.fixture(scope="module")
def stranger(site):
    with httpx.Client(base_url=site.url, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def key(site):
    with site.database.read() as conn:
        return get_installation(conn).signing_key


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_every_route_but_login_health_and_version_needs_a_token(site, stranger):
    documented = site.http.get(f"{site.url}/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in documented.items() for method in methods if path not in OPEN]
    routes += [("post", route.path) for route in execution_api.router.routes] + [("get", "/openapi.json")]
    assert len(routes) > 40
    for method, path in routes:
        assert stranger.request(method, re.sub(r"{.*?}", "1", path)).status_code == 401, path


@pytest.mark.parametrize(("username", "password"), [("admin", "wrong"), ("admin", ""), ("nobody", PASSWORD)])
def test_wrong_login_does_not_say_which_half_was_wrong(stranger, username, password):
    reply = stranger.post("/auth/token", json={"username": username, "password": password})
    assert (reply.status_code, reply.json()) == (401, {"detail": "Wrong user name or password"})


def test_only_a_genuine_current_token_of_a_person_opens_the_rest_api(site, stranger, key):
    expired, revoked, good = (
        site.call("POST", "/tokens", {"username": "admin", "expires_in": s}) for s in (1e-6, 60, 60)
    )
    site.call("DELETE", f"/tokens/{revoked['id']}")
    refused = ["junk", expired["access_token"], revoked["access_token"], attempt_token(key, 1)]
    assert [stranger.get("/api/v2/dags", headers=bearer(token)).status_code for token in refused] == [401] * 4
    assert stranger.get("/api/v2/dags", headers={"Authorization": b"Bearer \xff\xfe"}).status_code == 401
    assert stranger.get("/api/v2/dags", headers=bearer(good["access_token"])).status_code == 200


def user(site, name, role, may_submit=False):
    site.call("POST", "/users", {"username": name, "password": PASSWORD, "role": role, "may_submit": may_submit})
    return bearer(site.call("POST", "/tokens", {"username": name})["access_token"])


def users_who_may(method, path):
    """The policy, written apart from the routes' own marks."""
    everyone = {"viewer", "operator", "submitter", "boss"}
    subject, reads = path.removeprefix("/api/v2").split("/")[1], method == "get" or path.endswith("/list")
    if subject in ("users", "eventLogs", "config") or (subject, method) == ("tokens", "post"):
        return {"boss"}
    if subject == "teams" and not reads:
        return {"boss"}
    if subject in ("submissions", "deployments", "snapshots") or (subject == "bundles" and not reads):
        return {"submitter"}
    if subject in ("variables", "connections"):
        return everyone - {"viewer"} if reads else {"submitter", "boss"}
    if (method, path) == ("delete", "/api/v2/dags/{dag_id}"):
        return {"submitter", "boss"}
    return everyone if reads or subject in ("tokens", "auth") else everyone - {"viewer"}


@on_one_database
def test_every_route_refuses_too_low_a_role_and_no_other(site, stranger):
    roles = {"viewer": ["viewer"], "operator": ["operator"], "submitter": ["operator", True], "boss": ["admin"]}
    tokens = {name: user(site, name, *role) for name, role in roles.items()}
    for path, methods in site.http.get(f"{site.url}/openapi.json").json()["paths"].items():
        if path in OPEN or path.endswith("/logout"):
            continue
        for method in methods:
            allowed = set()
            for name, headers in tokens.items():
                with stranger.stream(method, re.sub(r"{.*?}", "0", path), headers=headers) as reply:
                    assert reply.status_code != 401
                    allowed |= {name} if reply.status_code != 403 else set()
            assert allowed == users_who_may(method, path), (method, path)


def test_changes_to_a_user_apply_to_tokens_that_are_already_out(site, stranger):
    headers = user(site, "mover", "operator")
    assert stranger.get("/api/v2/variables", headers=headers).status_code == 200
    site.call("PATCH", "/users/mover", {"role": "viewer"})
    assert stranger.get("/api/v2/variables", headers=headers).status_code == 403
    assert [one["username"] for one in stranger.get("/api/v2/tokens", headers=headers).json()["tokens"]] == ["mover"]
    assert stranger.delete("/api/v2/tokens/1", headers=headers).status_code == 404
    site.call("PATCH", "/users/mover", {"password": "another password"})
    assert stranger.get("/api/v2/dags", headers=headers).status_code == 401


def test_guessing_is_cut_off_and_other_users_still_log_in(site, stranger):
    user(site, "target", "viewer")

    def log_in(name, password):
        return stranger.post("/auth/token", json={"username": name, "password": password}).status_code

    assert [log_in("target", "guess") for _ in range(11)] == [401] * 10 + [429]
    assert (log_in("target", PASSWORD), log_in("admin", PASSWORD)) == (429, 201)


def test_session_of_a_browser_changes_things_only_from_the_same_origin(site):
    login, own = {"username": "admin", "password": PASSWORD}, {"Origin": site.url}
    with httpx.Client(base_url=site.url, trust_env=False) as browser:
        token = browser.post("/auth/token?session=true", json=login, headers=own).json()["access_token"]
        assert browser.get("/api/v2/auth/me").json()["username"] == "admin"
        assert browser.post("/api/v2/auth/logout", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        assert browser.post("/api/v2/auth/logout", headers=own).status_code == 204
        assert browser.get("/api/v2/auth/me", headers=bearer(token)).status_code == 401


def test_audit_log_has_changes_without_their_secrets_and_no_previews(site):
    site.add_dag("audited")
    run = site.trigger("audited", conf={"api_key": "hunter22", "rows": 5})
    site.call("POST", "/dags/audited/clearTaskInstances", {})
    site.call("POST", "/variables", {"key": "plain", "value": "hunter22"})
    (entry,) = site.get("/eventLogs", dag_id="audited")["event_logs"]
    assert (entry["event"], entry["owner"], entry["run_id"]) == ("trigger_dag_run", "admin", run.run_id)
    everything = str(site.get("/eventLogs", limit=1000))
    assert "post_variable" in everything and "hunter22" not in everything and PASSWORD not in everything


def test_health_is_open_and_tells_which_components_are_up(site, stranger):
    site.add_dag("proof_of_life")
    statuses = {name: part["status"] for name, part in stranger.get("/api/v2/monitor/health").json().items()}
    assert statuses == {
        "metadatabase": "healthy",
        "dag_processor": "healthy",
        "scheduler": "unhealthy",
        "triggerer": None,
    }


def test_login_takes_no_large_body(stranger):
    assert stranger.post("/auth/token", json={"username": "admin", "password": "x" * 100_000}).status_code == 413


def test_token_of_an_attempt_opens_only_its_own_state_store(site, stranger, key):
    site.add_dag("private", body="[EmptyOperator(task_id=name) for name in 'ab']")
    run = site.trigger("private")
    headers = bearer(attempt_token(key, add_try(site, run, "a", "running")))
    with site.database.read() as conn:
        row = get_run(conn, "private", run.run_id).id

    def status(**owner):
        return stranger.post("/execution/get_state", json={"owner": owner, "key": "k"}, headers=headers).status_code

    assert [status(run=row, task_id="a"), status(run=row, task_id="b"), status(run=0, task_id="a")] == [200, 403, 403]


def test_another_users_bundle_is_replaced_only_on_purpose(site, stranger):
    one, two = (user(site, name, "operator", True) for name in ("uploader", "rival"))

    def upload(headers, **query):
        return stranger.put("/api/v2/bundles/team", content=zipped({"a.py": b""}), headers=headers, params=query)

    replies = [upload(one), upload(one), upload(two), upload(two, replace=True), upload(one)]
    assert [reply.status_code for reply in replies] == [200, 200, 409, 200, 409]
    assert "was uploaded by uploader" in replies[2].text
    last = site.get("/eventLogs", event="put_bundle")["event_logs"][-1]
    assert last["owner"] == "rival" and '"replaced_user": "uploader"' in last["extra"]
