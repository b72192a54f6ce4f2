"""Comparing trials and looking at artifacts, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from rayflow.settings import load_settings
from rayflow.store.db.database import Database
from tests.deployment import eventually
from tests.extras import needs
from tests.server.trials import add_trials

MARKUP = "<img src=x class=injected>"
# It tries what a page of the installation can do, and shows what came of it.
PRYING = """<p id="result"></p><script>
const tried = [() => document.cookie, () => localStorage.length, () => parent.document.cookie,
  () => fetch("/api/v2/variables", {credentials: "include"})];
Promise.allSettled(tried.map(async (one) => one())).then((all) => result.textContent = all.map((one) => one.status));
</script>"""
DRAWING = """<svg xmlns="http://www.w3.org/2000/svg" width="40" height="40"><circle id="dot" cx="20" cy="20" r="9"/>
<script>document.getElementById("dot").remove()</script></svg>"""
DAGS = f"""
from rayflow import *

with DAG("tuning", is_paused_upon_creation=False, params={{"depth": 1}}):
    @task
    def fit(lr, optimizer={MARKUP!r}):
        for epoch in range(5):
            log_metrics({{"loss": abs(lr - 0.1) + 1 / (1 + epoch)}})  # First edition

    fit.expand(lr=[1.0, 0.1, 0.001])

with DAG("family", is_paused_upon_creation=False):
    @task
    def trial(lr):
        log_metric("loss", 1 / lr)

    @task
    def search():
        for child in [trial.submit(lr) for lr in (0, 1, 2)]:
            child.exception()

    search() >> EmptyOperator(task_id="end")

with DAG("families", is_paused_upon_creation=False):
    @task
    def score(max_features, offset):
        log_metric("neg_mean_squared_error", -offset - isinstance(max_features, int))

    @task
    def search(offset):
        log_params(dict.fromkeys("abcdefghi", 1))
        log_metric("rounds", 2)
        for max_features in (1, 1.0):
            score.submit(max_features, offset).result()

    search.expand(offset=[0, 10])

with DAG("wide"):
    EmptyOperator(task_id="only")

with DAG("reports", is_paused_upon_creation=False, params={{"figures": False}}):
    @task
    def report(params):
        log_artifact("page", {PRYING!r})
        log_artifact("drawing", {DRAWING!r})
        log_artifact("notes", "Some **bold** words " + {MARKUP!r})
        log_artifact("printed", "macro avg       0.25\\nweighted avg    0.50")
        log_artifact("errors", [{{"row": number, "text": {MARKUP!r}}} for number in range(120)])
        if params["figures"]:
            import plotly.graph_objects
            from matplotlib.figure import Figure

            log_artifact("confusion", Figure().subplots().imshow([[9, 1], [2, 8]]))
            bars = plotly.graph_objects.Bar(y=[1, 3, 2], name="</script>")
            log_artifact("bars", plotly.graph_objects.Figure(bars))

    report()
