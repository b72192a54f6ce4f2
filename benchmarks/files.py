"""Passing a folder from a task on one Ray node to a task on another, against plain copies of it."""

import os
import shutil
import statistics
import subprocess
import time

from benchmarks import report
from tests.deployment import Deployment
from tests.ray_cluster import RayCluster

LARGE_FILES, SMALL_FILES, SMALL_BYTES = 4, 1000, 4096
DAG = """
import os, shutil, time
from pathlib import Path
from rayflow import DAG, task

@task(label_selector={{"side": "writer"}})
def write():
    shutil.copytree({source!r}, "model")
    return Path("model"), time.time()

@task(label_selector={{"side": "reader"}})
def read(written):
    folder, returned_at = written
    return [time.time() - returned_at, sum(path.stat().st_size for path in folder.iterdir())]

with DAG("pass_folder"):
    read(write())
"""


def make_folder(folder, megabytes):
    """Like a model: a few large files and many small ones. Return its size."""
    folder.mkdir(parents=True)
    for number in range(SMALL_FILES):
        (folder / f"small-{number}").write_bytes(os.urandom(SMALL_BYTES))
    for number in range(LARGE_FILES):
        with (folder / f"large-{number}").open("wb") as file:
            for _ in range(megabytes // LARGE_FILES):
                file.write(os.urandom(10**6))
    return sum(path.stat().st_size for path in folder.iterdir())


def timed(*commands):
    os.sync()
    started = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True)
    return time.perf_counter() - started


def run(folder, postgres, repeats, megabytes):
    source, there, back = folder / "source", folder / "there", folder / "back"
    size = make_folder(source, megabytes)
    passes, copies, synced_copies, peaks = [], [], [], []
    with RayCluster() as cluster:
        for side in ("writer", "reader"):
            cluster.add_node(num_cpus=1, labels={"side": side})
        site = Deployment(folder, ray__address=cluster.address, database__sql_alchemy_conn=postgres.new_database())
        site.environ |= cluster.environ
        site.write("pass_folder.py", DAG.format(source=str(source)))
        with site:
            site.unpause("pass_folder")
            # The first round starts the workers, and is not counted.
            for _ in range(repeats + 1):
                os.sync()
                passed = site.trigger("pass_folder")
                assert passed.wait() == "success" and passed.value("read")[1] == size
                passes.append(passed.value("read")[0])
                peaks += [passed.attempts(name)[0]["peak_memory"] for name in ("write", "read")]
                copies.append(timed(["cp", "-r", source, there]))
                shutil.rmtree(there)
                synced_copies.append(timed(["cp", "-r", source, there], ["sync"], ["cp", "-r", there, back]))
                for copy in (there, back, site.home / "storage/values"):
                    shutil.rmtree(copy)
    copy = statistics.median(copies[1:])
    report.heading(f"A folder of {size / 10**6:,.0f} MB in {LARGE_FILES + SMALL_FILES:,} files", "Time", "Ratio")
    for name, times in {
        "`cp -r`": copies,
        "`cp -r` to storage, `sync`, and `cp -r` from there": synced_copies,
        f"From a task's return to the start of its reader on another node, in {max(peaks) >> 20} MiB": passes,
    }.items():
        seconds = statistics.median(times[1:])
        report.row(name, report.duration(seconds), f"{seconds / copy:.2f}")
