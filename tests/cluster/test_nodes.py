"""Choosing among nodes, and losing them."""

import pytest

from tests.deployment import eventually, is_alive
from tests.extras import needs

pytestmark = pytest.mark.slow

NODE = """
def node():
    import ray
    return ray.get_runtime_context().get_node_id()
"""


def test_each_kind_of_request_finds_its_node(cluster, start):
    run = start(
        """
        where = task(node)
        where.override(task_id="plain")()
        where.override(task_id="accelerator", accelerator_type="H100")()
        where.override(task_id="label", label_selector={"zone": "in(b,c)"})()
        where.override(task_id="not_label", label_selector={"zone": "!b"}, num_cpus=1)()
        where.override(task_id="custom", resources={"tape": 1})()
        where.override(task_id="queue", queue="night")()
        where.override(task_id="airflow", resources={"gpus": 1, "ram": 64})()
        where.override(task_id="config", executor_config={"RayExecutor": {"num_gpus": 0.5}})()
        task(lambda: "ray" in sys.modules, task_id="local", executor="LocalExecutor")()
        task(lambda: dag.timezone.name, task_id="setting")()
        """,
        before=NODE,
    )
    assert run.wait() == "success"
    assert {run.value(name) for name in ("accelerator", "label", "custom", "queue", "airflow", "config")} == {
        cluster.gpu_node
    }
    assert (run.value("not_label"), run.value("local"), run.value("setting")) == (cluster.cpu_node, False, "Asia/Tokyo")
    assert run.value("plain") in (cluster.cpu_node, cluster.gpu_node)


def test_a_request_that_no_node_holds_is_shown_to_the_autoscaler_and_runs_when_one_comes(cluster, start):
    run = start("task(node, num_gpus=4, accelerator_type='B200')()", before=NODE)
    eventually(lambda: run.instance("node")["reason"] == "No node has the accelerator B200.")
    eventually(lambda: {"GPU": 4, "accelerator_type:B200": 0.001} in cluster.demand())
    added = cluster.add_node(num_cpus=0, num_gpus=4, labels={"ray.io/accelerator-type": "B200"})
    assert (run.wait(), run.value("node")) == ("success", added)
    eventually(lambda: not cluster.demand())
    cluster.kill_node(added, gracefully=True)


def test_a_task_behind_other_users_work_is_shown_to_the_autoscaler_and_moves_to_the_new_node(cluster, start):
    nodes = [cluster.add_node(num_cpus=0, resources={"licence": 1})]
    cluster.take(resources={"licence": 1})
    run = start("task(node, resources={'licence': 1})()", before=NODE)
    eventually(lambda: {"licence": 1} in cluster.demand())
    assert "for what other users of Ray hold" in str(run.get("/taskInstances/node/dependencies"))
    nodes.append(cluster.add_node(num_cpus=0, resources={"licence": 1}))
    assert (run.wait(), run.value("node")) == ("success", nodes[1])
    cluster.give_back()
    for node in nodes:
        cluster.kill_node(node, gracefully=True)


def test_ranks_are_spread_or_packed(start):
    run = start(
        """
        @task(num_workers=2)
        def ranks(name):
            (SCRATCH / f"{name} {os.environ['RANK']} {node()} {os.environ['LOCAL_RANK']}").touch()
            while len(found := sorted(SCRATCH.glob(f"{name} *"))) < 2:
                time.sleep(0.02)
            nodes, local_ranks = zip(*(path.name.split()[2:] for path in found))
            return [len(set(nodes)), list(local_ranks)]
        ranks.override(task_id="spread", placement_strategy="STRICT_SPREAD")("s")
        ranks.override(task_id="pack", num_cpus=1)("p")
        """,
        before=NODE,
    )
    assert run.wait() == "success"
    assert (run.value("spread"), run.value("pack")) == ([2, ["0", "0"]], [1, ["0", "1"]])


TRAINING = """
@task(resources={"spot": 1}, retries=0, on_failure_callback=lambda context: (SCRATCH / "alarm").touch())
def train(checkpoint):
    epoch = checkpoint.load() or 0
    if epoch == LAST:
        return epoch
    checkpoint.save(epoch + 1)
    (SCRATCH / f"epoch-{epoch}").touch()
    while not (LEAVES and checkpoint.is_draining):
        time.sleep(0.05)
    raise Preempted
train()
"""


