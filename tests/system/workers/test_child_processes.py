"""What an attempt starts works as it would in a script, and ends with the attempt."""

import signal
from pathlib import Path

import psutil
import pytest

from rayflow import DAG, Client, task
from rayflow.worker.folders import WorkerFolder
from tests.deployment import eventually
from tests.extras import needs

FACTOR = 1
POOLS = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from airflow.sdk import DAG, Variable, task

OFFSET = int(Variable.get("pool_offset"))

class Point:
    def __init__(self, x):
        self.x = x

def square(point):
    return Point(point.x**2 + OFFSET)

with DAG("pools"):
    @task
    def pool(method):
        def prepare():
            global OFFSET
            OFFSET += 1

        with ProcessPoolExecutor(1, multiprocessing.get_context(method), prepare) as workers:
            found = workers.submit(square, Point(3)).result()
            return [isinstance(found, Point), found.x, workers.submit(lambda: OFFSET).result()]

    @task
    def loky():
        from joblib import Parallel, delayed
        return [point.x for point in Parallel(2)(delayed(square)(Point(x)) for x in (1, 2))]

    pool.expand(method=["fork", "spawn", "forkserver"]), loky()
"""
DESCENDANTS = """
def start_descendants(ti):
    options = [{}, {"env": {}}, {"start_new_session": True}, {"env": {}, "start_new_session": True}]
    pids = [subprocess.Popen(["/bin/sleep", "600"], **one).pid for one in options]
    pids.append(int(subprocess.check_output("setsid env -i sleep 600 >/dev/null 2>&1 & echo $!", shell=True)))
    if (pid := os.fork()) == 0:
        os.setsid()
        time.sleep(600)
    (SCRATCH / "pids").write_text(" ".join(map(str, [*pids, pid, os.getpid()])))
    ti.xcom_push("pid", os.getpid())

def survivors():
    return [pid for pid in (SCRATCH / "pids").read_text().split() if Path("/proc", pid).exists()]
"""


def test_pools_run_functions_and_classes_of_the_dag_file(rayflow):
    rayflow.call("POST", "/variables", {"key": "pool_offset", "value": "100"})
    rayflow.write("pools.py", POOLS)
    rayflow.unpause("pools")
    run = rayflow.trigger("pools")
    assert run.wait() == "success", [run.log(one["task_id"], map_index=one["map_index"]) for one in run.instances()]
    assert [run.value("pool", map_index=index) for index in range(3)] == [[True, 110, 101]] * 3
    assert run.value("loky") == [101, 104]


def test_a_pool_runs_the_functions_of_a_submitted_dag(rayflow):
    def prepare():
        global FACTOR
        FACTOR = 3

    def triple(number):
        return FACTOR * number

    def pool():
        import multiprocessing

        with multiprocessing.get_context("spawn").Pool(1, prepare) as workers:
            return workers.map(triple, [1, 2])

    with DAG("submitted_pool") as submitted:
        task(pool)()
    with Client(rayflow.url, token=rayflow.http.headers["Authorization"].split()[1]) as client:
        assert client.submit(submitted).result("pool") == [3, 6]


@pytest.mark.slow
@needs("torch")
def test_a_data_loader_has_workers(start):
    run = start(
        """
        @task
        def load(method):
            from torch.utils.data import DataLoader
            loader = DataLoader(Squares(), batch_size=2, num_workers=1, multiprocessing_context=method)
            return [batch.tolist() for batch in loader]
        load.expand(method=["fork", "spawn"])
        """,
        before="""
        class Squares:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index * index
        """,
    )
    assert run.wait() == "success"
    assert [run.value("load", map_index=index) for index in range(2)] == [[[0, 1], [4, 9]]] * 2


def test_a_fork_dies_of_a_sigterm_that_is_sent_at_once(start):
    """This is how a pool ends its children, and it waits for ever for one that has missed the signal."""
    run = start("""
        @task
        def forks():
            codes = set()
            for _ in range(100):
                if (pid := os.fork()) == 0:
                    time.sleep(5)
                    os._exit(0)
                os.kill(pid, signal.SIGTERM)
                codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            return list(codes)
        forks()
    """)
    assert (run.wait(), run.value("forks")) == ("success", [-signal.SIGTERM])


@pytest.mark.parametrize("ending", ["return", "sigkill", "killed_runner", "killed_worker", "killed_template"])
def test_every_descendant_is_gone_before_the_next_task_has_the_gpu(start, tmp_path, ending):
    run = start(
        """
        @task(num_gpus=2)
        def first(ti):
            start_descendants(ti)
            ti.xcom_push("folder", os.environ["RAYFLOW_WORKER_FOLDER"])
            while not (SCRATCH / "go").exists():
                time.sleep(0.02)
        first() >> task(survivors, num_gpus=2, trigger_rule="all_done")()
        """,
        before=DESCENDANTS,
    )
    eventually(lambda: run.get("/taskInstances/first/xcomEntries")["total_entries"] == 2)
    attempt = psutil.Process(run.value("first", "pid"))
    worker = WorkerFolder(Path(run.value("first", "folder"))).read_identity().live_process()
    runner, template = attempt.parents()[:2]
    victim = {"sigkill": attempt, "killed_runner": runner, "killed_worker": worker, "killed_template": template}
    if ending != "return":
        victim[ending].kill()
    if is_unharmed := ending in ("return", "killed_template"):
        (tmp_path / "go").touch()
    run.wait()
    assert (run.instance("first")["cause"], run.value("survivors")) == (None if is_unharmed else "worker_died", [])


@pytest.mark.slow
def test_an_idle_replicas_children_are_gone_before_its_gpu_is_given_away(start):
    run = start(
        """
        @actor(num_gpus=2, idle_timeout=600)
        class Server:
            def start(self, ti):
                start_descendants(ti)
        Server().start() >> task(survivors, num_gpus=2)()
        """,
        before=DESCENDANTS,
    )
    assert (run.wait(), run.value("survivors")) == ("success", [])
