import psutil
import pytest

pytestmark = pytest.mark.slow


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
    memory = psutil.virtual_memory()
    limit = (memory.total - memory.available + 3 * 2**30) / memory.total
    tight = cluster.add_node(
        num_cpus=0, resources={"tight": 2}, memory=4 * 2**30, env_vars={"RAY_memory_usage_threshold": str(limit)}
    )
    assert run.wait() == "success"
    found = [(one["try_number"], one["cause"], one["memory"]) for one in run.attempts("hungry")]
    assert found == [(1, "out_of_memory", 2**30), (1, None, 2**31)]
    assert len(run.attempts("neighbour")) == 1
    cluster.kill_node(tight, gracefully=True)
