"""Chains, maps and many small runs, alternating with bare Ray tasks on the same cluster."""

import statistics
from functools import partial

from benchmarks import clean_processes, dags, report
from benchmarks.dags import Timed
from rayflow.executors.ray.cluster import PrivateCluster, prepare_environment
from rayflow.settings import load_settings
from tests.deployment import Deployment, eventually

CHAIN, MAP, RUNS = 1000, 10_000, 1000


def with_options(shape, options):
    return f"increment = increment.override({options})\n{shape[0]}", shape[1]


def run(folder, postgres, repeats):
    """Return the tasks a second of the chain and the map, by system."""
    settings = {"core__executor": "RayExecutor,LocalExecutor", "ray__num_gpus": 1}
    with Deployment(folder, database__sql_alchemy_conn=postgres.new_database(), **settings) as site:
        own = load_settings(site.environ)
        prepare_environment(own)
        import ray

        from benchmarks import bare_ray

        ray.init(PrivateCluster(own).addresses().gcs, logging_level="WARNING")

        def is_free():
            available, total = ray.available_resources(), ray.cluster_resources()
            return all(available.get(name) == total[name] for name in ("CPU", "GPU"))

        def compare(name, tasks, ours, bare, bare_tasks=None, *, stays_warm=False):
            """The first round warms both up, and is not counted."""
            rounds = []
            for _ in range(repeats + 1):
                # Workers that hold a request have ended while bare Ray ran.
                if stays_warm:
                    ours()
                seconds = ours()
                # Rayflow's idle workers hold their CPUs and GPUs for a moment.
                eventually(is_free)
                rounds.append((seconds / tasks, bare() / (bare_tasks or tasks)))
            mine, theirs = (statistics.median(side) for side in zip(*rounds[1:], strict=True))
            ratios = sorted(their_seconds / our_seconds for our_seconds, their_seconds in rounds[1:])
            spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            report.row(name, report.duration(mine), report.duration(theirs), spread)
            return 1 / mine, 1 / theirs

        def timed(dag_id, shape, options=""):
            return Timed(site, dag_id, with_options(shape, options))

        report.heading("For each task", "Rayflow", "Bare Ray", "Rayflow's speed (range)")
        local, bare_chain, bare_map = (
            "executor='LocalExecutor'",
            partial(bare_ray.chain, CHAIN),
            partial(bare_ray.wide_map, MAP),
        )
        chains = compare(f"Chain of {CHAIN:,}", CHAIN, timed("chain", dags.chain(CHAIN)).once, bare_chain)
        compare("The same on LocalExecutor", CHAIN, timed("local", dags.chain(CHAIN), local).once, bare_chain)
        maps = compare(f"Map of {MAP:,}", MAP, timed("map", dags.wide_map(MAP)).once, bare_map)
        compare("The same with `num_cpus=1`", MAP, timed("cpus", dags.wide_map(MAP), "num_cpus=1").once, bare_map)
        many = partial(timed("runs", dags.chain(3)).many, RUNS)
        compare(f"{RUNS:,} three-task runs over REST", 3 * RUNS, many, partial(bare_ray.three_tasks, RUNS))
        clean_processes.run(site, compare)
        report.heading("The caller's CPU for a call to an actor", "For starting and ending one")
        report.row(*map(report.duration, bare_ray.callers_costs()))
        ray.shutdown()
    return {"Rayflow": (chains[0], maps[0]), "Bare Ray, nothing stored": (chains[1], maps[1])}
