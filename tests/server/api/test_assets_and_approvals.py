import json

import pytest

from rayflow.store.runs import waits
from tests.server.history import add_try, add_wait

ASSETS = """
    from rayflow import *

    orders, users = Asset("orders", uri="s3://shop/orders", extra={"team": "sales"}), Asset("users")
    with DAG("maker"):
        EmptyOperator(task_id="write", outlets=[orders, AssetAlias("newest")])
    with DAG("joiner", schedule=Asset.ref(uri="s3://shop/orders") & users, is_paused_upon_creation=False):
        EmptyOperator(task_id="read", inlets=[orders])
"""
QUESTION = {
    "subject": "Ship it?",
    "body": "It has a \0 in it",
    "options": ["Yes", "No"],
    "defaults": None,
    "multiple": False,
    "params": {name: {"value": 1, "description": None, "schema": {"type": "integer"}} for name in ("share", "days")},
    "assigned_users": [],
}


@pytest.fixture(scope="module", autouse=True)
def assets(site):
    site.write("assets.py", ASSETS)
    site.until(lambda: site.dag("joiner"))
    return {asset["name"]: asset for asset in site.get("/assets")["assets"]}


def test_an_asset_shows_what_makes_reads_and_waits_for_it(site, assets):
    orders = site.get(f"/assets/{assets['orders']['id']}")
    links = [orders[name] for name in ("producing_tasks", "consuming_tasks", "scheduled_dags")]
    assert [(link["dag_id"], link.get("task_id")) for (link,) in links] == [
        ("maker", "write"),
        ("joiner", "read"),
        ("joiner", None),
    ]
    assert orders["extra"] == {"team": "sales"}
    for query in ({"dag_ids": "maker"}, {"uri_pattern": "s3://%"}, {"name_pattern": "ord"}):
        assert [asset["name"] for asset in site.get("/assets", **query)["assets"]] == ["orders"]
    (alias,) = site.get("/assets/aliases")["asset_aliases"]
    assert site.get(f"/assets/aliases/{alias['id']}")["name"] == "newest"
    assert site.dag("joiner")["asset_expression"]["all"][0] == {"asset_ref": {"uri": "s3://shop/orders"}}


def test_a_posted_event_is_listed_and_queued_until_it_is_withdrawn(site, assets):
    orders, users = assets["orders"]["id"], assets["users"]["id"]
    event = site.call("POST", "/assets/events", {"asset_id": orders, "extra": {"rows": 3}})
    assert (event["extra"], event["source_map_index"]) == ({"rows": 3, "from_rest_api": True}, -1)
    assert site.get("/assets/events", asset_id=orders, order_by="-timestamp")["asset_events"] == [event]
    assert site.get(f"/assets/{orders}")["last_asset_event"]["id"] == event["id"]
    (queued,) = site.get("/dags/joiner/assets/queuedEvents")["queued_events"]
    assert queued == site.get(f"/dags/joiner/assets/{orders}/queuedEvents")
    assert site.http.delete(f"/assets/{orders}/queuedEvents", params={"before": "2020-01-01T00:00Z"}).status_code == 404
    site.call("POST", "/assets/events", {"asset_id": users})
    assert site.get("/dags/joiner/unpausePreview")["starts_asset_run"]
    site.call("DELETE", f"/dags/joiner/assets/{orders}/queuedEvents")
    assert [one["asset_id"] for one in site.get("/dags/joiner/assets/queuedEvents")["queued_events"]] == [users]
    assert site.http.post("/assets/events", json={"asset_id": 999}).status_code == 404


def test_materializing_runs_the_one_dag_that_makes_the_asset(site, assets):
    run = site.call("POST", f"/assets/{assets['orders']['id']}/materialize")
    assert (run["dag_id"], run["run_type"]) == ("maker", "asset_materialization")
    assert site.http.post(f"/assets/{assets['users']['id']}/materialize").status_code == 404


def test_an_asset_too_long_to_index_is_an_import_error(site):
    site.write("long.py", "from rayflow import *\ndag = DAG('long', schedule=Asset('数' * 1400))")
    assert "1500 bytes" in site.error_in("long.py")