"""


@pytest.fixture(scope="module")
def finished(rayflow):
    rayflow.write("experiments.py", DAGS)
    rayflow.await_dag("tuning")

    def finished(dag_id, **body):
        run = rayflow.trigger(dag_id, **body)
        assert run.wait() == "success"
        return run

    return finished


def address(run, task_id):
    return f"/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task_id}"


@pytest.mark.slow
def test_the_best_index_is_a_click_away_and_two_runs_differ_in_params_and_code(rayflow, finished, page):
    first = finished("tuning", tags=["baseline"])
    page.goto(address(first, "fit"))
    expect(page.locator("#best tr")).to_have_text(re.compile(r"Lowest loss\s*0.2\s*fit \[1\]\s*lr\s*0.1"))
    page.locator("#best .name a").click()
    expect(page.locator("#params")).to_contain_text(MARKUP)

    rayflow.write("experiments.py", DAGS.replace("First edition", "Second edition"))
    eventually(lambda: "Second edition" in rayflow.get("/dagSources/tuning")["content"])
    finished("tuning", conf={"depth": 2})
    page.goto("/dags/tuning?tab=compare")
    expect(page.locator("#curves .curve")).to_have_count(6)
    for number in (1, 4):
        page.get_by_label(f"Tick row {number}").click()
        expect(page.get_by_label(f"Tick row {number}")).to_be_checked()
    expect(page.locator("#curves .curve")).to_have_count(2)
    page.get_by_role("link", name="Show differences").click()
    expect(page.locator("#params tr")).to_have_text(["depth12"])
    expect(page.locator(".diff .taken")).to_contain_text("First edition")
    expect(page.locator(".diff .added")).to_contain_text("Second edition")
    page.get_by_role("link", name="baseline").click()
    expect(page.locator("#trials tbody tr")).to_have_count(3)
    expect(page.locator(".injected")).to_have_count(0)


@pytest.mark.slow
def test_sorting_filtering_and_plots_cover_all_the_rows_of_a_wide_sweep(rayflow, finished, page):
    run, database = rayflow.trigger("wide"), Database(load_settings(rayflow.environ).database_url)
    curves = [
        {"loss": [5000 if (index, step) == (777, 13) else 1 + abs(index - 950) for step in range(40)]}
        for index in range(1000)
    ]
    add_trials(
        database,
        run,
        "search.fit",
        [({"size": index, "kind": "ab"[index % 2]}, one) for index, one in enumerate(curves)],
    )
    database.close()
    names = page.locator("#trials .name")
    page.goto(address(run, "search.fit") + "?tab=compare")
    expect(names.first).to_have_text("search.fit [950]")
    page.get_by_role("link", name="loss", exact=True).click()
    expect(names.first).to_have_text("search.fit [0]")
    page.get_by_role("searchbox").fill("size >= 996 and kind = b")
    expect(names).to_have_text(["search.fit [999]", "search.fit [997]"])
    page.get_by_role("searchbox").fill("sise > 1")
    expect(page.locator("#problem")).to_contain_text("Did you mean 'size'?")
    page.get_by_role("searchbox").fill("")
    expect(page.locator("#problem")).to_have_count(0)

    axis = page.locator('.brush[data-column="params.size"]').bounding_box()
    page.mouse.move(middle := axis["x"] + axis["width"] / 2, axis["y"] + axis["height"] / 2)
    page.mouse.down()
    page.mouse.move(middle, axis["y"] - 10)
    page.mouse.up()
    expect(page.locator("#count")).to_have_text(re.compile(r"(49|50)\d of 1,000 trials"))

    page.get_by_role("link", name="Metrics").click()
    expect(page.locator(".legend a")).to_have_text(["all 1,000", "index 950", "index 0"])
    expect(page.locator(".legend tbody tr:first-child td:last-child")).to_have_text("5,000")


@pytest.mark.slow
def test_children_are_shown_under_their_parent_and_one_that_failed_does_not_fail_the_run(finished, page):
    run = finished("family")
    page.goto(f"/dags/family/runs/{run.run_id}?tab=gantt")
    expect(page.locator(".gantt .name")).to_have_text(["search", re.compile("search.trial . 3"), "end"])
    expect(page.locator("#facts")).to_contain_text("1 failed, 2 success")
    expect(page.locator("#failure")).to_have_count(0)
    page.get_by_role("link", name="search", exact=True).click()
    page.get_by_role("link", name="Children 3").click()
    page.get_by_role("link", name="search.trial [0]").click()
    expect(page.locator("#failure")).to_contain_text("ZeroDivisionError")
    page.locator("#facts").get_by_role("link", name="search", exact=True).click()
    page.locator("#facts").get_by_role("link", name="search.trial").click()
    expect(page.locator("#best .name")).to_have_text("search.trial [2]")


@pytest.mark.slow
def test_each_index_of_a_parent_shows_the_best_of_its_own_children_and_compares_them(finished, page):
    page.goto(address(finished("families"), "search") + "/mapped/1?tab=children")
    best = r"Highest neg_mean_squared_error\s*-10\s*search.score \[\d\]\s*max_features\s*1\.0\s*$"
    expect(page.locator("#best tr")).to_have_text(re.compile(best))
    page.get_by_role("link", name="Compare all").click()
    expect(page.locator("#trials tbody td:nth-child(3)")).to_have_text(["search[1]"] * 2)

    page.goto("/dags/families?tab=compare")
    expect(page.locator("#trials th").nth(3)).to_have_text("Run")
    axes = page.locator(".brush").evaluate_all("all => all.map((one) => one.dataset.column)")
    assert axes == ["params.offset", "params.max_features", "metrics.neg_mean_squared_error"]


@pytest.mark.slow
def test_artifacts_are_shown_and_a_users_page_has_no_access_to_the_session(finished, page):
    page.goto(address(finished("reports"), "report") + "?tab=artifacts")
    refused = ",".join(["rejected"] * 4)
    expect(page.frame_locator("iframe").locator("#result")).to_have_text(refused)
    expect(page.locator(".prose strong")).to_have_text("bold")
    expect(page.locator(".prose pre")).to_contain_text("macro avg")
    expect(page.get_by_alt_text("drawing")).to_have_js_property("naturalWidth", 40)
    addresses = [page.locator(tag).get_attribute("src") for tag in ("iframe", ".artifacts img")]
    page.get_by_role("link", name="All 120 rows").click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".rows tbody tr").first).to_have_text(f"50{MARKUP}")
    expect(page.locator(".injected")).to_have_count(0)

    page.goto(addresses[0])
    expect(page.locator("#result")).to_have_text(refused)
    page.goto(addresses[1])
    expect(page.locator("#dot")).to_have_count(1)
    assert all(re.search("Content Security Policy|sandboxed", error) for error in page.errors), page.errors
    page.errors.clear()


@pytest.mark.slow
@needs("matplotlib", "plotly")
def test_figures_are_drawn_with_nothing_from_another_host(finished, page):
    page.goto(address(finished("reports", conf={"figures": True}), "report") + "?tab=artifacts&artifact=bars")
    expect(page.frame_locator("iframe").locator(".bars .point")).to_have_count(3)
    page.goto(page.url.replace("=bars", "=confusion"))
    expect(page.get_by_alt_text("confusion")).not_to_have_js_property("naturalWidth", 0)
