"""A child task's round trip beside a chain's step, and many children beside a map, on each executor."""

import statistics

from benchmarks import dags, report
from benchmarks.dags import Timed
from tests.deployment import Deployment

STEPS, WIDTH = 1000, 10_000
IN_TURN = f"""
@task(task_id="last")
def in_turn():
    value = 0
    for _ in range({STEPS}):
        value = increment.submit(value).result()
    return value
in_turn()"""
AT_ONCE = f"""
@task(task_id="last")
def at_once():
    children = [increment.submit(number) for number in range({WIDTH})]
    return sum(child.result() for child in children)
at_once()"""


def run(folder, postgres, repeats):
    report.heading("For each task", "As a child", "In the DAG", "The child's time (range)")
    for executor in ("RayExecutor", "LocalExecutor"):
        url = postgres.new_database()
        with Deployment(folder / executor, database__sql_alchemy_conn=url, core__executor=executor) as site:
            chain, wide_map = dags.chain(STEPS), dags.wide_map(WIDTH)
            for name, count, body, shape in (("in turn", STEPS, IN_TURN, chain), ("at once", WIDTH, AT_ONCE, wide_map)):
                children, plain = Timed(site, f"children_{count}", (body, shape[1])), Timed(site, f"dag_{count}", shape)
                # The first round warms both up.
                _, *rounds = [(children.once() / count, plain.once() / count) for _ in range(repeats + 1)]
                ratios = sorted(ours / theirs for ours, theirs in rounds)
                report.row(
                    f"{count:,} {name}, {executor}",
                    *(report.duration(statistics.median(side)) for side in zip(*rounds, strict=True)),
                    f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                )
