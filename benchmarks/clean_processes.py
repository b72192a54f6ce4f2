"""Steps and maps whose tasks need a clean process, alternating with bare Ray's ways of giving one."""

import importlib.util
from functools import partial
from pathlib import Path

from benchmarks import dags, report
from benchmarks.dags import Timed

CHAIN, CUDA_CHAIN, MAP, BARE_TASKS = 50, 6, 1000, 6
STEPS = {
    "torch": "import torch\n    return number + int(torch.ones(1).sum())",
    "CUDA": "import torch\n    return number + int(torch.ones(1, device='cuda').sum())",
    "NumPy": "import numpy\n    return number + int(numpy.ones(1).sum())",
    "pandas": "import pandas\n    return number + int(pandas.Series([1]).sum())",
}


def using(library, shape, options=""):
    step = f"def increment(number):\n    {STEPS[library]}\nincrement = task(increment, {options})"
    return f"{step}\n{shape[0]}", shape[1]


def run(site, compare):
    """`compare` is as in `shapes`, which has joined the installation's cluster."""
    from benchmarks import bare_ray

    has_torch = importlib.util.find_spec("torch") is not None
    libraries = [name for name in ("NumPy", "pandas") if importlib.util.find_spec(name.lower())]
    if has_torch:
        first = Timed(site, "cold", using("torch", dags.chain(1))).once()
        first_on_gpu = Timed(site, "cold_gpu", using("torch", dags.chain(1), "num_gpus=1")).once()
        bare = partial(bare_ray.gpu_chain, STEPS["torch"], BARE_TASKS)
        for number, options in enumerate(("", "num_gpus=1", "isolated=True")):
            chain = Timed(site, f"torch_{number}", using("torch", dags.chain(CHAIN), options))
            name = f"A chain's step that imports torch{f', with `{options}`' if options else ''}"
            compare(name, CHAIN, chain.once, bare, BARE_TASKS, stays_warm=True)
            if "gpus" in options:
                compare("The same, counting the start of its worker and lease", CHAIN, chain.once, bare, BARE_TASKS)
    if has_torch and Path("/dev/nvidiactl").exists():
        chain = Timed(site, "cuda", using("CUDA", dags.chain(CUDA_CHAIN), "num_gpus=1"))
        bare = partial(bare_ray.gpu_chain, STEPS["CUDA"], BARE_TASKS)
        compare("A chain's step that computes on a real GPU", CUDA_CHAIN, chain.once, bare, BARE_TASKS, stays_warm=True)
    for library in libraries:
        wide = Timed(site, f"map_{library}", using(library, dags.wide_map(MAP)))
        bare = partial(bare_ray.fresh_map, STEPS[library], 2 * BARE_TASKS)
        compare(f"A map of {MAP:,} that calls {library}", MAP, wide.once, bare, 2 * BARE_TASKS)
    if not has_torch or len(libraries) < 2:
        print("\nRows are missing. For all of them: pip install '.[torch]'")
    if has_torch:
        report.heading("A run of one task that imports torch, with no template for it", "Time")
        report.row("Plain", report.duration(first))
        report.row("With `num_gpus=1`, which also starts a worker and a lease", report.duration(first_on_gpu))
    report_memory(site)


def report_memory(site):
    report.heading("Template of", "Resident MiB", "Proportional MiB")
    family = {one.pid: one for one in site.processes("rayflow.worker.process.template")}
    sizes = {}
    for process in (one for one in family.values() if one.ppid() not in family):
        mapped = " ".join(region.path for region in process.memory_maps())
        held = next((name for name in ("torch", "pandas", "numpy") if f"/{name}/" in mapped), "Rayflow alone")
        memory = process.memory_full_info()
        sizes[held] = max(sizes.get(held, (0, 0)), (memory.rss, memory.pss))
    for held, memory in sorted(sizes.items(), key=lambda item: item[1]):
        report.row(held, *(f"{size / 2**20:.0f}" for size in memory))
