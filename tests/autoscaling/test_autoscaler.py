"""Under Ray's own autoscaler, from no nodes but the head."""

import os
import signal
import subprocess
import sys

import pytest

from tests.deployment import Deployment, eventually
from tests.metadata_service import MetadataService
from tests.ray_cluster import RayCluster

pytestmark = pytest.mark.slow

NODE_TYPES = {
    "cpu": {"resources": {"CPU": 2}, "max_workers": 2},
    "gpu": {"resources": {"GPU": 2}, "max_workers": 2},
    "night": {"resources": {"GPU": 1, "tape": 1}, "labels": {"queue": "night"}, "max_workers": 1},
    "sold-out": {"resources": {"rare": 1}, "max_workers": 1},
    "spot": {"resources": {"spot": 1}, "max_workers": 1},
    "trainer": {
        "resources": {"CPU": 4},
        "labels": {"rayflow/image": "example.com-team-trainer-1.2"},
        "max_workers": 1,
        "node_config": {"seconds_to_start": 8},
    },
}
NODE = """
def node():
    import ray
    return ray.get_runtime_context().get_node_id()

def hold(index):
    (SCRATCH / f"began-{index}").touch()
    while not (SCRATCH / "go").exists():
        time.sleep(0.1)
    return node()
"""
NONE_CAN = "No node is coming: Ray's autoscaler has no node type for it, or may add no more."


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(node_types=NODE_TYPES) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def metadata():
    with MetadataService("aws") as service:
        yield service


