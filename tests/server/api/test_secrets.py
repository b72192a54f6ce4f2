import json
from datetime import UTC, datetime

import pytest
from cryptography.fernet import Fernet
from msgspec.structs import replace
from sqlalchemy import select, update

from rayflow.model.assets import AssetSpec
from rayflow.model.deferral import TriggerSpec
from rayflow.model.errors import ConflictError
from rayflow.model.rows import XComRow
from rayflow.operations.lookups import find_dag
from rayflow.operations.secrets import confs, data_keys, version_secrets
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import load_settings
from rayflow.store.db import schema
from rayflow.store.definitions import versions
from rayflow.store.runs import xcoms
from rayflow.store.runs.dag_runs import get_run

EXTRA = {"region": "eu", "auth": {"client_secret": "hidden-extra"}}
CONNECTION = {"connection_id": "dw", "conn_type": "postgres", "password": "hidden-password", "extra": json.dumps(EXTRA)}
VARIABLES = {
    "db_password": "hidden-value",
    "settings": '{"size": 3, "api_key": "hidden-key"}',
    "a/b 销售": "plain\0text",
}


def secrets_store(site, **environ):
    return SecretsStore(site.database, load_settings({"RAYFLOW_HOME": str(site.home)} | environ))


@pytest.fixture(scope="module", autouse=True)
def created(site):
    replies = [site.call("POST", "/variables", {"key": key, "value": value}) for key, value in VARIABLES.items()]
    return [*replies, site.call("POST", "/connections", CONNECTION)]


def test_no_reply_holds_a_secret(site, created):
    paths = ["/variables", "/variables/db_password", "/variables/settings", "/connections", "/connections/dw"]
    refusals = [site.http.post("/connections", json=CONNECTION | extra).text for extra in ({}, {"port": "hidden-too"})]
    assert "hidden" not in json.dumps([created, refusals, [site.get(path) for path in paths]])
    assert json.loads(site.get("/variables/settings")["value"]) == {"size": 3, "api_key": "***"}
    assert site.get("/variables/a/b 销售")["value"] == "plain\0text"


def test_values_are_encrypted_with_a_key_that_only_its_owner_can_read(site):
    with site.database.read() as conn:
        stored = str([conn.execute(select(table)).all() for table in (schema.variable, schema.connection)])
    assert "db_password" in stored
    assert "hidden-" not in stored and "plain" not in stored
    assert (site.home / "fernet-key").stat().st_mode & 0o077 == 0


def test_sending_a_masked_reply_back_keeps_its_secrets(site):
    shown = site.get("/connections/dw")
    site.call("PATCH", "/connections/dw", shown | {"host": "new", "extra": shown["extra"].replace("eu", "us")})
    stored = secrets_store(site).get_connection("dw")
    assert (stored.host, stored.password) == ("new", "hidden-password")
    assert json.loads(stored.extra) == EXTRA | {"region": "us"}


def test_stars_are_plain_text_where_nothing_was_masked(site):
    site.call("POST", "/variables", {"key": "ruler", "value": "---"})
    assert site.call("PATCH", "/variables/ruler", {"key": "ruler", "value": "***"})["value"] == "***"


def test_old_key_still_decrypts_after_a_new_one_is_put_first(site):
    old, new = (site.home / "fernet-key").read_text(), Fernet.generate_key().decode()
    assert secrets_store(site, RAYFLOW__CORE__FERNET_KEY=f"{new},{old}").get_variable("db_password") == "hidden-value"
    with pytest.raises(ConflictError, match="another key"):
        secrets_store(site, RAYFLOW__CORE__FERNET_KEY=new).get_variable("db_password")


def test_a_mask_that_could_stand_for_another_secret_is_refused_on_every_way_in(site):
    hosts = json.dumps([{"host": name, "password": f"hidden-{name}"} for name in "ab"])
    site.call("POST", "/variables", {"key": "hosts", "value": hosts})
    edited = {"key": "hosts", "value": site.get("/variables/hosts")["value"].replace('"b"', '"c"')}
    overwrite = {"action": "create", "action_on_existence": "overwrite", "entities": [edited]}
    for method, path, body in (
        ("PATCH", "/variables/hosts", edited),
        ("PATCH", "/variables", {"actions": [overwrite]}),
        ("POST", "/variables", edited | {"key": "copy"}),
        ("PATCH", "/connections/dw", CONNECTION | {"password": "***new"}),
        ("PATCH", "/connections/dw", CONNECTION | {"password": "**"}),
        ("POST", "/connections", CONNECTION | {"connection_id": "copy", "password": "***"}),
    ):
        reply = site.http.request(method, path, json=body)
        assert (reply.status_code, "the whole secret" in reply.text) == (400, True), path
    assert (secrets_store(site).get_variable("hosts"), secrets_store(site).get_connection("dw").password) == (
        hosts,
        "hidden-password",
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/variables/db_password", {"key": "db_password", "value": "***"}),
        ("/connections/dw", {"connection_id": "dw", "conn_type": "postgres"}),
        ("/pools/default_pool", {}),
    ],
)
def test_an_edit_of_a_stale_version_is_a_conflict(site, path, body):
    stale = body | {"version": site.get(path)["version"]}
    site.call("PATCH", path, stale | {"description": "a colleague's"})
    assert site.http.patch(path, json=stale | {"description": "mine"}).status_code == 409
    assert site.get(path)["description"] == "a colleague's"
    assert site.call("PATCH", path, body | {"description": "mine"})["description"] == "mine"


