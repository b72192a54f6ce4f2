"""Every route that reads, the pages, the commands and the Python client, on the large database that `flat` builds."""

import itertools
import statistics
import sys
from functools import partial

import numpy

from benchmarks import report
from rayflow import DAG, Client, task

SLOWEST, ARRAY_BYTES = 3, 500_000_000
NAMES = {
    "dag_id": "history",
    "dag_run_id": "old_77",
    "task_id": "increment",
    "map_index": 5,
    "try_number": 1,
    "version_number": 1,
    "event_log_id": 1,
    "pool_name": "closed",
    "xcom_key": "return_value",
    "section": "core",
    "option": "executor",
}
RUN = "/dags/history/runs/old_77"
PAGES = (
    *("/dags", "/dags?tab=failed", "/cluster", "/assets", "/approvals", "/pools", "/variables", "/connections"),
    *(f"/dags/history{tab}" for tab in ("", "?tab=graph", "?tab=runs", "?tab=code", "?tab=backfills")),
    *(f"{RUN}{rest}" for rest in ("", "?tab=gantt", "?tab=tasks", "/tasks/increment", "/tasks/increment/mapped/5")),
    *("/audit", "/dags/huge", "/dags/blocked"),
)
COMMANDS = (
    *("dags list", "dags list-import-errors", "dags details history", "dags show history", "dags list-runs"),
    *("dags list-runs history", "dags state history old_77", "dags next-execution many_7", "dags trigger history"),
    *("dags pause many_7", "tasks list history", "tasks states-for-dag-run history old_77"),
    *("tasks state history last old_77", "tasks logs history last old_77", "tasks why history last old_77"),
    *("tasks clear history --run-id old_77 --yes", "tasks mark history last old_78 failed --yes", "backfill list"),
    *("pools list", "variables list", "connections list", "assets list", "approvals list", "bundles list"),
    *("users list", "usage", "audit", "config list"),
)


def routes(site):
    """Each GET route that answers for `NAMES`, and again across all DAGs where it takes ~."""
    for path, methods in site.http.get(f"{site.url}/openapi.json").json()["paths"].items():
        if "get" in methods and path.startswith("/api/v2") and not path.endswith(("/changes", "/wait")):
            for names in (NAMES, NAMES | {"dag_id": "~", "dag_run_id": "~"}):
                try:
                    url = site.url + path.format_map(names)
                except KeyError:
                    continue
                if site.http.get(url).is_success:
                    yield url


def show(kind, actions, repeats):
    times = sorted(((report.seconds_for(action, repeats), name) for name, action in actions.items()), reverse=True)
    slowest = "; ".join(f"`{name}` {report.duration(seconds)}" for seconds, name in times[:SLOWEST])
    report.row(f"{len(times)} {kind}", report.duration(statistics.median(seconds for seconds, _ in times)), slowest)


def run(site):
    def get(url):
        site.http.get(url).raise_for_status()

    report.heading("On that database", "Median", "The slowest")
    show("routes", {url.removeprefix(f"{site.url}/api/v2"): partial(get, url) for url in routes(site)}, 3)
    show("pages", {path: partial(get, site.url + path) for path in PAGES}, 3)
    program = [sys.executable, "-m", "rayflow"]
    show("commands", {line: partial(report.succeed, program + line.split(), site.environ) for line in COMMANDS}, 1)

    client, numbers = Client(site.url, token=site.http.headers["Authorization"].split()[1]), itertools.count()

    def submit(size):
        with DAG(f"submitted_{next(numbers)}") as made:
            task(lambda: numpy.ones(size, "u1"), task_id="make")()
        assert client.submit(made).result("make").size == size

    report.heading("From `submit` to `result`, for a new DAG", "")
    report.row("A small value", report.duration(report.seconds_for(partial(submit, 1), 7)))
    report.row(
        f"An array of {ARRAY_BYTES // 10**6} MB", report.duration(report.seconds_for(partial(submit, ARRAY_BYTES)))
    )
