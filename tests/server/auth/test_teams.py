import json
import re
from importlib import import_module
from types import SimpleNamespace

import pytest

from rayflow import DAG, Client, EmptyOperator
from rayflow.bundles.snapshots.archives import zipped
from rayflow.client.execution_api import ExecutionApi
from rayflow.inprocess.remote import RemoteSandbox
from rayflow.model.assets import AssetRef
from rayflow.model.errors import ConflictError, ForbiddenError, UnauthorizedError
from rayflow.model.protocol.task_queries import EventFilter, RunFilter, StateOwner
from rayflow.model.protocol.tokens import attempt_token, triggerer_token
from rayflow.model.protocol.work import RunRequest
from rayflow.server.api import ROUTE_MODULES
from rayflow.server.auth.team_guard import Subject, subject_of
from rayflow.server.execution_api.arguments import ARGUMENTS
from rayflow.server.ui.pages_app import ROUTERS
from rayflow.store.coordination import triggerers
from rayflow.store.db.installation import get_installation
from rayflow.store.runs.dag_runs import get_run
from tests.cli.running import as_json
from tests.cli.running import rayflow as rayflow
from tests.deployment import PASSWORD
from tests.server.history import add_try, add_wait, end_attempt, end_run
from tests.server.site import dag_source, on_one_database

pytestmark = on_one_database

# Plain words, which nothing would mask.
PRIVATE = "the plan of speech"
DAILY = (
    "schedule='@daily', start_date=__import__('datetime').datetime(2024, 1, 1), "
    "description=Variable.get('plan', 'unknown')[:7]"
)
TASKS = "[EmptyOperator(task_id=name, outlets=[Asset('{}_data')]) for name in ('only', 'asks')]"
DATES = {"from_date": "2024-01-02T00:00:00Z", "to_date": "2024-01-03T00:00:00Z"}


class Member(Client):
    """A user who may submit code, and whose team has a DAG named after it."""

    def __init__(self, site, team):
        self.site, self.team, name = site, team, f"of_{team}"
        site.call("PUT", f"/teams/{team}", {"gpus": 1})
        user = {"username": name, "password": PASSWORD, "role": "operator", "may_submit": True, "team": team}
        site.call("POST", "/users", user)
        super().__init__(site.url, token=site.call("POST", "/tokens", {"username": name})["access_token"])
        self.http = self._http

    def upload_dag(self):
        source = dag_source(self.team, DAILY, TASKS.format(self.team))
        self.upload(self.team, zipped({"x.py": source.encode(), "notes.txt": PRIVATE.encode()}))
        self.site.until(lambda: self.site.dag(self.team))

    def new_run(self, **options):
        return SimpleNamespace(dag_id=self.team, run_id=self.create_run(self.team, **options).dag_run_id)


def api_with(site, make_token, *holder):
    api = ExecutionApi(f"{site.url}/execution", outage_seconds=60)
    with site.database.read() as conn:
        api.token = make_token(get_installation(conn).signing_key, *holder)
    return api


@pytest.fixture(scope="module")
def world(site):
    """Two teams. Speech has a run, a backfill, secrets and an asset's event, and `PRIVATE` is all over them."""
    speech, vision = Member(site, "speech"), Member(site, "vision")
    speech.set_variable("plan", PRIVATE)
    speech.http.post("/api/v2/connections", json={"connection_id": "plan", "conn_type": "http", "host": PRIVATE})
    speech.upload_dag()
    vision.upload_dag()
    run, text = speech.new_run(run_id="first", conf={"goal": PRIVATE}), json.dumps(PRIVATE)
    shown = {"log": PRIVATE, "error": PRIVATE, "rendered": json.dumps({"goal": PRIVATE})}
    add_try(site, run, "only", "failed", values={"return_value": text}, **shown)
    add_wait(site, run, "asks", question={"subject": PRIVATE, "options": ["yes"]})
    return SimpleNamespace(
        speech=speech,
        vision=vision,
        run=run,
        backfill=speech.create_backfill(dag_id="speech", dag_run_conf={"goal": PRIVATE}, **DATES).id,
        asset=speech.assets(name="speech_data")[0].id,
        snapshot=speech.dag("speech").bundle_version,
    )


@pytest.fixture
def tasks(site, world):
    """A running attempt of each team, as a client of the Task Execution API."""
    members = (world.speech, world.vision)
    return [api_with(site, attempt_token, add_try(site, one.new_run(), "only", "running")) for one in members]


