"""Secrets are planted in every place that takes one. Tasks must get them whole, and nothing else may hold them."""

import base64
import itertools
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from rayflow import Client, dag, task
from rayflow.model.errors import ForbiddenError
from rayflow.server.api import ROUTE_MODULES
from rayflow.server.ui.pages_app import ROUTERS
from tests.deployment import Deployment, eventually

pytestmark = pytest.mark.slow

# Every secret starts with this, and no code has it, so finding it anywhere is a leak.
MARK = "X9qz"[::-1]
DAGS = """
import asyncio, dataclasses, os, pathlib, pickle, types
from datetime import datetime
from rayflow import *
from rayflow.sdk.bases.operator_link import BaseOperatorLink

def secret(name):
    return "zq" + "9X-" + name

class Echo(BaseEventTrigger):
    def __init__(self, word, api_key=None, once=False):
        self.word, self.api_key, self.once = word, api_key, once
    async def run(self):
        print("trigger", self.word, self.api_key)
        yield TriggerEvent({"said": self.word, "with": self.api_key})
        await asyncio.sleep(3600)

class Waits(BaseOperator):
    def execute(self, context):
        word = Variable.get("HF_KEY")
        self.defer(trigger=Echo(word), method_name="back", kwargs={"kept": [word, "x" * 2**20]})
    def back(self, context, event, kept):
        print(event, kept[0])
        assert event["said"] == kept[0] == secret("variable")
        return kept[0]

class Link(BaseOperatorLink):
    name = "out"
    def get_link(self, operator, *, ti_key):
        return "https://elsewhere/" + Variable.get("HF_KEY")

class Linked(BaseOperator):
    operator_extra_links = (Link(),)
    def execute(self, context):
        pass

made = Asset("made")
watched = Asset("watched", watchers=[AssetWatcher("w", Echo("hello", api_key=secret("watcher")))])

with DAG("watching", schedule=[watched], is_paused_upon_creation=False):
    @task
    def seen(triggering_asset_events):
        print(extra := triggering_asset_events[watched][0].extra)
        assert extra["payload"]["with"] == secret("watcher")
    seen()

with DAG("child", is_paused_upon_creation=False):
    @task
    def given(dag_run):
        print(dag_run.conf)
        assert dag_run.conf == {"innocent": secret("variable")}
    given()

with DAG("daily", schedule="@daily", start_date=datetime(2020, 1, 1), end_date=datetime(2020, 1, 1), catchup=False,
         is_paused_upon_creation=False):
    task(lambda dag_run: print(dag_run.conf), task_id="prints")()

params = {"phrase": Param("", format="password"), "jwt": secret("jwt")}
with DAG("leaky", is_paused_upon_creation=False, params=params):
    @task(outlets=[made])
    def source(ti, params, outlet_events, task_state_store):
        word, db = Variable.get("HF_KEY"), Connection.get("db")
        print(word, db.password, db.extra, params, Variable.get("broken"), Variable.get("url"), os.environ["HF_TOKEN"])
        assert (params["phrase"], params["auth"]["api-key"]) == (secret("phrase"), secret("conf"))
        assert (params["jwt"], db.host) == (secret("jwt"), f"https://u:{secret('host')}@api")
        print(db.host)
        pathlib.Path("out").mkdir()
        pathlib.Path("out/settings.txt").write_text(word)
        ti.xcom_push("pickled", types.SimpleNamespace(word=word))
        ti.xcom_push("big_pickle", types.SimpleNamespace(word=word, rest=bytes(2**17)))
        ti.xcom_push("big_json", [word, "x" * 2**20, types.SimpleNamespace(word=word, rest=bytes(2**17))])
        ti.xcom_push("big_named", {"password": secret("big"), "rest": "x" * 2**20})
        ti.xcom_push("raw", word.encode())
        ti.xcom_push("api_token", secret("pushed"))
        ti.xcom_push("folder", pathlib.Path("out"))
        ti.xcom_push("signed", File("https://127.0.0.1/a.csv?sig=" + secret("signature")))
        log_metric("loss " + word, 1)
        outlet_events[made].extra = {"note": word}
        task_state_store.set("kept", word)
        assert task_state_store.get("kept") == word
        return [word, db.password]

    @task
    def reader(key, ti):
        value = ti.xcom_pull("source", key=key)
        if key == "folder":
            value = (value / "settings.txt").read_text()
        assert b"zq" + b"9X" in pickle.dumps(value)
        print(repr(value)[:100])
        return value

    @task(map_index_template="{{ task.op_kwargs.word }}")
    def each(word):
        raise ValueError(word)

    @task(cache=True)
    def cached():
        return "for " + Connection.get("db").password

    @task
    def after(text):
        print(text)
        assert secret("password") in text
        return text

    keys = ["pickled", "big_pickle", "big_json", "big_named", "raw", "api_token", "folder", "signed"]
    (words := source()) >> reader.expand(key=keys)
    each.expand(word=words)
    after(cached())
    echo = BashOperator(task_id="bash", bash_command="echo {{ conn.db.password }}")
    after.override(task_id="after_bash")(echo.output)
    BashOperator(task_id="by_env", bash_command="echo $DB_PASS", env={"DB_PASS": secret("literal")})
    Waits(task_id="waits")
    Linked(task_id="linked")
    TriggerDagRunOperator(task_id="start", trigger_dag_id="child", conf={"innocent": "{{ var.value.HF_KEY }}"})
"""


