"""Times many deferred waits through the REST API, on Postgres with fsync on, and weighs the triggerer."""

import statistics
import time
from datetime import UTC, datetime

import psutil

from tests.deployment import Deployment, eventually

DAGS = """
from rayflow import DAG, DateTimeSensor, task

with DAG("waits"):
    moments = task(lambda params: [params["moment"]] * params["count"], task_id="moments")()
    DateTimeSensor.partial(task_id="wait", deferrable=True).expand(target_time=moments)
"""
IDLE_SECONDS = 5
# Every wait must be deferred before their common moment, and each deferral takes a fork.
SECONDS_TO_DEFER = 150


def weigh(rayflow):
    """The memory of the triggerer's processes, and their share of a core while nothing happens."""
    supervisor = psutil.Process(rayflow.pid("triggerer"))
    family = [supervisor, *supervisor.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(IDLE_SECONDS)
    busy = sum(sum(process.cpu_times()[:2]) for process in family) - before
    memory = " + ".join(f"{process.memory_info().rss / 2**20:.0f}" for process in family)
    return f"{memory} MiB, {busy / IDLE_SECONDS:.1%} of a core"


def start(rayflow, count, seconds):
    moment = time.time() + seconds
    return rayflow.trigger(
        "waits", conf={"count": count, "moment": datetime.fromtimestamp(moment, UTC).isoformat()}
    ), moment


def seconds_to_finish(run, moment):
    assert run.wait() == "success"
    return time.time() - moment


def measure(rayflow, count, seconds):
    rayflow.unpause("waits")
    eventually(lambda: rayflow.get("/monitor/health")["triggerer"]["status"])
    print(f"With no waits: {weigh(rayflow)}")
    one = statistics.median(seconds_to_finish(*start(rayflow, 1, 1.5)) for _ in range(5))
    print(f"One wait, from its moment to the end of its run: {one * 1000:.0f} ms")
    run, moment = start(rayflow, count, seconds)
    eventually(lambda: run.get("/taskInstances", state="deferred", limit=1)["total_entries"] == count, seconds)
    print(f"From the trigger until {count:,} are deferred: {time.time() - moment + seconds:.1f} s")
    time.sleep(max(moment - time.time() - IDLE_SECONDS - 1, 0))
    print(f"While they wait: {weigh(rayflow)}")
    print(f"From their moment to the end of the run: {seconds_to_finish(run, moment):.1f} s")


def run(folder, postgres):
    with Deployment(folder, database__sql_alchemy_conn=postgres.new_database()) as rayflow:
        rayflow.write("waits.py", DAGS)
        print()
        measure(rayflow, count=10_000, seconds=SECONDS_TO_DEFER)