def routes():
    modules = [import_module(f"rayflow.server.api.{name}") for name in ROUTE_MODULES]
    prefixed = [("/api/v2", module.router) for module in modules] + [("", router) for router in ROUTERS]
    return [(min(route.methods), prefix + route.path, route) for prefix, router in prefixed for route in router.routes]


def filled(path, world, **others):
    names = {"dag_id": "speech", "dag_run_id": "first", "run_id": "first", "map_index": -1, "try_number": 1}
    names |= {"task_id": "asks" if "hitl" in path else "only", "xcom_key": "return_value", "name": "speech"}
    names |= {"backfill_id": world.backfill, "asset_id": world.asset, "snapshot_id": world.snapshot}
    names |= {"variable_key": "plan", "connection_id": "plan", "pool_name": "default_pool", "path": "dags/notes.txt"}
    return re.sub(r"{(\w+).*?}", lambda found: str((names | others).get(found[1], 1)), path)


def test_every_route_that_changes_something_refuses_another_team(world):
    variable, connection = {"key": "plan", "value": "x"}, {"connection_id": "plan", "conn_type": "http"}
    code = {"snapshot_id": world.snapshot, "file": "dags/x.py"}
    bodies = {
        "post_clear_task_instances": {"dry_run": False},
        "clear_dag_runs": {"dry_run": False, "dag_runs": [{"dag_run_id": "first"}]},
        "create_asset_event": {"asset_id": world.asset},
        "create_backfill": {"dag_id": "speech", **DATES},
        "create_backfill_dry_run": {"dag_id": "speech", **DATES},
        "post_variable": {"key": "new", "value": "x", "team_name": "speech"},
        "patch_variable": variable,
        "post_connection": connection | {"connection_id": "new", "team_name": "speech"},
        "patch_connection": connection,
        "bulk_variables": {
            "actions": [{"action": "create", "action_on_existence": "overwrite", "entities": [variable]}]
        },
        "bulk_connections": {"actions": [{"action": "delete", "entities": ["plan"]}]},
        "submit_dag": code,
        "deploy_dag": code,
    }
    # These only read, are about the caller, or have no subject to refuse and are tested below.
    others = {"get_list_dag_runs_batch", "get_task_instances_batch", "offer_snapshot", "logout", "revoke_token"}
    others |= {"confirm_command", "patch_dags", "delete_asset_queued_events"}
    changing = [one for one in routes() if one[0] != "GET" and one[2].name not in others]
    assert len(changing) > 45
    for method, path, route in changing:
        content = zipped({"x.py": b""}) if route.name == "put_bundle" else json.dumps(bodies.get(route.name, {}))
        reply = world.vision.http.request(method, filled(path, world), content=content)
        assert reply.status_code == 403, (method, path, reply.text)
        assert re.search("the team|the role admin", reply.text), (method, path, reply.text)


def test_a_new_route_is_guarded_by_its_path_or_else_is_for_admins(site):
    paths = ({"dag_id": "d", "dag_run_id": "r"}, {"dag_id": "d"}, {"widget": "w"})
    assert [subject_of(print, path, reads=False) for path in paths] == [Subject.RUN, Subject.DAG, Subject.UNKNOWN]
    assert subject_of(print, paths[0], reads=True) is Subject.CONTENTS_OF_RUN


@pytest.mark.slow
def test_no_route_or_page_shows_another_team_what_a_run_or_a_secret_holds(world):
    addresses = set()
    for method, path, _ in routes():
        # The last ones wait for a scheduler, or for ever.
        if (method == "GET" or path.endswith("/list")) and not path.endswith(("/cluster", "/changes", "/wait")):
            plain = filled(path, world)
            addresses |= {(method, plain), (method, filled(path, world, dag_id="~", dag_run_id="~", task_id="~"))}
    queries = {
        "/dags/speech": ["tab=backfills", "tab=compare", "tab=code&file=dags/notes.txt"],
        "/dags/speech/runs/first": ["tab=gantt", "tab=tasks", "tab=details"],
        "/dags/speech/differences": ["b=first"],
        "/dialogs/trigger": ["dag_id=speech&like=first"],
        "/dialogs/variable": ["name=plan"],
        "/dialogs/connection": ["name=plan"],
    }
    addresses |= {("GET", f"{path}?{query}") for path, some in queries.items() for query in some}

    def showing(member):
        replies = {path: member.http.request(method, path, json={}) for method, path in addresses}
        assert [path for path, reply in replies.items() if reply.is_server_error] == []
        return sorted(path for path, reply in replies.items() if PRIVATE in reply.text)

    assert showing(world.vision) == []
    assert len(showing(world.speech)) > 30
    assert world.vision.run("speech", "first").team == "speech"
    assert world.vision.task_instances("speech", "first", "only")[0].state == "failed"
    for path in (f"/snapshots/{world.snapshot}", "/dags/speech/dagRuns/first/wait?result=only"):
        assert world.vision.http.get(f"/api/v2{path}").status_code == 403
    assert world.speech.http.get(f"/api/v2/snapshots/{world.snapshot}").is_success


