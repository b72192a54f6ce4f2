import pytest

from tests.deployment import eventually

MEET = """
def meet(name, count):
    (SCRATCH / str(name)).touch()
    while len(list(SCRATCH.iterdir())) < count:
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_four_half_gpu_tasks_share_two_gpus(start):
    run = start(
        """
        @task(num_gpus=0.5)
        def half(number):
            meet(number, 4)
            return os.environ["CUDA_VISIBLE_DEVICES"]
        half.expand(number=range(4))
        """,
        before=MEET,
    )
    assert run.wait() == "success"
    assert sorted(run.value("half", map_index=index) for index in range(4)) == ["0", "0", "1", "1"]


def test_an_urgent_task_takes_the_next_free_gpu_ahead_of_500_waiting(rayflow, start, tmp_path):
    sweep = start("""
        @task(num_gpus=1)
        def item(number):
            print(number, file=(SCRATCH / "order").open("a"), flush=True)
            while not (SCRATCH / f"go-{number}").exists():
                time.sleep(0.05)
        item.expand(number=range(502))
    """)
    eventually(lambda: sweep.get("/taskInstances", state="running")["total_entries"] == 2)
    body = """
        @task(num_gpus=1, num_cpus=1, priority_weight=9)
        def urgent():
            print("urgent", file=(SCRATCH / "order").open("a"), flush=True)
        urgent()
    """
    urgent = start(body, suffix="_urgent")
    urgent.wait_for("urgent", "scheduled")
    (tmp_path / "go-0").touch()
    assert urgent.wait() == "success"
    assert (tmp_path / "order").read_text().split()[2] == "urgent"
    rayflow.call("PATCH", sweep.path, {"state": "failed"})


def test_a_request_that_cannot_be_met_ends_at_its_queue_timeout(start):
    run = start("task(lambda: None, task_id='huge', num_gpus=8, queue_timeout=0.5, retries=3)()")
    assert run.wait() == "failed"
    expected = "It did not start within its queue_timeout of 0.5 s. No node has 8 GPU. The most is 2 GPU."
    assert run.instance("huge")["reason"] == expected


def test_a_runtime_env_gives_its_variables_and_a_broken_one_fails_the_task(start):
    run = start("""
        task(lambda: os.environ["COLOUR"], task_id="own", runtime_env={"env_vars": {"COLOUR": "green"}})()
        task(lambda: None, task_id="broken", runtime_env={"py_modules": ["file:///nowhere/code.zip"]})()
    """)
    run.wait()
    assert (run.value("own"), run.instance("broken")["state"]) == ("green", "failed")
    assert "could not be started" in run.instance("broken")["reason"]


def test_each_attempt_records_its_metrics_and_what_it_used(start, tmp_path):
    run = start("""
        @task(num_gpus=0.5)
        def train():
            ballast = b"x" * 300 * 2**20
            began = time.process_time()
            while time.process_time() - began < 0.3:
                pass
            log_metric("loss", 2.0)
            while not (SCRATCH / "go").exists():
                time.sleep(0.05)
            log_metric("loss", float("nan"))
            log_metric("loss", 0.5, step=10)
        train()
    """)

    def losses():
        return [(series["steps"], series["values"]) for series in run.get("/taskInstances/train/metrics")["metrics"]]

    eventually(lambda: losses() == [([0], [2.0])])
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    assert losses() == [([0, 1, 10], [2.0, None, 0.5])]
    (attempt,) = run.attempts("train")
    assert attempt["peak_memory"] > 300 * 2**20 and attempt["cpu_seconds"] >= 0.3
    assert attempt["gpu_seconds"] == attempt["duration"] / 2
    assert bool(attempt["ray_actor_id"]) == (attempt["executor"] == "RayExecutor")


def test_the_cluster_view_says_who_holds_each_gpu_and_who_waits(rayflow, start):
    run = start("task(lambda number: time.sleep(600), task_id='hold', num_gpus=1).expand(number=range(5))")
    eventually(lambda: run.get("/taskInstances", state="running")["total_entries"] == 2)
    view = rayflow.get("/cluster")
    ((node,), (waiting,)) = view["nodes"], [one for one in view["queue"] if one["first"]["dag_id"] == run.dag_id]
    holders = sorted(
        (worker["devices"], worker["running"]["task_id"]) for worker in node["workers"] if worker["devices"]
    )
    assert (holders, node["reserved"]["GPU"]) == ([([0], "hold"), ([1], "hold")], 2)
    assert (waiting["count"], waiting["request"]) == (3, "1 GPU")
    assert waiting["reason"].startswith("It waits for 1 GPU to be free, held by")


def test_fractions_fill_the_gpus_and_each_task_has_the_one_that_is_shown(rayflow, start, tmp_path):
    run = start(
        """
        @task
        def part(name):
            meet(name, 5)
            return os.environ["CUDA_VISIBLE_DEVICES"]
        for name, share in [("large_a", 0.75), ("large_b", 0.75), ("small_a", 0.25), ("small_b", 0.25)]:
            part.override(task_id=name, num_gpus=share, priority_weight=int(share * 4))(name)
        """,
        before=MEET,
    )
    eventually(lambda: len(list(tmp_path.iterdir())) == 4)
    (node,) = rayflow.get("/cluster")["nodes"]
    shown = {one["running"]["task_id"]: one["devices"] for one in node["workers"] if one["running"]}
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    assert shown == {name: [int(run.value(name))] for name in shown}
    assert shown == {name: run.attempts(name)[0]["devices"] for name in shown}
    assert shown["large_a"] != shown["large_b"] and shown["small_a"] != shown["small_b"]


@pytest.mark.parametrize("num_gpus", [1, 0.5])
def test_each_rank_has_the_gpu_that_its_attempt_records(start, num_gpus):
    run = start(f"""
        @task(num_workers=2, num_gpus={num_gpus})
        def rank():
            print(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])])
        rank()
    """)
    assert run.wait() == "success"
    assert {one["rank"]: one["devices"] for one in run.attempts("rank")} == {
        rank: [int(run.log("rank", rank=rank))] for rank in (0, 1)
    }
