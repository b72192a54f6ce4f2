"""An attempt behaves as a freshly started script would, whatever other attempts did."""

from pathlib import Path

import psutil
import pytest

from rayflow.worker.folders import WorkerFolder
from rayflow.worker.journal import read_journal
from tests.deployment import eventually, is_alive
from tests.extras import needs

# What to do in the first task, and an expression whose value must not change.
CHANGES = {
    "environment": ("os.environ['LEFT'] = 'x'; del os.environ['PATH']", "[os.getenv('LEFT'), os.getenv('PATH')]"),
    "working_folder": ("os.chdir(SCRATCH)", "os.listdir()"),
    "sys_path": ("sys.path.append('/nowhere')", "'/nowhere' in sys.path"),
    "signal_handler": ("signal.signal(signal.SIGUSR2, print)", "repr(signal.getsignal(signal.SIGUSR2))"),
    "log_handler": ("logging.root.addHandler(logging.NullHandler())", "len(logging.root.handlers)"),
    "standard_output": ("sys.stdout = open(os.devnull, 'w')", "sys.stdout.fileno()"),
    "global_list": ("SEEN.append(1)", "list(SEEN)"),
    "global_name": ("globals()['COUNT'] = 1", "COUNT"),
    "class_attribute": ("Settings.level = 1", "Settings.level"),
    "daemon_thread": (
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "threading.active_count()",
    ),
    "decimal_precision": ("decimal.getcontext().prec = 3", "str(decimal.Decimal('1234.56') + 1)"),
    "event_loop": ("asyncio.run(asyncio.sleep(0))", "sorted(vars(asyncio.get_event_loop_policy()._local))"),
    "random_seed": ("random.seed(7)", "random.getstate() == random.Random(7).getstate()"),
    "time_zone": ("os.environ['TZ'] = 'JST-9'; time.tzset()", "time.localtime(0).tm_hour"),
    "library": ("import numpy; numpy.seterr(all='raise')", "__import__('numpy').geterr()"),
}
HEAD = """
import asyncio, decimal, logging, os, random, signal, sys, threading, time
from rayflow import *
SEEN, COUNT = [], 0
class Settings:
    level = 0
"""


@pytest.fixture(scope="module")
def changed(rayflow, tmp_path_factory):
    """One chain of all the changes, which one worker runs."""
    steps = "".join(
        f"""
@task
def dirty_{name}():
    before = {probe}
    {change}
    return [before, {probe}]

@task
def after_{name}():
    return {probe}

steps += [dirty_{name}, after_{name}]
"""
        for name, (change, probe) in CHANGES.items()
    )
    tail = "with DAG('dirt'):\n    chain(*(step() for step in steps))"
    rayflow.write(
        "dirt.py", f"{HEAD}\nSCRATCH = {str(tmp_path_factory.mktemp('dirt'))!r}\nsteps = []\n{steps}\n{tail}\n"
    )
    rayflow.unpause("dirt")
    run = rayflow.trigger("dirt")
    assert run.wait() == "success"
    return run


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_attempt_does_not_see_it(changed, name):
    before, during = changed.value(f"dirty_{name}")
    assert during != before == changed.value(f"after_{name}")


@pytest.mark.slow
@needs("torch")
def test_torch_is_as_in_a_new_interpreter_although_it_was_imported_beforehand(start):
    run = start("""
        @task
        def step(number):
            import torch
            import numpy.random
            # To import it anew, this process would have read some 20 MiB.
            was_loaded = int(Path("/proc/self/io").read_text().split()[1]) < 5 * 2**20
            torch.nn.Linear(2, 1)(torch.ones(2)).sum().backward()
            draws = [torch.rand(1, dtype=torch.float64).item(), numpy.random.rand()]
            torch.set_grad_enabled(False)
            torch.manual_seed(0)
            return [was_loaded, draws]

        @task
        def with_threads(count):
            os.environ["OMP_NUM_THREADS"] = str(count)
            import torch
            return torch.get_num_threads()

        step.expand(number=range(6)) >> with_threads.override(task_id="one")(1) >> with_threads(2)
    """)
    assert run.wait() == "success"
    loaded, draws = zip(*(run.value("step", map_index=index) for index in range(6)), strict=True)
    assert all(loaded) and len({draw for pair in draws for draw in pair}) == 12
    assert (run.value("one"), run.value("with_threads")) == (1, min(2, psutil.cpu_count(logical=False)))


def test_each_attempt_has_its_own_copy_of_its_arguments(start):
    run = start("""
        @task
        def count(item, seen):
            seen.append(1)
            return len(seen)
        task(lambda counts: sorted(set(counts)), task_id="distinct")(count.partial(seen=[]).expand(item=range(50)))
    """)
    assert (run.wait(), run.value("distinct")) == ("success", [1])


def test_a_file_whose_loading_varies_is_loaded_for_each_attempt(start):
    run = start(
        """
        @task
        def write():
            Variable.set("stage", "second")
        read = task(lambda number: [STAGE, TOKEN, next(TICKS)], task_id="read")
        write() >> read.expand(number=range(20))
        """,
        before="""
        import itertools, uuid
        from concurrent.futures import ThreadPoolExecutor
        STAGE, POOL, TICKS = Variable.get("stage", "first"), ThreadPoolExecutor(1), itertools.count()
        TOKEN = POOL.submit(uuid.uuid4).result().hex
        """,
    )
    assert run.wait() == "success"
    stages, tokens, ticks = zip(*(run.value("read", map_index=index) for index in range(20)), strict=True)
    assert (set(stages), len(set(tokens)), set(ticks)) == ({"second"}, 20, {0})


