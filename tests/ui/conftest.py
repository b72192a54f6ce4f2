import os
import re

import pytest
from playwright.sync_api import expect

from tests.browser import CHROMIUM, NO_CHROMIUM, chromium, log_in
from tests.deployment import Deployment

DAGS = """
import pathlib, time
from datetime import datetime, timedelta
from rayflow import *

MARKUP = "<img src=x class=injected>"

with DAG("shop", is_paused_upon_creation=False, doc_md=MARKUP + " **bold**", params={
    "size": Param(1, type="integer"), "dataset": Param("ab", type="string", minLength=2),
    "colour": Param("red", enum=["red", "blue"]), "gate": "", "needs": "",
}):
    @task
    def work(params):
        print("first line", MARKUP)
        while params["gate"] and not pathlib.Path(params["gate"]).exists():
            time.sleep(0.02)
        if params["needs"]:
            pathlib.Path(params["needs"]).read_text()
        print("filler\\n" * 30_000, "last line", MARKUP)
        return [params["size"], params["colour"], MARKUP]

    @task
    def each(item, ti):
        log_metric("loss", 1.5)
        print("item", item)
        return ti.log_url

    with TaskGroup("group"):
        mapped = each.expand(item=[1, 2])
    work() >> mapped >> EmptyOperator(task_id="end", outlets=[Asset("stock")])

with DAG("nightly", schedule="@daily", start_date=datetime(2020, 1, 1), end_date=datetime(2020, 1, 3), catchup=True):
    EmptyOperator(task_id="only")

with DAG("form", is_paused_upon_creation=False, params={
    "unset": Param(None, type=["array", "null"], examples=["a", "b"]),
    "none": Param([], type=["array", "null"], examples=["a", "b"]),
    "ordered": Param(["b", "a"], type="array", examples=["a", "b"]),
    "blank": Param("", type=["string", "null"]),
}):
    EmptyOperator(task_id="only")

with DAG("late", is_paused_upon_creation=False, dagrun_timeout=timedelta(seconds=0.5)):
    ApprovalOperator(task_id="never", subject="Unanswered")

with DAG("ask_twice", is_paused_upon_creation=False):
    form = {"code": Param(type="string", format="password"), "api_token": "kept"}
    ApprovalOperator.partial(task_id="approve", params=form).expand(subject=["One", "Two"])

with DAG("gpus", is_paused_upon_creation=False):
    task(lambda: time.sleep(600), task_id="half", num_gpus=0.5, priority_weight=2, preemptible=True)()
    task(lambda: None, task_id="wide", num_gpus=2, preemptible=True)()

with DAG("hollow"):
    pass

with DAG("ask", is_paused_upon_creation=False):
    ApprovalOperator(task_id="approve", subject="Ship it?", params={"comment": Param("", type="string")})
"""


@pytest.fixture(scope="module")
def rayflow(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("ui"), core__executor="LocalExecutor", ray__num_gpus=2)
    deployment.write("shop.py", DAGS)
    with deployment:
        deployment.await_dag("shop")
        yield deployment


@pytest.fixture(scope="module")
def session(rayflow):
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip(NO_CHROMIUM)
    expect.set_options(timeout=20_000)
    with chromium() as browser:
        context = browser.new_context(
            base_url=rayflow.url, viewport={"width": 1024, "height": 768}, timezone_id="Asia/Tokyo"
        )
        with context.new_page() as page:
            log_in(page)
        yield context


@pytest.fixture
def page(rayflow, session):
    """A test fails if its page logs an error or asks another host for anything."""
    with session.new_page() as page:
        page.errors = errors = []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: request.url.startswith(f"{rayflow.url}/") or errors.append(request.url))
        yield page
        session.clear_cookies(name=re.compile("rayflow_(clock|theme)"))
        assert errors == []
