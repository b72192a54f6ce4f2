"""Neighbours that keep the API server busy. They use the canary's own account, as in many installations."""

import asyncio
import json
import socket
import time
from collections import Counter
from contextlib import ExitStack

import httpx

from benchmarks.neighbours.neighbour import Neighbour

DAG_ID = "neighbour"
VALUE_BYTES = 50_000


def deploy(site, body, arguments=""):
    lines = "\n".join(f"    {line}" for line in body.strip().splitlines())
    site.write(f"{DAG_ID}.py", f"from rayflow import *\nwith DAG({DAG_ID!r}, {arguments}):\n{lines}\n")
    site.unpause(DAG_ID)


def run_once(site, body):
    deploy(site, body)
    run = site.trigger(DAG_ID)
    assert run.wait() == "success", run.get("/taskInstances", state="failed", limit=1)
    return run


def count_in_reply(site, path, wanted):
    """Of one byte, in a reply that may be too large to hold."""
    with site.http.stream("GET", path) as reply:
        return sum(piece.count(wanted) for piece in reply.raise_for_status().iter_bytes())


def at_once(site, count, method, path, content=None):
    """Send the same request many times, each on a connection of its own, and count the statuses."""
    url = httpx.URL(f"{site.url}{path}")
    head = f"{method} {path} HTTP/1.1\r\nHost: rayflow\r\nConnection: close\r\nContent-Length: {len(content or '')}\r\n"
    head += f"Authorization: {site.http.headers['Authorization']}\r\n\r\n"

    async def send():
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(head.encode())
        for start in range(0, len(content or ""), 2**18):
            writer.write(content[start : start + 2**18])
            await writer.drain()
        status = int((await reader.readline()).split()[1])
        while await reader.read(2**20):
            pass
        writer.close()
        return status

    async def send_all():
        return await asyncio.gather(*(send() for _ in range(count)))

    return Counter(asyncio.run(send_all()))


def remark_on(statuses, expected):
    assert statuses[expected], statuses
    assert statuses.keys() <= {expected, 429}, statuses
    return f"{statuses[429]:,} were told to try again." if statuses[429] else None


def metric_points(site, size):
    run = run_once(
        site, f"@task\ndef fit():\n    for step in range({size}):\n        log_metric('loss', step + 0.5)\nfit()"
    )
    # Each value has one, and nothing else does.
    assert count_in_reply(site, f"{run.path}/taskInstances/fit/metrics", b".") == size
    page = site.http.get(f"{site.url}/dags/{DAG_ID}/runs/{run.run_id}/tasks/fit", params={"tab": "metrics"})
    assert f"{size - 0.5:,.0f}" in page.text


def backtracking(site, size):
    deploy(site, "EmptyOperator(task_id='only')", "params={'name': Param('a', type='string', pattern='^(a+)+$')}")
    body = json.dumps({"conf": {"name": "a" * 48 + "!"}}).encode()
    return remark_on(at_once(site, size, "POST", f"/api/v2/dags/{DAG_ID}/dagRuns", body), 400)


def collected_values(site, size):
    body = f"""
@task
def make(number):
    return "#" * {VALUE_BYTES}
@task
def collect(texts):
    return sum(map(len, texts))
collect(make.expand(number=task(lambda: list(range({size})), task_id="numbers")()))"""
    run = run_once(site, body)
    assert run.value("collect") == size * VALUE_BYTES
    assert count_in_reply(site, f"{run.path}/taskInstances/make/values", b"#") == size * VALUE_BYTES


def many_keys(site, size):
    body = f"@task\ndef push(ti):\n    for key in range({size}):\n        ti.xcom_push(str(key), 'x' * 1000)\npush()"
    assert run_once(site, body).get("/taskInstances/push/xcomEntries")["total_entries"] == size


def heavy_lists(site, size):
    run = run_once(site, "task(lambda number: None, task_id='each').expand(number=list(range(1000)))")
    return remark_on(at_once(site, size, "GET", f"/api/v2{run.path}/taskInstances?limit=1000"), 200)


def long_polls(site, size):
    deploy(site, "BashOperator(task_id='sleep', bash_command='sleep 8')")
    return remark_on(at_once(site, size, "GET", f"/api/v2{site.trigger(DAG_ID).path}/wait?interval=0.01"), 200)


def large_bodies(site, size):
    body = json.dumps({"key": "large", "value": "x" * 16_000_000}).encode()
    site.call("POST", "/variables", {"key": "large", "value": ""})
    return remark_on(at_once(site, size, "PATCH", "/api/v2/variables/large", body), 200)


def unread_replies(site, size):
    run = run_once(site, "task(lambda: 'x' * 30_000_000, task_id='make')()")
    url, path = httpx.URL(site.url), f"/api/v2{run.path}/taskInstances/make/xcomEntries/return_value"
    request = f"GET {path} HTTP/1.1\r\nHost: rayflow\r\nAuthorization: {site.http.headers['Authorization']}\r\n\r\n"
    with ExitStack() as stack:
        readers = [stack.enter_context(socket.create_connection((url.host, url.port))) for _ in range(size)]
        for reader in readers:
            reader.sendall(request.encode())
        time.sleep(10)
        assert readers[0].recv(12) == b"HTTP/1.1 200"


def wrong_passwords(site, size):
    body = json.dumps({"username": "nobody", "password": "a guess"}).encode()
    return remark_on(at_once(site, size, "POST", "/auth/token", body), 401)


NEIGHBOURS = [
    Neighbour("Logs and reads {:,} metric points", metric_points, (1_000_000, 10_000_000)),
    Neighbour("Sends {} triggers that make a pattern backtrack", backtracking, (1, 10)),
    Neighbour("Collects and reads {:,} values of 50 kB", collected_values, (10_000, 100_000)),
    Neighbour("Pushes {:,} keys in one task", many_keys, (10_000, 100_000)),
    Neighbour("Lists 1,000 task instances {} times at once", heavy_lists, (20, 200)),
    Neighbour("Waits for a run in {:,} requests", long_polls, (500, 5000)),
    Neighbour("Sends {} bodies of 16 MB at once", large_bodies, (3, 30)),
    Neighbour("Leaves {} replies of 30 MB unread", unread_replies, (50, 500)),
    Neighbour("Sends {:,} wrong passwords at once", wrong_passwords, (200, 2000)),
]