def test_a_dag_of_ones_own_opens_no_file_of_another_teams_code(world):
    paths = [f"/api/v2/dags/{dag_id}/snapshots/{world.snapshot}/dags/x.py" for dag_id in ("speech", "vision")]
    assert [world.vision.http.get(path).status_code for path in paths] == [200, 404]


def test_pages_offer_changes_only_to_the_own_team(world):
    for path in ("/dags/speech", "/dags/speech/runs/first", f"/assets/{world.asset}"):
        offers = [
            re.findall("data-dialog|data-confirm", one.http.get(path).text) for one in (world.speech, world.vision)
        ]
        assert offers[0] and not offers[1], path


def test_a_wildcard_reaches_only_the_own_team(site, world):
    source = dag_source("follower", "schedule=[Asset('vision_data')], is_paused_upon_creation=False")
    world.speech.upload("more", zipped({"x.py": source.encode()}))
    site.until(lambda: site.dag("follower"))
    asset = world.vision.assets(name="vision_data")[0].id
    world.vision.post_asset_event(asset)
    queued = f"/api/v2/assets/{asset}/queuedEvents"
    assert [one.http.delete(queued).status_code for one in (world.vision, world.speech)] == [404, 204]
    reply = world.vision.http.patch("/api/v2/dags?dag_id_pattern=~", json={"is_paused": False})
    assert [dag["dag_id"] for dag in reply.json()["dags"]] == ["vision"] and site.dag("speech")["is_paused"]
    runs = {"dry_run": False, "dag_runs": [{"dag_id": "speech", "dag_run_id": "first"}]}
    assert world.vision.http.post("/api/v2/dags/~/clearDagRuns", json=runs).status_code == 403
    assert {run.team for run in world.speech.runs("speech")} == {"speech"}


def test_two_teams_submit_under_one_id_and_keep_their_own_runs(site, world, own_home):
    speech, vision = world.speech, world.vision
    with DAG("sweep") as sweep:
        EmptyOperator(task_id="only", depends_on_past=True)
    first, second = speech.submit(sweep, project=False, priority=10), vision.submit(sweep, project=False)
    assert [(run.info().team, run.info().priority) for run in (first, second)] == [("speech", 10), ("vision", 0)]
    third = speech.trigger("sweep")
    assert third.info().team == "speech"
    waits = site.get(f"/dags/sweep/dagRuns/{third.run_id}/taskInstances/only/dependencies")["dependencies"]
    assert first.run_id in waits[-1]["reason"]
    assert RemoteSandbox(speech, is_local=False).previous_run("sweep", third.run_id, None).run_id == first.run_id
    assert {one.dag_run_id for one in vision.clear("sweep", only_failed=False)} == {second.run_id}
    end_run(site, first)
    for change in (
        lambda: vision.submit(sweep, project=False, resume=first.run_id),
        lambda: vision.set_paused("sweep", True),
        lambda: vision.delete("dags", "sweep"),
        lambda: speech.deploy(sweep, project=False),
    ):
        with pytest.raises(ForbiddenError, match="belongs to the team"):
            change()
    end_run(site, second)
    assert [one.latest("sweep").run_id for one in (speech, vision)] == [first.run_id, second.run_id]
    assert speech.deploy(sweep, project=False).team == "speech"
    with pytest.raises(ForbiddenError, match="belongs to the team 'speech'"):
        vision.deploy(sweep, project=False, replace=True)
    with pytest.raises(ConflictError, match="deployed for the team 'speech'"):
        vision.submit(sweep, project=False)