def asked(site, **details):
    run = site.trigger("maker")
    return (
        run,
        add_wait(site, run, "write", question=QUESTION | details),
        f"{run.path}/taskInstances/write/-1/hitlDetails",
    )


def test_a_question_takes_one_valid_answer_which_ends_its_wait(site):
    run, wait, path = asked(site)
    (listed,) = run.get("/hitlDetails", response_received=False, subject_search="ship", state="awaiting_input")[
        "hitl_details"
    ]
    assert (listed, run.get("/hitlDetails", body_search="ship")["total_entries"]) == (site.get(path), 0)
    for body, cause in [
        ({"chosen_options": ["Maybe"]}, "'Maybe' is not an option"),
        ({"chosen_options": ["Yes", "No"]}, "exactly one"),
        ({"chosen_options": []}, "exactly one"),
        ({"chosen_options": ["Yes"], "params_input": {"share": "all"}}, "param 'share'"),
        ({"chosen_options": ["Yes"], "params_input": {"shares": 2}}, "no param 'shares'"),
    ]:
        reply = site.http.patch(path, json=body)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    site.call("PATCH", path, {"chosen_options": ["Yes"], "params_input": {"share": 5}})
    assert site.http.patch(path, json={"chosen_options": ["No"]}).status_code == 409
    with site.database.read() as conn:
        ((_, fired),) = waits.fired(conn, [wait])
    event = json.loads(fired.event)
    assert (event["params_input"], event["responded_by_user"]["id"]) == ({"share": 5, "days": 1}, "admin")
    add_wait(site, run, "write", question=QUESTION, number=2)
    assert [site.get(path + end)["chosen_options"] for end in ("", "/tries/1")] == [None, ["Yes"]]
    assert run.get("/hitlDetails")["total_entries"] == 1


def test_only_an_assigned_user_can_answer_and_only_while_the_task_waits(site):
    answer = {"chosen_options": ["Yes"]}
    _, _, path = asked(site, assigned_users=[{"id": "ann", "name": "admin"}])
    assert site.http.patch(path, json=answer).status_code == 403
    run, _, path = asked(site, assigned_users=[{"id": "admin", "name": "The admin"}])
    add_try(site, run, "write", "failed")
    assert site.http.patch(path, json=answer).status_code == 409
    assert not site.get(path)["response_received"]


def test_an_answer_to_an_earlier_question_is_refused(site):
    run, staging, path = asked(site, subject="staging?")
    assert site.get(path)["question_id"] == str(staging)
    production = add_wait(site, run, "write", question=QUESTION | {"subject": "production?"}, number=2)
    yes = {"chosen_options": ["Yes"]}
    for late in (yes | {"question_id": str(staging)}, yes):
        reply = site.http.patch(path, json=late)
        assert (reply.status_code, "production?" in reply.text) == (409, True)
    assert site.get(path)["question_id"] == str(production)
    assert site.http.patch(path, json=yes | {"question_id": str(staging)}).status_code == 409
    site.call("PATCH", path, yes)
    add_wait(site, run, "write", question=QUESTION | {"subject": "production?"}, number=3)
    site.call("PATCH", path, yes)


def test_a_question_from_the_first_release_needs_its_required_field_and_masks_its_default(site):
    _, _, path = asked(site, params={"why": {"value": "NOTSET", "schema": {}}, "password": {"value": "hunter2"}})
    assert [one["value"] for one in site.get(path)["params"].values()] == [None, "***"]
    reply = site.http.patch(path, json={"chosen_options": ["Yes"]})
    assert (reply.status_code, "'why' has no default" in reply.text) == (400, True)


def test_nobody_can_post_the_value_that_holds_an_assigned_answer(site):
    forged = {"key": "return_value", "value": {"chosen_options": ["Yes"]}}
    for users, status in (([{"id": "ann", "name": "Ann"}], 403), ([], 201)):
        run, _, _ = asked(site, assigned_users=users)
        assert site.http.post(f"{run.path}/taskInstances/write/xcomEntries", json=forged).status_code == status