def secret(name):
    return f"{MARK}-{name}"


def holds_secret(data):
    """Also in the base64 of a pickle or of bytes."""
    encoded = re.findall(rb'(?:pickle|bytes)\\*",\\*"value\\*":\\*"([\w+/=]+)', data)
    return any(MARK.encode() in one for one in (data, *map(base64.b64decode, encoded)))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Deployment(tmp_path_factory.mktemp("planted"), core__executor="LocalExecutor")
    site.environ["HF_TOKEN"] = secret("environment")
    site.write("leaky.py", DAGS)
    with site:
        plant(site)
        yield site


def plant(site):
    variables = {"HF_KEY": secret("variable"), "broken": f"{{'pwd': '{secret('broken')}',}}"}
    for key, value in (variables | {"url": f"pg://etl:{secret('url')}@db"}).items():
        site.call("POST", "/variables", {"key": key, "value": value})
    extra = json.dumps({"headers": {"X-API-Key": secret("extra")}})
    db = {"connection_id": "db", "conn_type": "http", "password": secret("password"), "extra": extra}
    site.call("POST", "/connections", db | {"host": f"https://u:{secret('host')}@api"})
    site.call("POST", "/users", {"username": "vi", "password": secret("login")})
    site.await_dag("leaky")
    for run_id in ("one", "two"):
        conf = {"phrase": secret("phrase"), "auth": {"api-key": secret("conf")}}
        site.run = site.trigger("leaky", dag_run_id=run_id, conf=conf)
        site.run.wait()
    site.call(
        "POST", f"{site.run.path}/taskInstances/source/xcomEntries", {"key": "mine", "value": {"pwd": secret("x")}}
    )
    made = next(one for one in site.get("/assets")["assets"] if one["name"] == "made")
    site.call("POST", "/assets/events", {"asset_id": made["id"], "extra": {"token": secret("event")}})
    day = "2020-01-01T00:00:00Z"
    backfill = {"dag_id": "daily", "from_date": day, "to_date": day, "dag_run_conf": {"privateKey": secret("backfill")}}
    site.call("POST", "/backfills", backfill)

    @dag
    def submitted():
        task(lambda: __import__("os").environ["ANYTHING"], task_id="reads")()

    with Client(site.url, token=site.http.headers["Authorization"].split()[1]) as client:
        generated = secret("a8Kq02LmZx7Rt5Yw")
        assert client.submit(submitted(), env={"ANYTHING": generated}).result("reads") == generated
    for dag_id in ("watching", "child", "daily"):
        assert {run.wait() for run in eventually(lambda: site.runs(dag_id))} == {"success"}  # noqa: B023


def token_of(site, username, password):
    return site.http.post(f"{site.url}/auth/token", json={"username": username, "password": password}).json()[
        "access_token"
    ]


def test_tasks_get_them_whole(site):
    states = site.run.states()
    failed = {
        name: site.run.instance(name.replace("[", "/").rstrip("]"))["error"]
        for name in states
        if states[name] != "success"
    }
    assert failed == {"each[0]": "ValueError: ***", "each[1]": "ValueError: ***"}
    assert site.run.instance("cached")["cache_reason"].startswith("Reused")
    assert (site.run.value("after"), site.run.value("bash")) == ("for ***", "***")
    assert site.run.value("source", "big_json")[:2] == ["***", "x" * 2**20]


def test_only_those_who_may_read_secrets_get_a_result_whole(site):
    with Client(site.url, token=site.http.headers["Authorization"].split()[1]) as client:
        run = client.attach("leaky", "two")
        assert run.result("source") == [secret("variable"), secret("password")]
        assert run.result("source", "big_json")[2].word == secret("variable")
        assert (run.result("source", "folder") / "settings.txt").read_text() == secret("variable")
    with Client(site.url, token=token_of(site, "vi", secret("login"))) as client:
        run = client.attach("leaky", "two")
        assert (run.result("source"), run.result("source", "big_named")["password"]) == (["***", "***"], "***")
        with pytest.raises(ForbiddenError, match="holds a secret"):
            run.result("source", "big_pickle")


