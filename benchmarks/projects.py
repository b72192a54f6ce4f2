"""Submitting a large project again after one edit, alternating with a script that is in no project."""

import random
import statistics

from benchmarks import report
from tests.deployment import Deployment
from tests.projects import Project

FILES, IGNORED_PATTERNS, ROUNDS, ATTEMPTS = 5000, 150, 9, 100
# Each round is a new process, as it is for whoever edits and runs a script.
SCRIPT = """
    import time
    import settings

    @task
    def first(number):
        began = time.time()
        assert open(settings.__file__).read().split()[-1] == "{edit}"
        return began

    with DAG("{name}") as made:
        first.expand(number=range({attempts}))

    client = Client()
    before = time.time()
    starts = client.submit(made).result("first")
    show(first=min(starts) - before, each=(max(starts) - min(starts)) / len(starts))
"""


def large_project(root):
    draws = random.Random(0)
    files = {
        f"src/large/part_{number // 500}/unit_{number // 20}/module_{number}.py": f"DATA = {draws.randbytes(1500)!r}\n"
        for number in range(FILES)
    }
    patterns = (
        ("*.ext{}", "folder{}/", "docs/build{}", "**/cache{}/*.tmp")[n % 4].format(n) for n in range(IGNORED_PATTERNS)
    )
    project = Project(root, files | {".gitignore": "\n".join(patterns)})
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        project.git(*command)
    return project


def run(folder, postgres):
    with Deployment(folder / "site", database__sql_alchemy_conn=postgres.new_database()) as site:
        single, large = Project(folder / "single"), large_project(folder / "large")
        (single.root / "pyproject.toml").unlink()

        def submit(project, edit, attempts=1):
            project.write({"settings.py": f"EDIT = {edit}"})
            return project.script(site, SCRIPT.format(name=project.root.name, edit=edit, attempts=attempts))

        def row(name, key, rounds):
            ours, theirs = ([facts[key] for facts in side] for side in zip(*rounds, strict=True))
            ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
            spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            report.row(name, *(report.duration(statistics.median(side)) for side in (ours, theirs)), spread)

        submit(single, -1, ATTEMPTS)
        report.heading("From `submit` to the first task", f"{FILES:,} files", "A single file", "Ratio (range)")
        row("The first time", "first", [(submit(large, 0), submit(single, 0))])
        row("After one edit", "first", [(submit(large, edit), submit(single, edit)) for edit in range(1, ROUNDS + 1)])
        many = [(submit(large, edit, ATTEMPTS), submit(single, edit, ATTEMPTS)) for edit in range(3)]
        row("For each further task that opens a file", "each", many)
