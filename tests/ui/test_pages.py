import re
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from playwright.sync_api import expect

from rayflow.operations.secrets import confs
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.server.auth.paths import LOGIN_PATHS
from rayflow.server.ui.pages_app import ROUTERS
from rayflow.settings import load_settings
from rayflow.store.db.database import Database
from rayflow.store.runs.dag_runs import get_run
from tests.browser import log_in
from tests.deployment import PASSWORD, eventually

MARKUP = "<img src=x class=injected>"


def address(run, task_id=None):
    return f"/dags/{run.dag_id}/runs/{run.run_id}" + (f"/tasks/{task_id}" if task_id else "")


def press(page, name, within="#main"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()


def test_run_from_the_form_turns_green_without_a_reload(rayflow, page, tmp_path):
    page.goto("/")
    page.evaluate("window.isSameDocument = true")
    press(page, "Trigger shop")
    page.get_by_label("size").fill(str(2**60 + 1))
    page.get_by_label("colour").select_option(label="blue")
    page.get_by_label("gate").fill(str(tmp_path / "gate"))
    page.get_by_label("dataset").fill("a")
    press(page, "Trigger", "dialog")
    expect(page.locator(".param:has([aria-label=dataset]) .problem")).to_contain_text("too short")
    assert "400" in page.errors.pop()
    page.get_by_label("dataset").fill("abc")
    press(page, "Trigger", "dialog")
    expect(page.locator(".node.running")).to_contain_text("work")
    (tmp_path / "gate").touch()
    expect(page.locator("#state")).to_have_text("success")
    expect(page.locator(".node.success")).to_have_count(3)
    assert page.evaluate("window.isSameDocument")
    assert rayflow.runs("shop")[-1].value("work")[:2] == [2**60 + 1, "blue"]


def test_log_follows_and_is_searched_beyond_what_is_shown(rayflow, page, tmp_path):
    page.goto(address(rayflow.trigger("shop", conf={"gate": str(tmp_path / "gate")}), "work") + "?try_number=1")
    expect(page.locator(".lines")).to_contain_text("first line")
    (tmp_path / "gate").touch()
    expect(page.locator(".lines > div:last-child > div:last-child", has_text="last line")).to_be_in_viewport()
    page.get_by_label("Search the whole log").fill("FIRST LINE")
    expect(page.locator(".match")).to_have_text([f"first line {MARKUP}"])


def test_failed_run_opens_on_its_error_and_its_task_is_cleared_and_marked(rayflow, page, tmp_path):
    run = rayflow.trigger("shop", conf={"needs": str(tmp_path / "input")})
    assert run.wait() == "failed"
    page.goto(address(run))
    expect(page.locator("#failure")).to_contain_text("FileNotFoundError")
    page.get_by_role("link", name="Open its log").click()
    expect(page.locator("log-viewer")).to_be_visible()
    (tmp_path / "input").touch()
    press(page, "Clear")
    expect(page.locator(".preview")).to_contain_text("end")
    assert run.instance("work")["state"] == "failed"
    press(page, "Clear", "dialog")
    expect(page.locator("#state")).to_have_text("success")
    press(page, "Mark")
    page.get_by_role("radio", name="Failed").check()
    press(page, "Mark", "dialog")
    expect(page.locator("#state")).to_have_text("failed")
    assert (run.instance("work")["state"], run.instance("work")["try_number"]) == ("failed", 2)


def test_question_is_answered(rayflow, page):
    run = rayflow.trigger("ask")
    run.wait_for("approve", "awaiting_input")
    page.goto("/approvals")
    page.get_by_label("comment").fill("fine")
    press(page, "Approve")
    expect(page.locator(".empty")).to_be_visible()
    assert (run.wait(), run.value("approve")["params_input"]) == ("success", {"comment": "fine"})


def test_a_double_click_answers_one_question(rayflow, page):
    run = rayflow.trigger("ask_twice")
    eventually(lambda: run.get("/hitlDetails")["total_entries"] == 2)
    page.goto("/approvals")
    cards, sent = page.locator("form.question"), []
    page.on("request", lambda request: request.method == "PATCH" and sent.append(request.post_data_json))
    for card in cards.all():
        card.locator("input[type=password]").first.fill("typed")
    place = cards.first.get_by_role("button", name="Approve").bounding_box()
    page.mouse.click(place["x"] + 5, place["y"] + 5)
    page.wait_for_function("() => document.querySelectorAll('form.question').length == 1")
    page.mouse.click(place["x"] + 5, place["y"] + 5)
    press(page, "Reject")
    run.wait()
    assert [(body["chosen_options"], body["params_input"]) for body in sent] == [
        ([option], {"code": "typed"}) for option in ("Approve", "Reject")
    ]
    assert len({body["question_id"] for body in sent}) == 2


def test_variable_is_added_and_edited(rayflow, page):
    page.goto("/variables")
    press(page, "Add variable")
    page.locator("[name=key]").fill("a/b c")
    press(page, "Save", "dialog")
    press(page, "Edit a/b c")
    page.locator("[name=value]").fill(MARKUP)
    press(page, "Save", "dialog")
    expect(page.locator("tbody")).to_contain_text(MARKUP)
    assert rayflow.get("/variables/a/b c")["value"] == MARKUP


def test_an_admin_gives_a_variable_to_a_team_and_takes_it_back(rayflow, page):
    rayflow.call("PUT", "/teams/vision", {"gpus": 0})
    rayflow.call("POST", "/variables", {"key": "owned", "value": "1"})
    page.goto("/variables")
    for team in ("vision", None):
        press(page, "Edit owned")
        page.locator("[name=team_name]").select_option(team or "")
        press(page, "Save", "dialog")
        expect(page.locator("dialog")).to_be_hidden()
        assert rayflow.get("/variables/owned")["team_name"] == team
    for path in ("/variables/owned", "/teams/vision"):
        rayflow.call("DELETE", path)


def test_the_cluster_page_shows_what_each_team_has_borrows_and_waits_for(rayflow, page):
    rayflow.call("PUT", "/teams/speech", {"gpus": 1, "max_gpus": 4, "weight": 3})
    run = rayflow.trigger("gpus")
    run.wait_for("wide", "scheduled")
    page.goto("/cluster?by=team")
    rows = page.locator("#teams tbody tr")
    expect(rows.first.locator("td")).to_contain_text(["speech", "1", "4", "3", "0", "0"])
    expect(rows.last.locator("td")).to_contain_text(["No team", "0.5", "0.5", "1 task for 2 GPU"])
    expect(page.locator("#queue tbody td")).to_contain_text(["wide", "admin", "2 GPU"])
    expect(page.locator("#usage")).to_contain_text("(no team)")
    command = [sys.executable, "-m", "rayflow", "teams", "list", "--url", rayflow.url]
    listed = subprocess.run(command, env=rayflow.environ, capture_output=True, text=True, check=True).stdout
    assert [line.split()[-4:] for line in listed.splitlines()] == [
        ["used", "borrowed", "queued_tasks", "queued_gpus"],
        ["0"] * 4,
    ]
    rayflow.call("PATCH", run.path, {"state": "failed"})
    rayflow.call("DELETE", "/teams/speech")


def test_the_password_field_keeps_replaces_or_removes_a_password_and_a_stale_dialog_is_refused(rayflow, page):
    body = {"connection_id": "typed", "conn_type": "http"}
    rayflow.call("POST", "/connections", body | {"password": "old secret"})
    with closing(Database(f"sqlite:///{rayflow.home}/rayflow.db")) as database:
        secrets_store = SecretsStore(database, load_settings(rayflow.environ))
        page.goto("/connections")
        for edit, password in (
            (lambda: page.locator("[name=host]").fill("here"), "old secret"),
            (lambda: page.locator("[name=password]").press_sequentially("new"), "new"),
            (lambda: page.get_by_label("Remove the password").check(), None),
        ):
            press(page, "Edit typed")
            # Keys would otherwise go to the closed dialog's form.
            expect(page.locator("dialog")).to_be_visible()
            edit()
            press(page, "Save", "dialog")
            expect(page.locator("dialog")).to_be_hidden()
            assert secrets_store.get_connection("typed").password == password
    press(page, "Edit typed")
    expect(page.locator("[name=host]")).to_have_value("here")
    rayflow.call("PATCH", "/connections/typed", body | {"host": "a colleague's"})
    press(page, "Save", "dialog")
    expect(page.locator("dialog [role=alert]")).to_contain_text("has changed")
    rayflow.call("DELETE", "/connections/typed")
    page.errors.clear()


def test_trigger_again_keeps_the_secrets_of_a_conf_that_it_never_shows(rayflow, page):
    run = rayflow.trigger("hollow", conf={"api_key": "hidden key"})
    page.goto(address(run))
    press(page, "Trigger again")
    expect(page.locator("[name=conf]")).to_have_value(re.compile(r'"api_key": "\*\*\*"'))
    press(page, "Trigger", "dialog")
    expect(page.locator("dialog")).to_be_hidden()
    with closing(Database(f"sqlite:///{rayflow.home}/rayflow.db")) as database, database.read() as conn:
        again = get_run(conn, "hollow", rayflow.runs("hollow")[-1].run_id)
        whole = confs.whole(conn, SecretsStore(database, load_settings(rayflow.environ)), again.conf)
    assert (again.run_id != run.run_id, whole["api_key"]) == (True, "hidden key")


def test_markup_shows_as_text(rayflow, page):
    run = rayflow.trigger("shop", conf={"other": MARKUP}, note=MARKUP)
    run.wait()
    for url, place in (
        ("/dags/shop?tab=docs", ".prose"),
        (address(run) + "?tab=details", "pre.body"),
        (address(run), ".notice"),
        (address(run, "work") + "?tab=values", ".value"),
        (address(run, "work"), ".lines"),
    ):
        page.goto(url)
        expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator(".injected").count() == 0


def test_every_view_renders(rayflow):
    run = rayflow.trigger("shop")
    run.wait()
    views = {
        "/dags": "all active paused running failed",
        "/dags/shop": "grid graph runs compare backfills code docs",
        address(run): "graph gantt tasks compare details",
        address(run, "group.each"): "instances compare metrics",
        address(run, "group.each/mapped/1"): "log attempts metrics artifacts values details",
        "/assets": "list graph",
        "/approvals": "waiting answered",
        **dict.fromkeys(("/assets/1", "/cluster", "/pools", "/connections", "/audit"), "only"),
    }
    for path, tabs in views.items():
        for tab in tabs.split():
            reply = rayflow.http.get(rayflow.url + path, params={"tab": tab, "flip": "group"})
            assert reply.status_code == 200, (path, tab, rayflow.output()[-2000:])
            assert "default-src 'none'" in reply.headers["content-security-policy"]


def test_every_page_needs_a_login_and_a_high_enough_role(rayflow):
    rayflow.call("POST", "/users", {"username": "viewer", "password": PASSWORD, "role": "viewer"})
    paths = {re.sub(r"{.*?}", "1", route.path) for router in ROUTERS for route in router.routes}
    paths -= set(LOGIN_PATHS)
    with httpx.Client(base_url=rayflow.url, trust_env=False, headers={"Accept": "text/html"}) as http:
        assert {http.get(path).headers["location"].partition("?")[0] for path in paths} == {"/login"}
        login = {"username": "viewer", "password": PASSWORD}
        http.post("/auth/token?session=true", json=login, headers={"Origin": rayflow.url})
        refused = {path for path in paths if http.get(path).status_code == 403}
    assert refused == {"/variables", "/connections", "/audit", *(p for p in paths if p.startswith("/dialogs/"))}


def test_form_post_from_another_origin_is_refused(rayflow, session):
    before = len(rayflow.runs("ask"))
    headers = {"Origin": "http://127.0.0.1:1", "Content-Type": "text/plain"}
    assert session.request.post("/api/v2/dags/ask/dagRuns", data="{}", headers=headers).status == 403
    other_scheme = {"Origin": rayflow.url.replace("http:", "https:"), "Sec-Fetch-Site": "cross-site"}
    assert session.request.post("/api/v2/dags/ask/dagRuns", data="{}", headers=other_scheme).status == 403
    assert len(rayflow.runs("ask")) == before


def test_log_url_opens_the_log_whose_start_and_matches_can_be_reached(rayflow, page):
    run = rayflow.trigger("shop")
    run.wait()
    page.goto(run.value("group.each", map_index=1))
    expect(page.locator(".lines")).to_have_text("item 2")
    page.goto(address(run, "work"))
    expect(page.locator(".lines")).to_contain_text("last line")
    press(page, "Start")
    expect(page.get_by_text("first line")).to_be_in_viewport()
    page.get_by_label("Search the whole log").fill("last line")
    page.locator(".match").click()
    expect(page.locator(".found", has_text="last line")).to_be_in_viewport()
    assert rayflow.http.get(f"{run.path}/taskInstances/work/logs/1/file").text.count("filler\n") == 30_000


def test_whole_map_is_marked_and_a_run_gets_a_note(rayflow, page):
    run = rayflow.trigger("shop")
    run.wait()
    page.goto(address(run, "group.each"))
    press(page, "Mark")
    page.get_by_role("radio", name="Skipped").check()
    expect(page.locator(".preview")).to_contain_text("2 task instances")
    press(page, "Mark", "dialog")
    expect(page.locator("#state")).to_have_text("skipped")
    page.get_by_role("link", name=run.run_id).click()
    page.get_by_role("link", name="Fold group").click()
    expect(page.locator(".node.skipped")).to_contain_text("group")
    press(page, "Note")
    page.locator("textarea").fill("skipped *on purpose*")
    press(page, "Save", "dialog")
    expect(page.locator(".notice em")).to_have_text("on purpose")


def test_search_finds_a_dag_whose_catch_up_and_backfill_are_previewed(rayflow, page):
    page.goto("/")
    page.keyboard.press("/")
    page.keyboard.type("NIGHT")
    expect(page.locator(".dags tbody tr")).to_have_count(1)
    page.get_by_role("switch").click()
    expect(page.locator("dialog")).to_contain_text("3 runs")
    press(page, "Cancel", "dialog")
    page.get_by_role("link", name="nightly").click()
    with page.context.new_page() as other_tab:
        other_tab.goto("/")
        other_tab.get_by_role("button", name="Local time").click()
    press(page, "Backfill")
    page.get_by_label("From (UTC)").fill("2020-01-01T00:00")
    page.get_by_label("To (UTC)").fill("2020-01-02T00:00")
    expect(page.locator(".preview")).to_contain_text("2 runs")
    expect(page.locator(".preview")).to_contain_text("2020-01-02 00:00:00")
    press(page, "Start backfill", "dialog")
    expect(page.locator("tbody")).to_contain_text("2020-01-02 00:00:00")
    assert len(rayflow.runs("nightly")) == 2


def test_form_sends_untouched_defaults_and_further_conf(rayflow, page):
    page.goto("/")
    press(page, "Trigger form")
    page.get_by_text("More options").click()
    page.get_by_label("Further conf").fill('{"more": 1}')
    press(page, "Trigger", "dialog")
    expect(page.locator("#state")).to_be_visible()
    (run,) = rayflow.get("/dags/form/dagRuns")["dag_runs"]
    assert run["conf"] == {"unset": None, "none": [], "ordered": ["b", "a"], "blank": "", "more": 1}


def test_login_works_in_a_browser_without_url_parse(page):
    page.add_init_script("delete URL.parse")
    page.context.clear_cookies()
    log_in(page)
    expect(page.locator("h1")).to_have_text("DAGs")


def test_no_button_can_be_pressed_before_the_scripts_have_come(page):
    page.route("**/forms.js", lambda route: (page.wait_for_timeout(1000), route.continue_()))
    page.goto("/dags?q=shop", wait_until="commit")
    page.get_by_role("button", name="Trigger shop").click()
    expect(page.get_by_label("gate")).to_be_visible()


def test_timeout_and_emptiness_are_explained(rayflow, page):
    run = rayflow.trigger("late")
    assert run.wait() == "failed"
    page.goto(address(run))
    expect(page.locator("#failure")).to_contain_text("dagrun_timeout")
    for url, heading in (
        ("/dags/hollow?tab=graph", "No tasks"),
        ("/dags/late?q=absent", "No task matches"),
        (address(run) + "?tab=gantt&q=absent", "No task matches"),
    ):
        page.goto(url)
        expect(page.locator(".empty h2")).to_have_text(heading)


def test_pool_and_connection_are_added_and_edited(rayflow, page):
    page.goto("/pools")
    press(page, "Add pool")
    page.locator("[name=name]").fill("big gpus")
    press(page, "Save", "dialog")
    press(page, "Edit big gpus")
    page.locator("[name=slots]").fill("7")
    page.get_by_label("Deferred tasks keep").check()
    press(page, "Save", "dialog")
    expect(page.locator("tbody")).to_contain_text("0 of 7")
    assert rayflow.get("/pools/big gpus")["include_deferred"]
    page.goto("/connections")
    press(page, "Add connection")
    for name, text in {"connection_id": "db", "conn_type": "http", "port": "81", "password": "hunter22"}.items():
        page.locator(f"[name={name}]").fill(text)
    press(page, "Save", "dialog")
    press(page, "Edit db")
    page.locator("[name=host]").fill("elsewhere")
    page.locator("[name=port]").fill("")
    press(page, "Save", "dialog")
    expect(page.locator("td.mono")).to_have_text("elsewhere")
    assert rayflow.get("/connections/db")["password"] == "***"


def test_theme_is_switched_and_remembered(page):
    page.goto("/")
    light = page.evaluate("getComputedStyle(document.body).color")
    press(page, "Switch between light and dark", "#bar")
    expect(page.locator("body")).not_to_have_css("color", light)
    page.reload()
    expect(page.locator("body")).not_to_have_css("color", light)
    press(page, "Switch between light and dark", "#bar")
    expect(page.locator("body")).to_have_css("color", light)


def test_graph_is_zoomed_dragged_and_fitted(page):
    page.goto("/dags/shop?tab=graph")
    node = page.locator(".node").first
    press(page, "Fit")
    fitted = node.bounding_box()
    press(page, "Zoom out")
    small = node.bounding_box()
    assert small["width"] == pytest.approx(fitted["width"] * 0.8, abs=1)
    page.mouse.move(small["x"] + 9, small["y"] + 9)
    page.mouse.down()
    page.mouse.move(small["x"] + 69, small["y"] + 49, steps=4)
    page.mouse.up()
    assert node.bounding_box() == pytest.approx(small | {"x": small["x"] + 60, "y": small["y"] + 40}, abs=1)
    page.mouse.wheel(0, -200)
    page.wait_for_function(
        "least => document.querySelector('.node').getBoundingClientRect().width > least", arg=fitted["width"]
    )
    page.keyboard.press("0")
    assert node.bounding_box() == pytest.approx(fitted, abs=1)
    assert page.url.endswith("?tab=graph")


def test_new_tasks_are_run_alone_and_every_import_error_is_listed(rayflow, page):
    code = (
        "from rayflow import *\nwith DAG('grows', is_paused_upon_creation=False):\n    EmptyOperator(task_id='old')\n"
    )
    rayflow.write("grows.py", code)
    rayflow.await_dag("grows")
    run = rayflow.trigger("grows")
    run.wait()
    rayflow.write("grows.py", code + "    EmptyOperator(task_id='added')\n")
    for number in range(51):
        rayflow.write(f"broken_{number}.py", "from rayflow import DAG\n(")
    page.goto("/dags/grows?tab=grid")
    expect(page.locator(".grid")).to_contain_text("added")
    page.goto(address(run))
    press(page, "Clear")
    press(page, "Only new tasks…", "dialog")
    expect(page.locator(".preview li")).to_contain_text(["added"])
    press(page, "Run", "dialog")
    expect(page.locator(".node.success")).to_have_count(2)
    page.goto("/")
    expect(page.locator("#import-errors pre")).to_have_count(51)