def addresses(site):
    """Each GET route with all that its parameters can name. A route with a new kind of parameter fails the test."""
    runs = [run for one in site.get("/dags")["dags"] for run in site.runs(one["dag_id"]) if run.run_id != "one"]
    places = []
    for run in runs:
        for one in run.instances():
            place = {"dag_id": run.dag_id, "run_id": run.run_id, "dag_run_id": run.run_id, "like": run.run_id}
            place |= {"task_id": one["task_id"], "map_index": one["map_index"], "try_number": 1, "number": 0}
            entries = run.get(f"/taskInstances/{one['task_id']}/xcomEntries", map_index=one["map_index"])
            keys = [entry["key"] for entry in entries["xcom_entries"]] or ["return_value"]
            places += [place | {"xcom_key": key, "key": key} for key in keys]
    stored = {re.sub(r"\..*", "", path.name): path.parent.name for path in site.home.glob("storage/values/*/*")}
    others = {"variable_key": ["HF_KEY", "broken", "url"], "connection_id": ["db"], "name": ["HF_KEY", "url", "db"]}
    others |= {name: [1, 2] for name in ("asset_id", "backfill_id", "version_number", "import_error_id")}
    others |= {"event_log_id": range(1, 20), "pool_name": ["default_pool"], "asset_alias_id": [1], "snapshot_id": ["0"]}
    places += [places[0] | {name: value} for name, values in others.items() for value in values]
    places += [{"section": "api", "option": "admin_password"}, {"actor_id": "0"}]
    places += [places[0] | {"snapshot_id": site.run.get()["bundle_version"], "path": "dags/leaky.py"}]
    places += [{"folder": folder, "file": file} for file, folder in stored.items()]
    documented = site.http.get(f"{site.url}/openapi.json").json()["paths"]
    routes = {
        path: [one["name"] for one in methods["get"].get("parameters", ())]
        for path, methods in documented.items()
        if "get" in methods
    }
    assert len(routes) > 2 * len(ROUTE_MODULES)
    routes |= {
        route.path: [one.name for one in route.dependant.query_params] for router in ROUTERS for route in router.routes
    }
    tabs = ["", "values", "details", "metrics", "attempts", "backfills", "graph", "code", "runs"]
    extras = {"tab": tabs, "result": ["source"], "text": ["9X"], "stringify": ["", "true"]}
    found = set()
    for path, parameters in routes.items():
        path = path.replace(":path}", "}")
        needed = set(re.findall(r"{(\w+)}", path))
        fitting = [place for place in places if needed <= place.keys()]
        assert fitting, f"Nothing here can fill in {path}"
        if "/changes" in path:  # Its reply never ends.
            continue
        choices = [[(name, value) for value in values] for name, values in extras.items() if name in parameters]
        for place, chosen in itertools.product(fitting, itertools.product(*choices)):
            query = {name: value for name, value in [*place.items(), *chosen] if name in parameters and value != ""}
            if "dagRuns" not in path and "/runs/" not in path and "/dialogs/" not in path:
                query = {name: value for name, value in query.items() if name not in place}
            if "tab" in query:
                query.pop("key", None)
            found.add(str(httpx.URL(path.format(**place), params=query)))
    return sorted(found)


def test_no_reply_or_page_holds_one(site):
    urls = addresses(site)
    viewer = {"Authorization": f"Bearer {token_of(site, 'vi', secret('login'))}"}
    leaks, answered = [], 0
    for url in urls:
        # An admin sees all that a viewer does, and more only by asking for it, or by downloading a file.
        is_asking = re.search(r"/values\b(?!&|$)|/values$|/download", url.partition("?")[0])
        requests = [(f"{url}{'&' if '?' in url else '?'}reveal=true", viewer)] if is_asking else []
        for address, headers in requests + ([] if "/download" in url else [(url, {})]):
            reply = site.http.get(site.url + address, headers=headers)
            assert reply.status_code < 500, address
            answered += reply.is_success
            leaks += [address] if holds_secret(reply.content) else []
    assert leaks == []
    assert answered > 500


def test_no_command_prints_one(site):
    for command in (
        "variables list",
        "connections get db",
        "dags list-runs leaky -o json",
        "backfill list -o json",
        "assets events -o json",
        "audit -o json",
        "tasks logs leaky source two",
        "tasks render leaky by_env two",
    ):
        arguments = [sys.executable, "-m", "rayflow", *command.split()]
        done = subprocess.run(arguments, env=site.environ | {"COLUMNS": "1000"}, capture_output=True, check=False)
        assert (done.returncode, b"***" in done.stdout) == (0, True), (command, done.stderr)
        assert not holds_secret(done.stdout + done.stderr), command


def test_no_row_log_or_stored_file_holds_one(site):
    with closing(sqlite3.connect(site.home / "rayflow.db")) as database:
        assert [line[:300] for line in database.iterdump() if holds_secret(line.encode())] == []
    files = [path for path in (site.folder / "standalone.log", *site.home.rglob("*")) if path.is_file()]
    assert [path for path in files if holds_secret(path.read_bytes())] == []
    assert sum(path.suffix == ".sealed" for path in files) > 5
