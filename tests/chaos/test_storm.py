"""Two schedulers under random faults. Each attempt appends its id to a file, so a lost or doubled execution shows."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import httpx
import pytest
from sqlalchemy import select

from rayflow.store.coordination import lease
from rayflow.store.db import schema
from rayflow.store.db.database import OUTAGES, Database
from tests.chaos.conftest import IS_LONG
from tests.deployment import eventually, is_alive

pytestmark = pytest.mark.slow

FAULTS, WIDTH = (100, 500) if IS_LONG else (12, 200)
DAG = """
def note(ti):
    with (SCRATCH / "executions").open("a") as file:
        file.write(f"{{ti.id}} {{os.getppid()}}\\n")

@task
def numbers(ti):
    note(ti)
    return list(range({width}))

@task(pool="narrow")
def item(number, ti):
    note(ti)
    time.sleep(0.3 if number % 100 == 0 else 0.001)
    return number

@task
def total(values, ti):
    note(ti)
    return sum(values) + int(Variable.get("zero", "0"))

total(item.expand(number=numbers()))
"""


class Storm:
    def __init__(self, rayflow, cluster, postgres, scratch, seed):
        self.rayflow, self.cluster, self.postgres, self.scratch = rayflow, cluster, postgres, scratch
        self.random = random.Random(seed)
        self.database = Database(rayflow.environ["RAYFLOW__DATABASE__SQL_ALCHEMY_CONN"])
        self.standby = rayflow.spawn("scheduler")

    def keep_a_standby(self):
        if self.standby.poll() is not None:
            self.standby = self.rayflow.spawn("scheduler")

    def lease(self):
        with suppress(*OUTAGES), self.database.read() as conn:
            return lease.read(conn)

    def leader(self):
        def live_leader():
            pid = (found := self.lease()) and found.leader and int(found.leader.rpartition("/")[2])
            return pid and is_alive(pid) and pid

        return eventually(live_leader)

    def kill(self, pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def kill_the_leader(self):
        self.kill(self.leader())

    def stop_the_leader_past_its_lease(self):
        os.kill(pid := self.leader(), signal.SIGSTOP)
        # The standby may have been dying still when it was last looked at.
        eventually(lambda: self.keep_a_standby() or self.leader() != pid)
        os.kill(pid, signal.SIGCONT)

    def kill_another_component(self):
        self.kill(self.rayflow.pid(self.random.choice(["api-server", "dag-processor", "triggerer"])))

    def restart_postgres(self):
        self.postgres.stop()
        self.postgres.start()

    def kill_a_runner(self):
        if lines := self.executions()[-5:]:
            self.kill(self.random.choice(lines)[1])

    def kill_one_titled(self, title):
        if found := self.cluster.processes(title):
            self.kill(self.random.choice(found).pid)

    def kill_a_worker(self):
        self.kill_one_titled("ray::RayflowWorker:")

    def kill_a_node_agent(self):
        self.kill_one_titled("RayflowNodeAgent")

    def replace_a_node(self):
        self.cluster.kill_node(self.cluster.nodes.pop(self.random.randrange(2)))
        self.cluster.nodes.append(self.cluster.add_node(num_cpus=2))

    def executions(self):
        lines = (self.scratch / "executions").read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    def await_executions(self, dag_id, count):
        wanted = len(self.executions()) + count
        eventually(lambda: len(self.executions()) >= wanted or not self.rayflow.is_busy(dag_id), 120)

    def trigger(self, dag_id, name):
        with suppress(httpx.TransportError):
            body = {"dag_run_id": name, "logical_date": None}
            return self.rayflow.http.post(f"/dags/{dag_id}/dagRuns", json=body).status_code in (200, 409)


KINDS = [
    Storm.kill_the_leader,
    Storm.stop_the_leader_past_its_lease,
    Storm.kill_another_component,
    Storm.restart_postgres,
]
KINDS += [Storm.kill_a_worker, Storm.kill_a_runner, Storm.kill_a_node_agent, Storm.replace_a_node]


def test_nothing_is_lost_doubled_or_stuck(rayflow, cluster, own_postgres, deploy, tmp_path):
    (tmp_path / "executions").touch()
    rayflow.call("POST", "/pools", {"name": "narrow", "slots": 40})
    dag_id = deploy(DAG.format(width=WIDTH), "default_args={'retries': 20, 'retry_delay': 0, 'max_reruns': 100}")
    ticks = deploy(
        "EmptyOperator(task_id='tick')",
        "schedule=timedelta(seconds=1), catchup=True, start_date=START",
        f"START = datetime.fromtimestamp({int(time.time())}, UTC)",
        "_ticks",
    )
    storm = Storm(rayflow, cluster, own_postgres, tmp_path, seed=int(os.environ.get("CHAOS_SEED", 1)))
    faults = [*KINDS, *storm.random.choices(KINDS, [4, 2, 3, 3, 2, 2, 2, 1], k=FAULTS - len(KINDS))]
    storm.random.shuffle(faults)
    for number, fault in enumerate(faults):
        storm.keep_a_standby()
        eventually(lambda name=f"run_{number}": storm.trigger(dag_id, name))
        # Each fault strikes while tasks are being run.
        storm.await_executions(dag_id, storm.random.randint(1, WIDTH // 2))
        fault(storm)
    # A slow machine may be far behind by now. It is stuck only if nothing moves.
    while rayflow.is_busy(dag_id):
        storm.await_executions(dag_id, WIDTH)

    assert [(run.wait(), run.value("total")) for run in rayflow.runs(dag_id)] == [
        ("success", sum(range(WIDTH)))
    ] * FAULTS
    with storm.database.read() as conn:
        attempts = conn.execute(select(schema.attempt)).all()
        dates = conn.scalars(select(schema.dag_run.c.logical_date).where(schema.dag_run.c.dag_id == ticks)).all()
    executed = Counter(attempt_id for attempt_id, _ in storm.executions())
    succeeded = [one for one in attempts if one.state == "success"]
    assert max(executed.values()) == 1
    assert {one.id for one in succeeded} <= executed.keys() <= {one.id for one in attempts}
    assert len({(one.run, one.task_id, one.map_index) for one in succeeded}) == len(succeeded) == FAULTS * (WIDTH + 2)
    causes = Counter(str(one.cause) for one in attempts if one.state != "success")
    assert causes.keys() <= {"worker_died", "node_lost"}
    assert causes["worker_died"] <= faults.count(Storm.kill_a_worker) + faults.count(Storm.kill_a_runner)
    assert (max(dates) - min(dates)).total_seconds() == len(dates) - 1
    in_pool = [one for one in attempts if one.task_id == "item" and one.start_date]
    edges = sorted([(one.start_date, 1) for one in in_pool] + [(one.end_date, -1) for one in in_pool])
    assert max(itertools.accumulate(change for _, change in edges)) <= 40

    storm.standby.terminate()
    storm.standby.wait()
    eventually(lambda: storm.leader() == rayflow.pid("scheduler"))
    rayflow.__exit__()
    assert not rayflow.processes()
    eventually(
        lambda: not [one for one in cluster.processes() if "ray::RayflowWorker" in " ".join(one.info["cmdline"])]
    )
    print(f"\n{len(succeeded):,} tasks, {Counter(fault.__name__ for fault in faults)}, failed attempts: {causes}")
