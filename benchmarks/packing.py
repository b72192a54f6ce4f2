"""Offers a trace's tasks to the scheduler's placement, one at a time, and says what part of the GPUs they got.

The tasks are shuffled, and copies are added or tasks dropped until they ask for 130% of the GPUs. None ever ends, and
one that fits nowhere is dropped.
"""

import argparse
import itertools
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.gpu_trace import TraceError, read_nodes, read_pods
from rayflow.core.cluster.placement import Placement
from rayflow.model.protocol.cluster import ACCELERATOR_LABEL, SchedulingClass, WorkerReady

DEMAND = 1.3
EXECUTOR = "RayExecutor"
# The scheduler gets the list of nodes every second.
DECISIONS_PER_LISTING = 100


class Result(NamedTuple):
    percentage: float
    # The CPU time of each decision, by whether the task was placed.
    placed: list[float]
    refused: list[float]


def arrivals(requests, gpus, seed):
    chance = random.Random(seed)
    offered = chance.sample(requests, len(requests))
    asked = sum(request.num_gpus for request in offered)
    while asked < DEMAND * gpus:
        offered.append(chance.choice(requests))
        asked += offered[-1].num_gpus
    while asked > DEMAND * gpus:
        asked -= offered.pop().num_gpus
    return offered


def pack(nodes, requests, seed):
    gpus = sum(node.gpus for node in nodes)
    placement = Placement(map(str, itertools.count()))
    workers, placed, refused = [], [], []
    for number, request in enumerate(arrivals(requests, gpus, seed)):
        if number % DECISIONS_PER_LISTING == 0:
            placement.set_nodes(EXECUTOR, nodes)
        began = time.thread_time()
        started = placement.plan([(SchedulingClass(EXECUTOR, request), 1)], 0).start
        (placed if started else refused).append(time.thread_time() - began)
        for worker in started:
            worker.ready = WorkerReady()
        workers += started
    return Result(100 * allocated_gpus(nodes, workers) / gpus, placed, refused)


def allocated_gpus(nodes, workers):
    """Add up what the workers asked for, apart from the scheduler's own count, and fail if any is wrongly placed."""
    by_id = {node.id: node for node in nodes}
    left = Counter()
    for node in nodes:
        left.update({(node.id, "CPU"): round(node.cpus * 1000), (node.id, "memory"): node.resources.get("memory", 0)})
        left.update({(node.id, f"GPU {device}"): 1000 for device in range(node.gpus)})
    for worker in workers:
        request, node = worker.sched_class.request, by_id[worker.node_id]
        share = round(min(request.num_gpus, 1) * 1000)
        if share * len(set(worker.devices)) != round(request.num_gpus * 1000) or not _accepts(request, node):
            raise AssertionError(f"A task that asks for {request} got the GPUs {worker.devices} of {node.id}.")
        left.subtract({(node.id, "CPU"): round(request.num_cpus * 1000), (node.id, "memory"): request.memory})
        left.subtract({(node.id, f"GPU {device}"): share for device in worker.devices})
    for (node_id, resource), amount in left.items():
        if amount < 0:
            raise AssertionError(f"{resource} of {node_id} is overdrawn.")
    return sum(worker.sched_class.request.num_gpus for worker in workers)


def _accepts(request, node):
    listed = dict(request.label_selector).get(ACCELERATOR_LABEL)
    accepted = listed.removeprefix("in(").removesuffix(")").split(",") if listed else request.accelerator_types
    return not accepted or node.labels.get(ACCELERATOR_LABEL) in accepted


def _show_times(name, seconds):
    if seconds:
        ordered = sorted(seconds)
        figures = statistics.fmean(ordered), ordered[len(ordered) * 99 // 100], ordered[len(ordered) * 999 // 1000]
        report.row(name, f"{len(ordered):,}", *map(report.duration, figures))


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packing", description=__doc__)
    parser.add_argument("nodes", type=Path, metavar="NODES.csv")
    parser.add_argument("pods", type=Path, metavar="PODS.csv")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="run the seeds 1 to N (default: 5)")
    options = parser.parse_args(arguments)
    try:
        nodes, requests = read_nodes(options.nodes), [pod.request for pod in read_pods(options.pods)]
    except TraceError as error:
        parser.error(str(error))
    if options.seeds < 1:
        parser.error("--seeds must be 1 or more.")
    if not any(node.gpus for node in nodes):
        parser.error(f"No node in {options.nodes} has a GPU.")
    if not any(request.num_gpus for request in requests):
        parser.error(f"No task in {options.pods} asks for a GPU.")

    report.heading("Seed", "GPUs allocated")
    results = []
    for seed in range(1, options.seeds + 1):
        results.append(pack(nodes, requests, seed))
        report.row(str(seed), f"{results[-1].percentage:.2f}%")
    report.heading(f"A decision on {len(nodes):,} nodes", "Count", "Mean", "99th percentile", "99.9th")
    _show_times("Placed", [seconds for result in results for seconds in result.placed])
    _show_times("Refused", [seconds for result in results for seconds in result.refused])
    print(f"\nMean percentage of GPUs allocated: {statistics.fmean(result.percentage for result in results):.2f}")


if __name__ == "__main__":
    main()
