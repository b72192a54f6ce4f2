"""Who pays when a node runs out of memory. No test fills the machine: each has a low limit, or the kernel's files."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from rayflow.model.states import Cause
from rayflow.worker.agent.memory import shares
from rayflow.worker.agent.memory.limits import Level, NodeMemory
from rayflow.worker.agent.memory.shares import Holding
from tests.deployment import Deployment, eventually
from tests.memory import threshold_leaving, write_files

MIB, GIB = 2**20, 2**30
MEMINFO = f"MemTotal: {64 * 2**20} kB\nMemAvailable: {60 * 2**20} kB\n"
V2 = {
    "proc/self/cgroup": "0::/pods/pod/box\n",
    "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/pods/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pods/pod/box/memory.events": "oom 5\noom_kill 3\n",
    "sys/fs/cgroup/pods/pod/memory.max": f"{4 * GIB}\n",
    "sys/fs/cgroup/pods/pod/memory.current": f"{4 * GIB}\n",
    "sys/fs/cgroup/pods/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/box\n0::/\n",
    "proc/self/mountinfo": "31 20 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "32 20 0:28 /docker/box /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{4 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"active_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {2 * GIB}\n",
    "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 3\n",
}
THROTTLED = {"sys/fs/cgroup/pods/pod/memory.high": f"{3 * GIB}\n"}
MOUNTED_IN_PARTS = {
    "proc/self/cgroup": "0::/a\\x2db/pod/box\n",
    "proc/self/mountinfo": "29 20 0:26 /other /mnt/other rw - cgroup2 cgroup2 rw\n"
    "30 20 0:26 /a\\134x2db /sys/fs/cgroup/pods rw - cgroup2 cgroup2 rw\n",
}
UNDER_A_HIDDEN_LIMIT = {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {6 * GIB}\ntotal_active_file {GIB}\n",
}


@pytest.mark.parametrize(
    "files, level, kills",
    [
        pytest.param(V2, Level(4 * GIB, GIB), 3, id="v2"),
        pytest.param(V2 | THROTTLED, Level(3 * GIB, GIB), 3, id="throttled"),
        pytest.param(V2 | MOUNTED_IN_PARTS, Level(4 * GIB, GIB), 3, id="mounted in parts"),
        pytest.param(V1, Level(4 * GIB, GIB), 3, id="v1"),
        pytest.param(V1 | UNDER_A_HIDDEN_LIMIT, Level(6 * GIB, 3 * GIB), 3, id="under a hidden limit"),
        pytest.param({}, Level(64 * GIB, 4 * GIB), 7, id="machine"),
    ],
)
def test_the_limit_is_the_tightest_one_and_the_page_cache_is_not_use(tmp_path, files, level, kills):
    write_files(tmp_path, files | {"proc/meminfo": MEMINFO, "proc/vmstat": "oom_kill 7\n"})
    memory = NodeMemory(tmp_path)
    assert (memory.level(), memory.size(), memory.count_kills()) == (level, level.total, kills)


@pytest.mark.parametrize(
    "held_and_requested, capacity, victim, cause",
    [
        ([(9000, 10_240), (2500, 0), (88, 0)], 11_600, 1, Cause.OUT_OF_MEMORY),
        ([(3000, 2048), (1500, 100)], 4500, 1, Cause.OUT_OF_MEMORY),
        ([(4000, 0)], 4100, 0, Cause.OUT_OF_MEMORY),
        # Something else has filled the node.
        ([(3000, 4096), (2000, 0), (88, 0)], 20_000, 1, Cause.EVICTED),
        ([(88, 0), (90, 0)], 20_000, None, None),
        ([(88, 0), (90, 0)], -500, None, None),
        ([(9000, 10_240), (88, 0)], 9100, 0, Cause.EVICTED),
    ],
)
def test_the_victim_is_the_attempt_furthest_over_its_share(held_and_requested, capacity, victim, cause):
    holdings = [Holding(at, held * MIB, request * MIB) for at, (held, request) in enumerate(held_and_requested)]
    shares.set_shares(holdings, capacity * MIB, total=24 * GIB)
    chosen = shares.choose_victim(holdings, worthwhile=400 * MIB)
    assert (chosen and chosen.attempt_id, chosen and chosen.death_reason()[0]) == (victim, cause)


def test_an_attempt_holds_what_its_processes_share_once_and_nothing_of_its_runners():
    program = f"""
import os, time
inherited = b"r" * {90 * MIB}
if os.fork() == 0:
    own = b"a" * {60 * MIB}
    if os.fork() and os.fork():
        print(os.getpid(), flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, start_new_session=True) as runner:
        try:
            held = shares.measure([psutil.Process(runner.pid), psutil.Process(int(runner.stdout.readline()))])
        finally:
            os.killpg(runner.pid, signal.SIGKILL)
    assert 55 * MIB < held < 75 * MIB


NEIGHBOURS = """
import time
from pathlib import Path
from rayflow import DAG, task

SCRATCH = Path({scratch!r})

@task(memory="4GiB")
def entitled():
    from rayflow.worker.agent.memory.limits import NodeMemory

    memory, ballast = NodeMemory(), []
    while memory.level().room > 600 * 2**20 and len(ballast) < 350:
        ballast.append(b"x" * 10 * 2**20)
        time.sleep(0.03)
    (SCRATCH / "there").touch()
    while not (SCRATCH / "done").exists():
        time.sleep(0.05)

@task
def leaker():
    while not (SCRATCH / "there").exists():
        time.sleep(0.05)
    ballast = [b"x" * 2**20 for _ in range(2000)]
    time.sleep(10)

with DAG("neighbours"):
    entitled(), leaker()
"""


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("executor", ["LocalExecutor", "RayExecutor"])
def test_a_task_within_its_request_outlives_a_smaller_one_that_leaks(tmp_path, executor):
    site = Deployment(tmp_path, core__executor=executor, ray__dashboard=False)
    site.environ |= threshold_leaving(3 * GIB)
    with site:
        site.write("neighbours.py", NEIGHBOURS.format(scratch=str(tmp_path)))
        site.unpause("neighbours")
        run = site.trigger("neighbours")
        eventually(lambda: run.instance("leaker")["state"] in ("failed", "success"))
        (tmp_path / "done").touch()
        run.wait()
        assert run.states() == {"entitled": "success", "leaker": "failed"}
        assert len(run.attempts("entitled")) == 1
        leaker = run.instance("leaker")
        assert leaker["cause"] == "out_of_memory" and "more than its share of" in leaker["error"]
