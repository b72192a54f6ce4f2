"""Neighbours that share a node's memory, disk and workers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.neighbours.neighbour import Neighbour
from tests.deployment import eventually
from tests.memory import threshold_leaving
from tests.projects import Project

MIB = 2**20
RUNS = 100
HEAD = "import asyncio, json, os, sys, time\nfrom pathlib import Path\nfrom rayflow import *\n"

LEAKING = """
FLAGS = Path({flags!r})

@task
def leaker():
    (FLAGS / "leaker").touch()
    while len(list(FLAGS.iterdir())) < 5:
        time.sleep(0.05)
    ballast = []
    while len(ballast) < 400:
        ballast.append(b"x" * 10 * 2**20)
        time.sleep(10 / {speed})

@task
def small(number):
    while not (FLAGS / "leaker").exists():
        time.sleep(0.05)
    ballast = b"x" * 88 * 2**20
    (FLAGS / str(number)).touch()
    while not (FLAGS / "done").exists():
        time.sleep(0.05)

with DAG("leaking"):
    leaker(), small.expand(number=range(4))
"""


def leak(site, speed):
    (flags := site.folder / "flags").mkdir()
    run = start(site, "leaking", LEAKING.format(flags=str(flags), speed=speed))
    eventually(lambda: run.instance("leaker")["state"] in ("failed", "success"), 120)
    (flags / "done").touch()
    run.wait()
    assert run.instance("leaker")["cause"] == "out_of_memory"
    assert [[one["state"] for one in run.attempts("small", index)] for index in range(4)] == [["success"]] * 4
    return "The four small tasks beside it ran once."


GENERATED = """
def make(name, step):
    @task
    def add(number):
        return number + step

    with DAG(name, is_paused_upon_creation=False) as made:
        add.override(task_id="last")(add(add(0)))
    return made

for step in {steps}:
    globals()[f"made_{{step}}"] = make(f"made_{{step}}", step)
"""


def generate(site, count, steps):
    started = time.perf_counter()
    site.write("generated.py", HEAD + GENERATED.format(steps=steps))
    eventually(lambda: site.get("/dags", limit=1)["total_entries"] > count, 300)
    stored = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda step: site.trigger(f"made_{step}"), range(0, count, count // RUNS)))
    assert [run.wait() for run in runs] == ["success"] * RUNS
    ran = time.perf_counter()
    assert [run.value("last") for run in runs] == [3 * step for step in range(0, count, count // RUNS)]
    return f"Stored in {report.duration(stored - started)}. {RUNS} runs took {report.duration(ran - stored)}."


def generate_in_a_loop(site, count):
    return generate(site, count, f"range({count})")


def generate_from_a_config(site, count):
    site.write("steps.json", json.dumps(list(range(count))))
    return generate(site, count, "json.loads((Path(__file__).parent / 'steps.json').read_text())")


SCHEDULED = """
from datetime import datetime

@task
def work(number):
    {body}
    return number

for number in range({count}):
    with DAG(f"made_{{number}}", schedule="@once", start_date=datetime(2026, 1, 1), is_paused_upon_creation=False):
        work(work(work(number)))
"""


def schedule_together(site, count, body="pass"):
    """A backlog this long outlasts the watch, which ends 20 s after the last DAG is stored."""
    site.write("scheduled.py", HEAD + SCHEDULED.format(count=count, body=body))
    eventually(lambda: site.get("/dags", limit=1)["total_entries"] > count, 300)
    time.sleep(20)
    runs = site.get("/dags/~/dagRuns", state="success", run_type="scheduled", limit=1)["total_entries"]
    return f"{runs:,} of its runs ended meanwhile."


def sleep_together(site, count):
    return schedule_together(site, count, "time.sleep(60)")


PRINTING = """
@task
def chatty():
    for _ in range({mib}):
        os.write(1, (b"x" * 127 + b"\\n") * 8192)
        time.sleep(0.002)
    print("the last line")
    return os.fstat(1).st_blocks * 512

with DAG("printing"):
    chatty()
"""


def print_much(site, mib):
    run = start(site, "printing", PRINTING.format(mib=mib))
    assert run.wait() == "success"
    log = max(Path(site.home, "storage/logs").rglob("*.log"), key=lambda file: file.stat().st_size)
    assert log.stat().st_size < 101 * MIB and log.read_bytes().endswith(b"the last line\n")
    assert run.value("chatty") < 300 * MIB
    return f"Its output took {run.value('chatty') / MIB:.0f} MiB of the node's disk."


SUBMITTING = """
    with DAG("large") as made:
        task(lambda: len(os.listdir("data")), task_id="count")()
    show(count=Client().submit(made).result("count"))
"""


def submit_a_project(site, count):
    project = Project(site.folder / "project", {f"data/{n}.txt": f"{n:8}" * 1500 for n in range(count)})
    assert project.script(site, "    import os" + SUBMITTING) == {"count": count}


def leak_while_parsed(site, count):
    for number in range(count):
        site.write(f"leaky_{number}.py", f"{HEAD}DAG\nballast = [b'x' * 2**20 for _ in range(1500)]\ntime.sleep(600)")
    eventually(lambda: site.get("/importErrors")["total_entries"] == count)
    assert all("memory" in one["stack_trace"] for one in site.get("/importErrors")["import_errors"])


def start(site, dag_id, source):
    site.write(f"{dag_id}.py", HEAD + source)
    site.unpause(dag_id)
    return site.trigger(dag_id)


NEIGHBOURS = [
    Neighbour("Leaks {:,} MiB a second in one task", leak, (200, 2000), environ=lambda: threshold_leaving(3000 * MIB)),
    Neighbour("Generates {:,} DAGs in a loop", generate_in_a_loop, (1000, 10_000)),
    Neighbour("Generates {:,} DAGs from a config file", generate_from_a_config, (1000, 10_000)),
    Neighbour("Schedules {:,} DAGs of one file for the same moment", schedule_together, (1000, 10_000)),
    Neighbour("Has {:,} DAGs of one file sleep", sleep_together, (100, 1000)),
    Neighbour("Prints {:,} MiB in one task", print_much, (300, 3000)),
    Neighbour("Submits a project of {:,} files of 12 kB", submit_a_project, (1900, 19_000)),
    Neighbour(
        "Saves {} files that leak as they are parsed", leak_while_parsed, (2,), {"dag_processor__max_parse_mib": 500}
    ),
]
