"""On two CPUs, with the calling task asking for both."""

import pytest

from tests.extras import needs

SLOW = [pytest.mark.slow, needs("pyarrow", "torch")]
HELPER = "def double(number):\n    return 2 * number\n"
BODIES = {
    "remote": """
        import ray
        return sum(ray.get([ray.remote(double).remote(number) for number in range(4)]))
    """,
    "data": """
        import ray.data
        return ray.data.range(4).map(lambda row: {"id": double(row["id"])}).sum("id")
    """,
    "tune": """
        from ray import tune
        space, place = {"number": tune.grid_search([2, 6])}, tune.RunConfig(storage_path=str(SCRATCH))
        tuner = tune.Tuner(lambda config: {"score": double(config["number"])}, param_space=space, run_config=place)
        return tuner.fit().get_best_result("score", "max").metrics["score"]
    """,
    "train": """
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        def loop():
            (SCRATCH / "result").write_text(str(double(6)))
        place = RunConfig(storage_path=str(SCRATCH))
        TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=1), run_config=place).fit()
        return int((SCRATCH / "result").read_text())
    """,
}


@pytest.mark.parametrize("library", ["remote", *(pytest.param(name, marks=SLOW) for name in ("data", "tune", "train"))])
def test_ray_work_inside_a_task_does_not_deadlock(rayflow, start, library):
    rayflow.require_ray()
    run = start("work()", before=f"{HELPER}\n@task(num_cpus=2)\ndef work():{BODIES[library]}")
    assert run.wait() == "success", run.log("work")
    assert run.value("work") == 12
