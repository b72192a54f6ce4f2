"""Neighbours that keep the scheduler busy."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg2

from benchmarks import dags, report
from benchmarks.neighbours.neighbour import Neighbour
from tests.deployment import eventually

BESIDE_SECONDS = 10
SLEEP = "import time\nnap = task(lambda seconds: time.sleep(seconds), task_id='nap', {options})\n"


def deploy(site, dag_id, body, options=""):
    site.write(f"{dag_id}.py", "from datetime import *\n" + dags.source(dag_id, body, options))
    site.unpause(dag_id)


def count_runs(site, dag_id, state):
    return site.get(f"/dags/{dag_id}/dagRuns", state=state, limit=1)["total_entries"]


def count_instances(run, state):
    return run.get("/taskInstances", state=state, limit=1)["total_entries"]


def waiting_map(site, size):
    """A run whose mapped instances all wait for a pool that does not exist."""
    deploy(site, "waiting", dags.wide_map(size, "pool='missing'")[0])
    run = site.trigger("waiting")
    eventually(lambda: count_instances(run, "scheduled") == size)
    return run


def idle(site, seconds):
    time.sleep(seconds)


def clear_map(site, size):
    ran = dags.Timed(site, "map", dags.wide_map(size)).once()
    (run,) = site.runs("map")
    body, began = {"dag_run_id": run.run_id, "dry_run": False, "only_failed": False}, time.perf_counter()
    cleared = site.http.post("/dags/map/clearTaskInstances", json=body).raise_for_status()
    answered = time.perf_counter()
    eventually(lambda: run.get("/taskInstances/increment/0")["try_number"] == 2)
    seconds = time.perf_counter() - began
    assert (run.wait(), len(cleared.json()["task_instances"])) == ("success", size + 2)
    assert (run.value("last"), run.instance("last")["try_number"]) == (dags.wide_map(size)[1], 2)
    assert seconds < ran
    return (
        f"The run took {report.duration(ran)}. The clear was answered in {report.duration(answered - began)}, "
        f"and the map ran again after {report.duration(seconds)}."
    )


def hold_lock(site, seconds):
    deploy(site, "locked", SLEEP.format(options="") + "nap.expand(seconds=[0.05] * 100)")
    run = site.trigger("locked")
    eventually(lambda: count_instances(run, "success"))
    with closing(psycopg2.connect(site.environ["RAYFLOW__DATABASE__SQL_ALCHEMY_CONN"])) as frozen:
        frozen.cursor().execute("SELECT id FROM dag_run WHERE dag_id = 'locked' FOR UPDATE")
        time.sleep(seconds)
        assert count_instances(run, "success") < 100
    assert (run.wait(), {one["try_number"] for one in run.instances()}) == ("success", {1})


def catch_up(site, days):
    start = repr(datetime.now() - timedelta(days)).removeprefix("datetime.")
    deploy(site, "minutes", dags.chain(3)[0], f"schedule='* * * * *', start_date={start}, catchup=True")
    time.sleep(BESIDE_SECONDS)
    done = count_runs(site, "minutes", "success")
    assert done
    return f"{done:,} of its runs ended meanwhile."


def sleep_everywhere(site, size):
    deploy(site, "naps", SLEEP.format(options="priority_weight=100") + f"nap.expand(seconds=[600] * {size})")
    run = site.trigger("naps")
    eventually(lambda: count_instances(run, "running") >= 32, 180)
    time.sleep(3)
    site.call("PATCH", run.path, {"state": "failed"})
    assert run.wait() == "failed"


def backfill_and_cancel(site, size):
    deploy(site, "old", dags.chain(3)[0], "schedule='* * * * *', start_date=datetime(2100, 1, 1)")
    start = datetime(2020, 1, 1, tzinfo=UTC)
    dates = {"from_date": start.isoformat(), "to_date": (start + timedelta(minutes=size - 1)).isoformat()}
    path = f"/backfills/{site.call('POST', '/backfills', {'dag_id': 'old', **dates})['id']}"
    eventually(lambda: count_runs(site, "old", "success") > 100)
    site.call("PUT", f"{path}/cancel")
    eventually(lambda: not site.is_busy("old"))
    assert count_runs(site, "old", "success") + count_runs(site, "old", "failed") == size
    site.call("DELETE", "/dags/old")


def stop_and_resume(site, size):
    run = waiting_map(site, size)
    site.call("PATCH", run.path, {"state": "failed"})
    assert count_instances(run, "skipped") == size + 1
    site.call("POST", f"{run.path}/clear", {"dry_run": False, "only_failed": True})
    eventually(lambda: count_instances(run, "scheduled") == size)


def keep_asking(site, size):
    run, end = waiting_map(site, size), time.monotonic() + BESIDE_SECONDS

    def ask(index):
        while time.monotonic() < end:
            assert run.get(f"/taskInstances/increment/{index}/dependencies")["dependencies"]
            assert site.get("/cluster")
            site.call("PATCH", run.path, {"note": f"Asked about {index}"})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ask, (0, size - 1)))


def start_at_once(site, size):
    site.write("many.py", dags.source("many", dags.chain(3)[0], f"max_active_runs={size}"))
    site.await_dag("many")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: site.trigger("many"), range(size)))
    site.unpause("many")
    eventually(lambda: count_runs(site, "many", "success") == size, 600)


def queue_for_gpus(site, size):
    """Twenty sizes at ten priorities make 200 scheduling classes, which preempt each other as they come."""
    site.call("PUT", "/teams/owner", {"gpus": 1})
    sizes = "for n in range(1, 21): nap.override(task_id=f'nap{n}', num_gpus=n / 20)(600)"
    deploy(site, "queue", SLEEP.format(options="preemptible=True") + sizes, f"max_active_runs={size}")
    runs = [site.trigger("queue", priority=number % 10) for number in range(size)]
    eventually(lambda: count_instances(runs[9], "running"), 180)
    time.sleep(BESIDE_SECONDS)
    assert count_instances(runs[-2], "scheduled") == 20


NEIGHBOURS = [
    Neighbour("Does nothing for {} s", idle, (BESIDE_SECONDS,)),
    Neighbour("Runs and clears a map of {:,}", clear_map, (100_000,)),
    Neighbour("Holds a lock on a run's row for {} s", hold_lock, (3, 30)),
    Neighbour("Catches up on {:,} days of minutes", catch_up, (365, 3650)),
    Neighbour("Has {:,} tasks sleep, at a high priority", sleep_everywhere, (100, 1000)),
    Neighbour("Backfills {:,} dates, cancels, and deletes the DAG", backfill_and_cancel, (10_000, 100_000)),
    Neighbour("Stops and resumes a waiting map of {:,}", stop_and_resume, (10_000, 100_000)),
    Neighbour("Keeps asking about a waiting map of {:,}", keep_asking, (10_000, 100_000)),
    Neighbour("Starts {:,} runs at once", start_at_once, (1000, 10_000)),
    Neighbour("Queues {:,} runs of 20 tasks for 2 GPUs", queue_for_gpus, (100, 1000), {"ray__num_gpus": 2}),
]
