"""Times Rayflow's public interfaces, on Postgres with fsync on, beside bare Ray and, when asked, its peers."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    chart,
    children,
    everyday,
    experiments,
    files,
    flat,
    large_cluster,
    neighbours,
    pages,
    peers,
    projects,
    shapes,
    soak,
    waits,
)
from tests.postgres import throwaway_postgres

PARTS = (
    "shapes",
    "flat",
    "everyday",
    "projects",
    "waits",
    "pages",
    "experiments",
    "children",
    "cluster",
    "files",
    "soak",
    "neighbours",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--peers", nargs="+", choices=peers.PACKAGES, default=[])
    parser.add_argument("--environments", type=Path, help="where to keep the peers' environments between runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=1, help="how long the soak lasts")
    parser.add_argument("--executor", default="RayExecutor", help="of the soak and the neighbours")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the neighbours to run, by their titles")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the folder that the part files passes")
    parser.add_argument("--trials", type=int, default=5000, help="that the part experiments compares")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the chain and the map in")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    parts, rates = options.parts or PARTS, {}
    with tempfile.TemporaryDirectory() as scratch, throwaway_postgres(durable=True) as postgres:
        folder = Path(scratch)
        programs = {name: peers.install(name, options.environments or folder) for name in options.peers}
        if "shapes" in parts:
            rates |= shapes.run(folder / "shapes", postgres, options.repeats)
            rates |= peers.run_libraries(programs, folder, postgres)
        if "flat" in parts:
            flat.run(folder / "flat", postgres, options.repeats)
        if "everyday" in parts:
            rates |= everyday.run(folder, postgres, programs.get("airflow"))
        if "projects" in parts:
            projects.run(folder / "projects", postgres)
        if "waits" in parts:
            waits.run(folder / "waits", postgres)
        if "pages" in parts:
            pages.run(folder / "pages", postgres)
        if "experiments" in parts:
            experiments.run(folder / "experiments", postgres, options.repeats, options.trials)
        if "children" in parts:
            children.run(folder / "children", postgres, options.repeats)
        if "cluster" in parts:
            large_cluster.run(folder / "cluster", postgres)
        if "files" in parts:
            files.run(folder / "files", postgres, options.repeats, options.megabytes)
        if "soak" in parts:
            soak.run(folder / "soak", postgres, options.minutes, options.executor)
        is_within_bounds = "neighbours" not in parts or neighbours.run(
            folder / "neighbours", postgres, options.executor, options.only
        )
    if options.chart:
        options.chart.write_text(chart.draw(rates))
    if not is_within_bounds:
        parser.exit(1, "A neighbour went past a bound.\n")


main()
