"""Times a small run once a second, and the health check beside it, until standard input closes.

It is a program of its own, so that a neighbour's client cannot hold it up.
"""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

DAG_ID, LENGTH = "canary", 3
HEALTH_SECONDS = 0.2


def time_run(http):
    started = time.perf_counter()
    created = http.post(f"/dags/{DAG_ID}/dagRuns", json={"logical_date": None}).raise_for_status().json()
    path = f"/dags/{DAG_ID}/dagRuns/{created['dag_run_id']}"
    http.get(f"{path}/wait", params={"interval": 60}).raise_for_status()
    seconds = time.perf_counter() - started
    last = http.get(f"{path}/taskInstances/last/xcomEntries/return_value")
    assert last.json().get("value") == LENGTH, f"{last.text}\n{http.get(f'{path}/taskInstances').text}"
    return seconds


def time_health(http, done):
    times = []
    while not (times and done.wait(HEALTH_SECONDS)):
        started = time.perf_counter()
        http.get("/monitor/health").raise_for_status()
        times.append(time.perf_counter() - started)
    return times


def main(url):
    headers = {"Authorization": os.environ["CANARY_AUTHORIZATION"]}
    http = httpx.Client(base_url=f"{url}/api/v2", headers=headers, trust_env=False, timeout=600)
    done = threading.Event()
    with ThreadPoolExecutor(64) as pool:
        pool.submit(sys.stdin.read).add_done_callback(lambda _: done.set())
        health, runs = pool.submit(time_health, http, done), [pool.submit(time_run, http)]
        print("started", flush=True)
        while not done.wait(1):
            runs.append(pool.submit(time_run, http))
        print(json.dumps({"runs": [run.result() for run in runs], "health": health.result()}))


if __name__ == "__main__":
    main(sys.argv[1])