def test_an_attempt_begins_and_ends_as_a_script(start, tmp_path):
    run = start("""
        @task
        def script():
            import atexit, gzip, tempfile
            global UNCLOSED, ZIPPED, TEMPORARY
            UNCLOSED, ZIPPED = (SCRATCH / "unclosed").open("w"), gzip.open(SCRATCH / "zipped.gz", "wt")
            TEMPORARY = tempfile.NamedTemporaryFile(dir=SCRATCH)
            UNCLOSED.write("buffered"), ZIPPED.write("compressed")
            atexit.register(print, "exit handler")
            threading.Timer(0.3, (SCRATCH / "late").touch).start()
            ctypes.CDLL(None).printf(b"from C")
            return [Path(sys.argv[0]).name == Path(__file__).name, sys.argv[1:], sys.stdin.read()]

        @task
        def look():
            import gzip
            texts = [(SCRATCH / "unclosed").read_text(), gzip.open(SCRATCH / "zipped.gz", "rt").read()]
            return [sorted(os.listdir(SCRATCH)), texts]
        script() >> look()
    """)
    assert (run.wait(), run.value("script")) == ("success", [True, [], ""])
    assert run.value("look") == [["late", "unclosed", "zipped.gz"], ["buffered", "compressed"]]
    assert "exit handler" in run.log("script") and "from C" in run.log("script")


def test_a_thread_that_never_ends_is_cut_off_and_the_log_says_so(start):
    run = start("""
        @task
        def first():
            threading.Thread(target=time.sleep, args=[600]).start()
            return os.getpid()
        first()
    """)
    assert run.wait() == "success"
    assert not is_alive(run.value("first")) and "task_success_overtime" in run.log("first")


@pytest.mark.parametrize("options, processes", [("", 1), ("isolated=True", 2), ("num_gpus=1", 2)])
def test_only_proved_code_runs_in_its_runner(rayflow, start, options, processes):
    run = start(f"""
        @task({options})
        def glue(run_id, ti):
            ti.xcom_push("folder", os.environ["RAYFLOW_WORKER_FOLDER"])
            while not Variable.get(run_id, None):
                pass
        glue()
    """)
    eventually(lambda: run.get("/taskInstances/glue/xcomEntries")["total_entries"])
    assert len(read_journal(WorkerFolder(Path(run.value("glue", "folder")))).processes()) == processes
    rayflow.call("POST", "/variables", {"key": run.run_id, "value": "go"})
    assert run.wait() == "success"


def test_an_object_that_reaches_proved_code_cannot_leave_state_there(start):
    run = start(
        """
        make = task(lambda: [Sticky() for _ in range(30)], task_id="make")
        task(lambda sizes: sorted(set(sizes)), task_id="sizes")(task(lambda x: len(x), task_id="size").expand(x=make()))
        """,
        before="""
        SEEN = []
        class Sticky:
            def __len__(self):
                SEEN.append(1)
                return len(SEEN)
        """,
    )
    assert (run.wait(), run.value("sizes")) == ("success", [1])


def test_a_proved_tasks_failure_callback_cannot_leave_state(start):
    run = start(
        """
        fail = task(lambda: 1 / 0, task_id="fail", on_failure_callback=lambda context: TABLE.clear())
        fail() >> task(lambda: len(TABLE), task_id="look", trigger_rule="all_done")()
        """,
        before="TABLE = [1]",
    )
    assert (run.wait(), run.value("look")) == ("success", 1)


def test_what_rayflow_set_for_one_proved_attempt_is_gone_in_the_next(rayflow, start):
    rayflow.call("POST", "/variables", {"key": "glue_password", "value": "snapdragon"})
    run = start("""
        fetch = task(lambda: print(Variable.get("glue_password")), task_id="fetch")
        fetch() >> task(lambda: print("snapdragon", os.getenv("AIRFLOW_CTX_TASK_ID")), task_id="own")()
    """)
    assert (run.wait(), run.log("fetch"), run.log("own")) == ("success", "***", "snapdragon own")


def test_ray_work_that_a_task_started_ends_with_it(rayflow, start):
    rayflow.require_ray()
    run = start("""
        @task
        def parent():
            import ray
            global kept
            assert ray.cluster_resources()["CPU"] == 2
            ray.init(num_cpus=1, ignore_reinit_error=True)
            kept = ray.remote(num_cpus=0)(type("Child", (), {"pid": lambda self: os.getpid()})).remote()
            return [os.getpid(), ray.get(kept.pid.remote())]
        parent()
    """)
    assert run.wait() == "success", run.log("parent")
    eventually(lambda: not any(map(is_alive, run.value("parent"))))


def test_ray_shows_which_attempt_a_worker_is_running(rayflow, start):
    rayflow.require_ray()
    run = start("task(lambda number: time.sleep(600), task_id='nap').expand(number=[5])")
    title = f"ray::RayflowWorker:{run.dag_id}.nap[0]"
    eventually(lambda: any(title in " ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"])))
