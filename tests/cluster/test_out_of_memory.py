import pytest

from tests.deployment import eventually
from tests.memory import Container, threshold_leaving

pytestmark = pytest.mark.slow


@pytest.mark.alone
def test_a_task_that_fills_its_node_reruns_with_twice_as_much_and_its_neighbour_lives(cluster, start, tmp_path):
    """The node's memory monitor has its limit a little above what is in use, so nothing real runs short."""
    run = start("""
        @task(resources={"tight": 1})
        def neighbour():
            (SCRATCH / "there").touch()
            while not (SCRATCH / "done").exists():
                time.sleep(0.05)

        @task(memory="1GiB", max_memory="8GiB", resources={"tight": 1})
        def hungry():
            import ray
            if ray.get_runtime_context().get_assigned_resources()["memory"] < 2 * 2**30:
                ballast = []
                while len(ballast) < 160:
                    ballast += [b"x" * 50 * 2**20] if (SCRATCH / "there").exists() else []
                    time.sleep(0.05)
            (SCRATCH / "done").touch()
        neighbour(), hungry()
    """)
    tight = cluster.add_node(
        num_cpus=0, resources={"tight": 2}, memory=4 * 2**30, env_vars=threshold_leaving(3 * 2**30)
    )
    assert run.wait() == "success"
    found = [(one["try_number"], one["cause"], one["memory"]) for one in run.attempts("hungry")]
    assert found == [(1, "out_of_memory", 2**30), (1, None, 2**31)]
    assert len(run.attempts("neighbour")) == 1
    cluster.kill_node(tight, gracefully=True)


def test_a_container_that_dies_nearly_full_fails_its_task_for_lack_of_memory(cluster, start, tmp_path):
    container = Container(tmp_path / "container", 2**30)
    node = cluster.add_node(num_cpus=0, resources={"boxed": 1}, env_vars=container.variables())
    run = start("""
        @task(resources={"boxed": 1}, memory="64MiB")
        def hungry(ti):
            from rayflow.worker import children, folders
            from rayflow.worker.agent.memory.shares import suspicion_of

            ballast, folder = b"x" * 2**27, folders.WorkerFolder(Path(os.environ[children.WORKER_VARIABLE]))
            while not suspicion_of(folder, ti.order.attempt_id):
                time.sleep(0.05)
            # The scheduler hears of both in the same answer.
            ti.xcom_push("seen", True)
            time.sleep(600)
        hungry()
    """)
    container.fill_to(0.9)
    eventually(lambda: run.get("/taskInstances/hungry/xcomEntries")["xcom_entries"])
    cluster.kill_node(node)
    assert run.wait() == "failed"
    (attempt,) = run.attempts("hungry")
    assert attempt["cause"] == "out_of_memory" and "node was lost" in attempt["error"]
