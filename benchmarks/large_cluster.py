"""What the real leader and Postgres spend on a cluster of many nodes. The nodes are simulated, and answer at once."""

import time

import psutil
from sqlalchemy import text

from benchmarks import report
from rayflow.model.dag_spec import FixedLength
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import ResourceRequest
from rayflow.store.db.database import Database
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, succeed
from tests.scheduler.harness import Scheduler

NODES, GPUS, WAITING, HOLD_SECONDS = 1000, 8, 10_000, 10
WRITTEN = text("SELECT pg_current_wal_insert_lsn() - '0/0', pg_database_size(current_database())")


class Cluster:
    def __init__(self, folder, database):
        self.scheduler = Scheduler(database, folder, clock=None)
        self.executor = self.scheduler.executor
        self.executor.nodes = [NodeInfo(f"node-{number}", {"CPU": 64, "GPU": GPUS}) for number in range(NODES)]
        self.executor.behaviour["train"] = HOLD
        self._ended = 0
        self.scheduler.restart()
        sweep = task("train", request=ResourceRequest(num_gpus=1), expansion=FixedLength(NODES * GPUS + WAITING))
        self.scheduler.deploy("sweep", sweep)
        self.scheduler.launch("sweep")
        self.scheduler.leader.wake()

    def lead_until(self, is_done):
        while not is_done():
            while self.scheduler.large_steps.waiting:
                self.scheduler.large_steps.run_one()
            self.scheduler.leader._wait()
            self.scheduler.leader._pass()

    def fill(self):
        self.lead_until(lambda: len(self.executor.started) == NODES * GPUS + self._ended)

    def hold(self, seconds):
        end = time.monotonic() + seconds
        self.lead_until(lambda: time.monotonic() > end)

    def replace(self, count, at_once):
        for _ in range(count // at_once):
            for attempt in self.executor.started[self._ended : self._ended + at_once]:
                attempt.end(succeed(1))
            self._ended += at_once
            self.fill()


def run(folder, postgres):
    database = Database(postgres.new_database())
    database.migrate()
    server = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))

    def meters():
        with database.read() as conn:
            log, size = map(float, conn.execute(WRITTEN).one())
        in_postgres = sum(sum(process.cpu_times()[:4]) for process in (server, *server.children()))
        return time.thread_time(), in_postgres, log, size

    def show(name, count, work):
        before = meters()
        work()
        leader, in_postgres, log, size = ((now - then) / count for now, then in zip(meters(), before, strict=True))
        report.row(name, report.duration(leader), report.duration(in_postgres), f"{log:,.0f} B", f"{size:,.0f} B")

    cluster, full = Cluster(folder, database), NODES * GPUS
    report.heading(f"{NODES:,} nodes of {GPUS} GPUs", "Leader's CPU", "Postgres's CPU", "Its log", "Its growth")
    show("Filling it, for each attempt", full, cluster.fill)
    cluster.hold(2)
    show(f"Watching {full:,} attempts, for each second", HOLD_SECONDS, lambda: cluster.hold(HOLD_SECONDS))
    show("Replacing an attempt that ends by itself", 300, lambda: cluster.replace(300, 1))
    show("The same, when 100 end together", 5000, lambda: cluster.replace(5000, 100))
    cluster.scheduler.close()
    database.close()