def test_an_id_goes_to_no_other_team_while_it_has_unfinished_runs(site, world, own_home):
    with DAG("wanted") as dag:
        EmptyOperator(task_id="only")
    run = world.speech.submit(dag, project=False)
    world.vision.upload("rival", zipped({"wanted.py": dag_source("wanted").encode()}))
    assert "is already used" in site.error_in("wanted.py") and site.dag("wanted")["team"] == "speech"
    end_run(site, run)
    world.vision.upload("rival", zipped({"wanted.py": dag_source("wanted", "description='again'").encode()}))
    site.until(lambda: site.dag("wanted")["team"] == "vision")
    world.vision.create_run("wanted")
    world.vision.delete("bundles", "rival")
    site.until(lambda: site.dag("wanted") is None)
    with pytest.raises(ConflictError, match="still has a run of the team 'vision'"):
        world.speech.submit(dag, project=False)


def test_a_user_who_joins_a_team_brings_along_what_they_had_uploaded_and_its_history(site, world, tasks):
    user = {"username": "joiner", "password": PASSWORD, "role": "operator", "may_submit": True}
    site.call("POST", "/users", user)
    code = zipped({"x.py": dag_source("brought").encode()})
    with Client(site.url, token=site.call("POST", "/tokens", {"username": "joiner"})["access_token"]) as joiner:
        joiner.upload("brought", code)
        assert site.until(lambda: site.dag("brought"))["team"] is None
        earlier = joiner.create_run("brought").dag_run_id
        before = SimpleNamespace(dag_id="brought", run_id=earlier)
        add_try(site, before, "only", "success", values={"mark": "5"})
        with pytest.raises(ForbiddenError, match="belongs to no team"):
            world.vision.upload("brought", code, replace=True)
        with pytest.raises(ForbiddenError, match=r"Ask an admin or a user with no team.*bundle's team_name"):
            world.vision.create_run("brought")
        site.call("PATCH", "/users/joiner", {"team": "vision"})
        joiner.upload("brought", code)
    site.until(lambda: (site.dag("brought") or {}).get("team") == "vision")
    assert (later := world.vision.create_run("brought")).team == "vision"
    speech, vision = tasks
    assert vision.previous_run("brought", later.dag_run_id, None) == vision.get_run("brought", earlier) is not None
    assert vision.pull_prior("brought", later.dag_run_id, "only", "mark") == {-1: "5"}
    assert vision.pull("brought", earlier, "only", "mark", None) == {-1: "5"}
    with pytest.raises(ForbiddenError):
        speech.pull("brought", earlier, "only", "mark", None)
    with (
        pytest.raises(ConflictError, match="cannot have its latest code"),
        Client(site.url, password=PASSWORD) as admin,
    ):
        admin.clear("brought", dag_run_id=earlier, run_on_latest_version=True)


def test_a_file_and_a_task_read_only_their_own_teams_secrets_and_those_of_none(site, world, tasks):
    speech, vision = tasks
    assert [site.dag(name)["description"] for name in ("speech", "vision")] == [PRIVATE[:7], "unknown"]
    site.call("POST", "/variables", {"key": "common", "value": "for all"})
    assert (speech.get_variable("plan"), speech.get_connection("plan").host) == (PRIVATE, PRIVATE)
    assert (vision.get_variable("plan"), vision.get_connection("plan")) == (None, None)
    assert vision.get_variable("common") == "for all"
    for key in ("plan", "common"):
        with pytest.raises(ForbiddenError, match="belongs to"):
            vision.set_variable(key, "mine", None)
        with pytest.raises(ForbiddenError, match="belongs to"):
            vision.delete_variable(key)
    vision.set_variable("found", "it", None)
    site.call("PATCH", "/variables/found", {"key": "found", "value": "edited", "team_name": None})
    assert (site.get("/variables/found")["team_name"], speech.get_variable("found")) == ("vision", None)
    key = speech.get_data_key(None)
    assert key != vision.get_data_key(None) and speech.get_data_key(key.name) == key
    with pytest.raises(ForbiddenError, match="Its key belongs to the team 'speech'"):
        vision.get_data_key(key.name)


