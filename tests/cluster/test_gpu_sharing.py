"""A node's GPUs, shared among tasks, the Ray work that they start, and other users of Ray."""

import pytest

from tests.deployment import eventually

pytestmark = pytest.mark.slow

NAMES = ["4", "5", "6", "7"]
HERE = "label_selector={'kind': 'four'}"
HELPERS = """
def devices():
    return os.environ["CUDA_VISIBLE_DEVICES"]

def meet(name, count):
    (SCRATCH / str(name)).touch()
    while len(list(SCRATCH.iterdir())) < count:
        time.sleep(0.05)
    return devices()
"""


@pytest.fixture(scope="module")
def node(cluster):
    """It was given the last four of a machine's eight."""
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(NAMES)}
    node = cluster.add_node(
        num_cpus=0, num_gpus=4, labels={"kind": "four", "rayflow/gpu-memory": "40GiB"}, env_vars=variables
    )
    yield node
    cluster.kill_node(node, gracefully=True)


def recorded(run, task_id, map_index=-1):
    return ",".join(NAMES[device] for device in run.attempts(task_id, map_index)[0]["devices"])


def test_four_large_and_four_small_fractions_run_at_once(node, start):
    run = start(
        f"""
        task(meet, task_id="large", num_gpus=0.75, priority_weight=2, {HERE}).partial(count=8).expand(name=range(4))
        task(meet, task_id="small", num_gpus=0.25, {HERE}).partial(count=8).expand(name=range(4, 8))
        """,
        before=HELPERS,
    )
    assert run.wait() == "success"
    for name in ("large", "small"):
        printed = [run.value(name, map_index=index) for index in range(4)]
        assert printed == [recorded(run, name, index) for index in range(4)] and sorted(printed) == NAMES


def test_gpu_memory_is_a_share_of_whichever_card_the_task_lands_on(node, start):
    run = start(
        f"""
        task(devices, task_id="labelled", gpu_memory="10GiB", {HERE})()
        task(devices, task_id="named", gpu_memory="10GiB", accelerator_type=["B200", "H100"])()
        """,
        before=HELPERS,
    )
    assert run.wait() == "success"
    assert run.value("labelled") == recorded(run, "labelled")
    assert [run.attempts(name)[0]["gpus"] for name in ("labelled", "named")] == [0.25, 0.1265]


def test_lent_gpus_are_the_ones_that_the_ray_work_gets(node, start):
    run = start(
        f"""
        @task(num_gpus=1, lend="all", {HERE})
        def lender(number):
            import ray
            # The second goes first, and so is offered the first one's device.
            while number == 0 and not (SCRATCH / "1").exists():
                time.sleep(0.05)
            return [devices(), ray.get(ray.remote(num_gpus=1, num_cpus=0, {HERE})(meet).remote(number, 3))]
        task(meet, task_id="holder", num_gpus=1, priority_weight=2, {HERE})("holder", 3)
        lender.expand(number=[0, 1])
        """,
        before=HELPERS,
    )
    assert run.wait() == "success", run.log("lender", map_index=1)
    own = [recorded(run, "lender", index) for index in (0, 1)]
    assert [run.value("lender", map_index=index) for index in (0, 1)] == [[device, device] for device in own]
    assert len({*own, run.value("holder")}) == 3


def test_a_lease_and_a_node_agent_that_are_killed_are_replaced(cluster, node, start, tmp_path):
    eventually(lambda: cluster.available(node).get("GPU") == 4)
    run = start(f"task(meet, num_gpus=2, {HERE})('ours', 2)", before=HELPERS)
    eventually((tmp_path / "ours").exists)

    def actors(kind):
        return cluster.processes(f"ray::Rayflow{kind}")

    kept, killed = eventually(lambda: len(leases := actors("GpuLease")) == 2 and leases)
    for process in (killed, *(one for one in actors("NodeAgent") if one.ppid() == kept.ppid())):
        process.kill()
    eventually(lambda: len(leases := actors("GpuLease")) == 2 and kept in leases and killed not in leases)
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    eventually(lambda: cluster.available(node).get("GPU") == 4)


def test_a_gpu_that_another_user_of_ray_holds_is_left_alone(cluster, node, start, request):
    eventually(lambda: cluster.available(node).get("GPU") == 4)
    (theirs,) = cluster.take_gpu(node)
    request.addfinalizer(cluster.give_back)
    run = start(f"task(meet, num_gpus=1, {HERE}).partial(count=3).expand(name=range(3))", before=HELPERS)
    assert run.wait() == "success"
    printed = [run.value("meet", map_index=index) for index in range(3)]
    assert printed == [recorded(run, "meet", index) for index in range(3)] and sorted([*printed, theirs]) == NAMES


def test_a_running_tasks_gpu_is_shown_by_its_name_and_ray_gives_it_to_nobody_else(
    rayflow, cluster, node, start, tmp_path, request
):
    run = start(f"task(meet, num_gpus=0.5, {HERE})('ours', 2)", before=HELPERS)
    eventually((tmp_path / "ours").exists)
    (theirs,) = cluster.take_gpu(node)
    request.addfinalizer(cluster.give_back)
    page = rayflow.http.get(f"{rayflow.url}/cluster").text
    (tmp_path / "go").touch()
    assert run.wait() == "success" and run.value("meet") != theirs
    assert f">device {run.value('meet')}<" in page


def test_ranks_with_two_gpus_each_find_theirs_by_local_rank(cluster, node, start):
    # Or a GPU that is still being given back would make the gang start again.
    eventually(lambda: cluster.available(node).get("GPU") == 4)
    run = start(f"""
        @task(num_workers=2, num_gpus=2, {HERE})
        def rank():
            first, step = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
            print(*os.environ["CUDA_VISIBLE_DEVICES"].split(",")[first::step])
        rank()
    """)
    assert run.wait() == "success"
    assert {one["rank"]: [NAMES[device] for device in one["devices"]] for one in run.attempts("rank")} == {
        rank: run.log("rank", rank=rank).split() for rank in (0, 1)
    }