def test_training_with_no_retries_survives_its_node_being_killed_three_times(cluster, start, tmp_path):
    node = cluster.add_node(num_cpus=0, resources={"spot": 1})
    run = start(TRAINING, before="LAST, LEAVES = 3, False")
    for epoch, gracefully in enumerate([False, True, False]):
        eventually((tmp_path / f"epoch-{epoch}").exists)
        cluster.kill_node(node, gracefully)
        node = cluster.add_node(num_cpus=0, resources={"spot": 1})
    assert (run.wait(), run.value("train")) == ("success", 3)
    assert [(one["try_number"], one["cause"]) for one in run.attempts("train")] == [(1, "node_lost")] * 3 + [(1, None)]
    assert not (tmp_path / "alarm").exists()
    cluster.kill_node(node, gracefully=True)


@pytest.mark.parametrize("leaves", [True, False], ids=["it_leaves", "it_is_killed"])
def test_a_drained_node_is_a_preemption(cluster, start, tmp_path, leaves):
    first = cluster.add_node(num_cpus=0, resources={"spot": 1})
    run = start(TRAINING, before=f"LAST, LEAVES = 1, {leaves}")
    eventually((tmp_path / "epoch-0").exists)
    cluster.drain_node(first)
    second = cluster.add_node(num_cpus=0, resources={"spot": 1})
    if not leaves:
        cluster.kill_node(first)
    assert run.wait() == "success"
    assert [(one["cause"], one["node"]) for one in run.attempts("train")] == [("preempted", first), (None, second)]
    cluster.kill_node(second, gracefully=True)
    if leaves:
        cluster.kill_node(first, gracefully=True)


@needs("torch")
def test_a_gang_with_one_rank_on_a_drained_node_stops_at_one_step_and_goes_on_from_it(cluster, start, tmp_path):
    nodes = [cluster.add_node(num_cpus=0, resources={"spot": 1}) for _ in range(2)]
    run = start("""
        @task(num_workers=2, resources={"spot": 1}, retries=0)
        def train(checkpoint):
            import torch
            torch.distributed.init_process_group("gloo")
            first = step = checkpoint.load() or 0
            while not first or step < first + 3:
                with (SCRATCH / f"steps-{os.environ['RANK']}").open("a") as steps:
                    print(step, file=steps)
                step += 1
                time.sleep(0.05)
                is_draining = torch.tensor(int(checkpoint.is_draining))
                torch.distributed.all_reduce(is_draining)
                if is_draining:
                    checkpoint.save(step)
                    torch.distributed.barrier()
                    raise Preempted
            return step
        train()
    """)
    eventually((tmp_path / "steps-1").exists, 120)
    cluster.drain_node(nodes[1])
    nodes.append(cluster.add_node(num_cpus=0, resources={"spot": 1}))
    assert run.wait() == "success"
    every_step = [str(step) for step in range(run.value("train"))]
    assert [(tmp_path / f"steps-{rank}").read_text().split() for rank in range(2)] == [every_step] * 2
    for node in nodes:
        cluster.kill_node(node, gracefully=True)


def test_after_a_kill_no_process_or_placement_group_is_left(rayflow, cluster, start):
    run = start("""
        @task
        def parent(ti):
            import ray

            @ray.remote(num_cpus=0)
            class Child:
                def reserve(self):
                    ray.util.placement_group([{"GPU": 1}]).wait()
                    return os.getpid()

            child = Child.remote()
            ray.util.placement_group([{"GPU": 1}]).wait()
            ray.get(ray.remote(num_cpus=0)(lambda: ray.util.placement_group([{"GPU": 64}])).remote())
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            ti.xcom_push("pids", [os.getpid(), daemon.pid, ray.get(child.reserve.remote())])
            time.sleep(600)
        parent()
    """)
    eventually(lambda: run.get("/taskInstances/parent/xcomEntries")["total_entries"])
    assert len(cluster.placement_groups()) == 3
    rayflow.call("PATCH", run.path, {"state": "failed"})
    eventually(lambda: not any(map(is_alive, run.value("parent", "pids"))) and not cluster.placement_groups())


def test_a_node_with_no_work_is_left_empty_for_the_autoscaler_to_remove(cluster, start):
    node = cluster.add_node(num_cpus=0, num_gpus=1, labels={"kind": "spare"})
    assert start("task(lambda: None, task_id='t', num_gpus=1, label_selector={'kind': 'spare'})()").wait() == "success"
    eventually(lambda: cluster.is_idle(node))
    cluster.kill_node(node, gracefully=True)