@pytest.fixture(scope="module")
def run(site):
    site.add_dag("conf", "params={'api_key': 'hidden-' + 'default', 'pin': Param(1234, type='integer', minimum=1000)}")
    return site.trigger("conf", conf={"db": {"host": "a", "pwd": "hidden-conf"}, "api_key": "***"})


def whole_conf(site, run_id):
    with site.database.read() as conn:
        return confs.whole(conn, secrets_store(site), get_run(conn, "conf", run_id).conf)


def test_an_edit_of_a_stale_note_is_a_conflict(site, run):
    for path in (run.path, f"{run.path}/taskInstances/only"):
        site.call("PATCH", path, {"note": "a colleague's", "previous_note": ""})
        assert site.http.patch(path, json={"note": "mine", "previous_note": ""}).status_code == 409


def test_masks_in_a_conf_stand_for_the_default_or_for_the_secrets_of_a_named_run(site, run):
    shown, whole = run.get()["conf"], {"db": {"host": "a", "pwd": "hidden-conf"}}
    assert (shown, whole_conf(site, run.run_id)) == ({"db": {"host": "a", "pwd": "***"}}, whole)
    assert "hidden" not in json.dumps([site.get("/dags/conf/details"), site.get("/dags/conf/tasks")])
    assert site.http.post("/dags/conf/dagRuns", json={"conf": shown}).status_code == 400
    assert "987" not in site.http.post("/dags/conf/dagRuns", json={"conf": {"pin": 987}}).text
    site.call("POST", "/users", {"username": "op", "password": "long enough", "role": "operator"})
    headers = {"Authorization": f"Bearer {site.call('POST', '/tokens', {'username': 'op'})['access_token']}"}

    def again(conf):
        return site.http.post("/dags/conf/dagRuns", json={"conf": conf, "secrets_from": run.run_id}, headers=headers)

    assert whole_conf(site, again(shown | {"pin": "***"}).json()["dag_run_id"]) == whole
    assert again(shown | {"db": {"host": "elsewhere", "pwd": "***"}}).status_code == 403


def test_a_posted_xcom_is_masked_sealed_and_marked_as_untrusted(site, run):
    path = f"{run.path}/taskInstances/only/xcomEntries"
    shown = site.call("POST", path, {"key": "k", "value": {"user": "a", "token": "hidden-xcom"}})["value"]
    assert site.call("PATCH", f"{path}/k", {"value": shown})["value"] == {"user": "a", "token": "***"}
    for edit in ({"user": "b"}, {"token": "**"}):
        assert site.http.patch(f"{path}/k", json={"value": shown | edit}).status_code == 400
    with site.database.read() as conn:
        stored = conn.scalar(select(schema.xcom.c.data).filter_by(key="k"))
        text, envelope, _ = data_keys.keyring(conn, secrets_store(site)).open(stored)
    assert ("hidden" in stored, "hidden-xcom" in text, "posted" in envelope.origin) == (False, True, True)


def test_what_was_stored_before_sealing_opens_and_is_masked(site, run):
    old = site.trigger("conf")
    with site.database.write() as conn:
        conn.execute(update(schema.dag_run).filter_by(run_id=old.run_id).values(conf='{"pwd":"hidden-old"}'))
        row = get_run(conn, "conf", old.run_id).id
        xcoms.put(conn, XComRow(row, "only", "return_value", -1, '{"pwd":"hidden-old"}', 1, datetime.now(UTC)))
    assert old.get()["conf"] == old.value("only") == {"pwd": "***"}
    assert whole_conf(site, old.run_id) == {"pwd": "hidden-old"}
    assert old.get("/taskInstances/only/values", reveal=True)["values"] == {"-1": '{"pwd":"hidden-old"}'}


def test_watchers_arguments_are_sealed_once_and_in_earlier_versions_too(site, run):
    watched = AssetSpec("a", "a", watchers={"w": TriggerSpec("some.Trigger", '{"queue":"hidden-watcher"}')})
    with site.database.write() as conn:
        spec = versions.get_spec(conn, find_dag(conn, "conf").version_id)
        spec = replace(spec, header=replace(spec.header, schedule=replace(spec.header.schedule, assets=watched)))
        earlier = versions.add_version(conn, spec, 99, "", "", datetime.now(UTC), is_latest=False)
        sealed = version_secrets.sealed(conn, secrets_store(site), spec)
        assert version_secrets.sealed(conn, secrets_store(site), spec) == sealed == versions.get_spec(conn, earlier)
        assert "hidden-watcher" not in str(conn.execute(select(schema.dag_version)).all())
        arguments = sealed.header.schedule.assets.watchers["w"].kwargs
        assert data_keys.keyring(conn, secrets_store(site)).open(arguments).text == '{"queue":"hidden-watcher"}'