@pytest.fixture(scope="module")
def rayflow(cluster, metadata, postgres, tmp_path_factory):
    """It takes its nodes for pods."""
    settings = {"ray__address": cluster.address, "database__sql_alchemy_conn": postgres.new_database()}
    settings |= {"spot__notices": "gcp,aws", "spot__metadata_url": metadata.url}
    deployment = Deployment(tmp_path_factory.mktemp("autoscaled"), **settings)
    deployment.environ |= cluster.environ | {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    with deployment.watched():
        yield deployment


def types_in(cluster):
    return sorted(cluster.worker_nodes().values())


def why(run, task_id, map_index=-1):
    found = run.get(f"/taskInstances/{task_id}/{map_index}/dependencies")["dependencies"]
    return " ".join(one["reason"] for one in found)


def test_demand_dies_with_its_leader(rayflow, cluster, start):
    run = start(
        """
        task(node, num_gpus=8)()
        task(node, task_id="gang", num_gpus=1, num_workers=3, placement_strategy="STRICT_PACK")()
        """,
        before=NODE,
    )
    eventually(lambda: len(cluster.demand()) == 2)
    eventually(lambda: why(run, "node") == f"No node has 8 GPU. {NONE_CAN}")
    eventually(lambda: NONE_CAN in why(run, "gang"))
    # So that it cannot start another scheduler.
    os.kill(supervisor := rayflow.pid("standalone"), signal.SIGSTOP)
    try:
        os.kill(rayflow.pid("scheduler"), signal.SIGKILL)
        eventually(lambda: not cluster.demand())
    finally:
        os.kill(supervisor, signal.SIGCONT)
    eventually(lambda: len(cluster.demand()) == 2)
    assert not cluster.worker_nodes()


def test_a_task_and_the_doctor_say_that_the_cloud_gives_no_node(rayflow, start):
    run = start("task(node, resources={'rare': 1})()", before=NODE)
    eventually(lambda: "could not get a node of the type sold-out" in why(run, "node"))
    doctor = subprocess.run(
        [sys.executable, "-m", "rayflow", "doctor"], env=rayflow.environ, capture_output=True, text=True, check=False
    )
    assert "ok       autoscaler: It is running." in doctor.stdout
    assert "problem  autoscaler: Ray's autoscaler could not get a node of the type sold-out" in doctor.stdout


def test_a_sweep_wider_than_the_maximum_finishes_beside_an_impossible_request_though_the_leader_is_killed(
    rayflow, cluster, start, tmp_path
):
    impossible = start("task(node, num_gpus=8)()", before=NODE, suffix="_impossible")
    run = start("task(hold, num_gpus=1, queue='default').expand(index=range(9))", before=NODE)
    eventually(lambda: len(list(tmp_path.glob("began-*"))) == 4)
    eventually(lambda: NONE_CAN in why(run, "hold", 8))
    assert "It waits for 1 GPU to be free" in why(run, "hold", 8)
    os.kill(rayflow.pid("scheduler"), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    assert {len(run.attempts("hold", index)) for index in range(9)} == {1}
    eventually(lambda: not cluster.worker_nodes())
    assert NONE_CAN in why(impossible, "node")


def test_a_gang_gets_the_nodes_that_its_strategy_needs_and_a_queue_those_of_its_label(cluster, start, tmp_path):
    run = start(
        """
        @task(num_workers=2, num_gpus=1, placement_strategy="STRICT_SPREAD")
        def ranks():
            return hold(node())
        ranks()
        task(hold, task_id="night", num_gpus=1, queue="night")("night")
        """,
        before=NODE,
    )
    eventually(lambda: len(list(tmp_path.glob("began-*"))) == 3)
    types = cluster.worker_nodes()
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    assert sorted(types.values()) == ["gpu", "gpu", "night"]
    assert types[run.value("night")] == "night"


def test_a_gang_of_fractions_gets_a_card_for_each_that_cannot_share(start):
    assert start("task(node, num_gpus=0.6, num_workers=3)()", before=NODE).wait() == "success"


def test_training_on_a_node_with_a_spot_notice_saves_moves_and_repeats_no_step(metadata, start, tmp_path):
    run = start(
        """
        @task(resources={"spot": 1}, retries=0)
        def train(checkpoint):
            first = step = checkpoint.load() or 0
            while not first or step < first + 5:
                with (SCRATCH / "steps").open("a") as steps:
                    print(step, file=steps)
                step += 1
                time.sleep(0.05)
                if checkpoint.is_draining:
                    checkpoint.save(step)
                    (SCRATCH / "saved").touch()
                    raise Preempted
            return step
        train()
        """
    )
    eventually((tmp_path / "steps").exists)
    metadata.notice = "terminate"
    eventually((tmp_path / "saved").exists)
    metadata.notice = None  # The next node asks the same stand-in.
    assert run.wait() == "success"
    assert (tmp_path / "steps").read_text().split() == [str(step) for step in range(run.value("train"))]
    first, second = run.attempts("train")
    assert (first["cause"], second["try_number"]) == ("preempted", 1)
    assert first["node"] != second["node"]


def test_an_image_gets_its_worker_group_which_takes_no_other_task_and_one_with_no_group_is_refused(cluster, start):
    run = start(
        """
        def on(image):
            return {"KubernetesExecutor": {"image": image}}
        own = task(node, task_id="own", executor_config=on("example.com/team/trainer:1.2"))()
        # The group's one pod is coming for another task, and will have no room for this one beside it.
        task(node, task_id="wide", num_cpus=4, executor_config=on("example.com/team/trainer:1.2"))()
        own >> task(node, task_id="usual", num_cpus=1)()
        task(node, task_id="unknown", executor_config=on("example.com/team/trainer:1.3"), retries=3)()
        """,
        before=NODE,
    )
    run.wait_for("own", "success")
    assert cluster.worker_nodes()[run.value("own")] == "trainer"
    assert run.wait() == "failed"
    assert run.instance("wide")["state"] == "success"
    assert cluster.worker_nodes()[run.value("usual")] == "cpu"
    reason = run.instance("unknown")["reason"]
    assert "rayflow/image=example.com-team-trainer-1.3" in reason
    assert "an image needs a worker group of its own" in reason


def test_tasks_that_ask_for_nothing_get_a_node_and_their_backlog_gets_more(cluster, start, tmp_path):
    # A gang of these needs no CPU for each rank.
    assert start("task(node, num_workers=5)()", before=NODE, suffix="_one").wait() == "success"
    assert types_in(cluster).count("cpu") == 1
    busy = "def busy(index):\n    while not (SCRATCH / 'go').exists():\n        sum(range(10_000))"
    run = start("task(busy).expand(index=range(40))", "max_active_tasks=40", before=busy)
    eventually(lambda: types_in(cluster).count("cpu") == 2)
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    eventually(lambda: not cluster.worker_nodes(), 150)