def test_the_token_of_a_task_or_a_trigger_reaches_only_its_teams_runs(site, world, tasks):
    with site.database.write() as conn:
        member, row = triggerers.join(conn, "test"), get_run(conn, "speech", "first").id
    speech, vision = tasks
    trigger = api_with(site, triggerer_token, member, "vision")
    wanted, instance = RunFilter("speech"), ("speech", "first", "only")
    calls = {
        "pull": (*instance, "return_value", None),
        "pull_prior": (*instance, "return_value"),
        "child_metrics": (*instance, -1),
        "get_run": instance[:2],
        "get_run_conf": instance[:2],
        "previous_run": (*instance[:2], None),
        "task_instances": instance[:2],
        "find_runs": (wanted,),
        "find_instances": (wanted, None, None),
        "trigger_run": (RunRequest("speech"),),
        "reset_run": (RunRequest("speech", "first"),),
        "triggering_events": (row,),
        "get_run_environment": (row,),
        "get_state": (StateOwner(None, row, "only"), "k"),
        "set_state": (StateOwner(None, row, "only"), "k", "1", None),
        "delete_state": (StateOwner(None, row, "only"), None),
    }
    naming = {"dag_id", "request", "wanted", "run", "owner"}
    name_runs = {name for name, shape in ARGUMENTS.items() if naming.intersection(shape.__struct_fields__)}
    assert name_runs - calls.keys() == {"outline_dag", "asset_events"}
    for name, arguments in calls.items():
        for api in (vision, trigger):
            with pytest.raises(ForbiddenError):
                getattr(api, name)(*arguments)
    assert speech.pull(*calls["pull"]) == {-1: json.dumps(PRIVATE)}
    assert world.speech.run("speech", speech.trigger_run(RunRequest("speech")).run_id).team == "speech"
    assert [api_with(site, triggerer_token, member, "speech").get_variable("plan"), trigger.get_variable("plan")] == [
        PRIVATE,
        None,
    ]
    trigger.token = trigger.token.replace(b"vision".hex(), b"speech".hex())
    with pytest.raises(UnauthorizedError):
        trigger.get_variable("plan")


def test_an_asset_tells_another_team_of_its_events_but_not_their_secrets_or_its_state(world, tasks):
    world.speech.post_asset_event(world.asset, {"rows": 5, "password": "hunter22"})
    own, other = (api.asset_events(EventFilter(AssetRef("name", "speech_data")))[-1].extra for api in tasks)
    assert '"sealed"' in own and '"sealed"' not in other and '"rows":5' in other
    tasks[0].set_state(StateOwner("speech_data"), "mark", "1", None)
    assert [api.get_state(StateOwner("speech_data", task_id="speech"), "mark") for api in tasks] == ["1", None]


def test_secrets_keep_their_team_through_an_export_and_an_import(site, world, rayflow, tmp_path):
    for subject in ("variables", "connections"):
        file = str(tmp_path / f"{subject}.json")
        rayflow(subject, "export", file, "--team", "speech", RAYFLOW_URL="")
        rayflow(subject, "delete", "plan")
        assert "Imported 1" in rayflow(subject, "import", file).output
        assert site.get(f"/{subject}/plan")["team_name"] == "speech"
    assert "cannot say which team" in rayflow("connections", "export", str(tmp_path / "c.env"), RAYFLOW_URL="").output
    moves = (["--team", "vision"], [], ["--no-team"])
    moved = [as_json(rayflow("variables", "set", "mover", "1", *move, "-o", "json"))[0] for move in moves]
    assert [one["team_name"] for one in moved] == ["vision", "vision", None]


def test_nothing_of_a_deleted_team_passes_to_a_later_one_of_its_name(site, world, own_home):
    gone = Member(site, "brief")
    with DAG("passing") as dag:
        EmptyOperator(task_id="only")
    run = gone.submit(dag, project=False)
    task = api_with(site, attempt_token, attempt := add_try(site, run, "only", "running"))
    task.set_variable("left", "behind", None)
    task.set_state(StateOwner("speech_data"), "mark", "1", None)
    key = task.get_data_key(None)
    refusal = site.http.delete("/teams/brief").json()["detail"]
    assert f"users (of_brief), DAGs (passing), Variables (left), unfinished runs (passing/{run.run_id})" in refusal
    end_attempt(site, attempt)
    end_run(site, run)
    world.vision.submit(dag, project=False)
    for path in ("/users/of_brief", "/variables/left", "/teams/brief"):
        site.call("DELETE", path)
    later = Member(site, "brief")
    with pytest.raises(ForbiddenError, match=r"brief \(deleted\)"):
        later.mark_run("passing", run.run_id, "failed")
    task = api_with(site, attempt_token, add_try(site, later.submit(dag, project=False), "only", "running"))
    assert task.get_state(StateOwner("speech_data"), "mark") is None
    with pytest.raises(ForbiddenError):
        task.get_data_key(key.name)
