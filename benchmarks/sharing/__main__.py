"""Replays a GPU trace's arrivals, split among four teams, under shares, fixed quotas and first come, first served."""

import argparse
import itertools
import math
import random
import statistics
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import gpu_trace, report
from benchmarks.sharing.replay import Job, Replay
from rayflow.model.teams import Quota, Team

TEAMS = ("a", "b", "c", "d")
# The trace's own cluster is all but idle, so it is cut to a size at which the tasks ask for at most this much of it.
LOAD = 0.9


class Policy(NamedTuple):
    title: str
    has_shares: bool = False
    has_ceilings: bool = False
    # The trace's classes of service whose tasks are preemptible. None for all.
    preemptible: tuple[str, ...] | None = ()
    # As in `Replay`.
    window: int | None = None


IN_ORDER = Policy("First come, first served", window=1)
WITH_PASSING = Policy("The same, but what fits may pass", window=sys.maxsize)
SHARES = Policy("Shares, every task with a checkpoint", has_shares=True, preemptible=None)
POLICIES = (
    IN_ORDER,
    WITH_PASSING,
    Policy("Fixed quotas", has_shares=True, has_ceilings=True),
    SHARES,
    Policy("Shares, only best-effort tasks with one", has_shares=True, preemptible=("BE",)),
)


class Result(NamedTuple):
    utilisation: float
    wait_within_share: float
    wait_of_all: float
    preemptions: float
    lost_gpu_hours: float


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", metavar="NODES.csv")
    parser.add_argument("pods", metavar="PODS.csv")
    parser.add_argument("--seeds", type=int, default=3, help="how many ways to split the tasks among the teams")
    parser.add_argument("--load", type=float, default=LOAD, help="the most that the tasks ask of the cluster's GPUs")
    options = parser.parse_args()
    try:
        nodes, pods = gpu_trace.read_nodes(options.nodes), gpu_trace.read_pods(options.pods)
    except gpu_trace.TraceError as error:
        parser.error(str(error))
    # One that never ran has no duration.
    if not (pods := [pod for pod in pods if None not in (pod.created_at, pod.scheduled_at, pod.deleted_at)]):
        parser.error(f"{options.pods} has no times. The default trace does.")
    arrivals = sorted(pod.created_at for pod in pods)
    # A few long tasks come months before the rest.
    window = arrivals[len(arrivals) // 100], arrivals[-1]
    demand = sum(_gpu_seconds(pod, [(pod.scheduled_at, pod.deleted_at)], window) for pod in pods) / (
        window[1] - window[0]
    )
    largest = max(nodes, key=lambda node: (node.gpus, node.cpus))
    cluster = [replace(largest, id=str(number)) for number in range(math.ceil(demand / options.load / largest.gpus))]
    gpus = len(cluster) * largest.gpus
    days = (window[1] - window[0]) / 86400
    print(f"{len(pods):,} tasks ask for {demand:.1f} of {gpus} GPUs on average, over {days:.0f} days.")
    report.heading("", "Utilisation", "Mean wait within a share", "Mean wait of all", "Preemptions", "Lost GPU-hours")
    results = {}
    with ProcessPoolExecutor() as pool:
        replays = [pool.map(partial(measure, one, cluster, pods, window), range(options.seeds)) for one in POLICIES]
    for policy, each in zip(POLICIES, replays, strict=True):
        results[policy] = mean = Result(*map(statistics.mean, zip(*each, strict=True)))
        waits = (f"{seconds / 60:,.1f} min" for seconds in (mean.wait_within_share, mean.wait_of_all))
        report.row(
            policy.title, f"{mean.utilisation:.1%}", *waits, f"{mean.preemptions:,.0f}", f"{mean.lost_gpu_hours:,.0f}"
        )
    for policy in (IN_ORDER, WITH_PASSING):
        shares, base = results[SHARES], results[policy]
        wait, use = shares.wait_within_share / base.wait_within_share, shares.utilisation / base.utilisation
        print(f"\nShares beside '{policy.title}': {wait:.2g}x the wait within a share, at {use:.3f}x the utilisation.")


def measure(policy, cluster, pods, window, seed):
    chooser, gpus = random.Random(seed), sum(node.gpus for node in cluster)
    share = gpus / len(TEAMS)
    quota = Quota(share, share if policy.has_ceilings else None)
    jobs = [
        Job(pod, chooser.choice(TEAMS), policy.preemptible is None or pod.qos in policy.preemptible) for pod in pods
    ]
    Replay(cluster, [Team(name, quota) for name in TEAMS if policy.has_shares], jobs, policy.window).run()
    useful = sum(_gpu_seconds(job.pod, job.useful, window) for job in jobs)
    return Result(
        useful / gpus / (window[1] - window[0]),
        statistics.mean(job.waited for job in _within_share(jobs, share)),
        statistics.mean(job.waited for job in jobs),
        sum(job.preemptions for job in jobs),
        sum(job.lost_seconds * job.pod.request.num_gpus for job in jobs) / 3600,
    )


def _within_share(jobs, share):
    """Yield the GPU tasks that would have kept their team within its share, had every task started as it came.

    So they are the same tasks under each policy.
    """
    begins = ((job.pod.created_at, 1, job) for job in jobs)
    ends = ((job.pod.created_at + job.seconds, -1, job) for job in jobs)
    held = Counter()
    for _, sign, job in sorted(itertools.chain(begins, ends), key=lambda event: event[:2]):
        held[job.team] += sign * job.pod.request.num_gpus
        if sign > 0 and job.pod.request.num_gpus and round(held[job.team], 4) <= share:
            yield job


def _gpu_seconds(pod, spans, window):
    return pod.request.num_gpus * sum(max(min(end, window[1]) - max(start, window[0]), 0) for start, end in spans)


if __name__ == "__main__":
    main()
