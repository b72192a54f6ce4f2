"""Whether one user's work delays a small run of another DAG, the health check, or fills a shared process."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import dags, report
from benchmarks.neighbours import canary, of_nodes, of_scheduler, of_server
from rayflow.standalone.supervisor import COMPONENTS
from tests.deployment import Deployment

NEIGHBOURS = [*of_scheduler.NEIGHBOURS, *of_server.NEIGHBOURS, *of_nodes.NEIGHBOURS]
CANARY_SECONDS, HEALTH_SECONDS, MEMORY_MIB = 2, 1, 500
# By their command lines.
OTHER_SHARED = {"node agent": "NodeAgent|node_agent", "gateway": "ray.gateway", "evaluator": "checks.sandbox"}


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def largest_shared_process(site, pids):
    """A component that has been replaced meanwhile is an error, since its peak would be lost."""
    peaks = {name: peak_mib(pid) for name, pid in pids.items()}
    for process in site.processes():
        for name, pattern in OTHER_SHARED.items():
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                if re.search(pattern, " ".join(process.cmdline())):
                    peaks[name] = max(peak_mib(process.pid), peaks.get(name, 0))
    return max(peaks.items(), key=lambda peak: peak[1])


def measure(site, neighbour, size):
    """Print one row, and return whether it is within the bounds."""
    dags.Timed(site, canary.DAG_ID, dags.chain(canary.LENGTH)).once()
    pids = {name: site.pid(name) for name in COMPONENTS}
    environ = os.environ | {"CANARY_AUTHORIZATION": site.http.headers["Authorization"]}
    command = [sys.executable, canary.__file__, site.url]
    with subprocess.Popen(command, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watching:
        watching.stdout.readline()
        started = time.perf_counter()
        remark = neighbour.act(site, size)
        seconds = time.perf_counter() - started
        times = json.loads(watching.communicate()[0])
    worst, health = max(times["runs"]), max(times["health"])
    name, mib = largest_shared_process(site, pids)
    is_within = worst < CANARY_SECONDS and health < HEALTH_SECONDS and mib <= MEMORY_MIB
    report.row(
        neighbour.title.format(size),
        *map(report.duration, (seconds, statistics.median(times["runs"]), worst, health)),
        f"{mib:.0f} MiB, {name}",
        " ".join(filter(None, (remark, None if is_within else "**Past a bound.**"))),
    )
    return is_within


def run(folder, postgres, executor, only):
    """Each neighbour gets an installation of its own. `only` is a pattern for the titles of those to run."""
    report.heading("One user", "For", "Canary", "Its worst", "Health's worst", "Largest shared process", "")
    cases = [(one, size) for one in NEIGHBOURS for size in one.sizes if re.search(only, one.title.format(size))]
    results = []
    for number, (neighbour, size) in enumerate(cases):
        settings = {"database__sql_alchemy_conn": postgres.new_database(), "core__executor": executor}
        site = Deployment(folder / str(number), **settings | neighbour.settings)
        site.environ |= neighbour.environ()
        with site:
            try:
                results.append(measure(site, neighbour, size))
            except Exception:
                traceback.print_exc()
                report.row(neighbour.title.format(size), "**Failed.**")
                results.append(False)
        # Some leave gigabytes.
        shutil.rmtree(site.folder)
    return all(results)
