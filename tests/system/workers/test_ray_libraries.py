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


@pytest.mark.slow
def test_ray_is_never_shown_a_tasks_variables_and_its_ray_work_has_them(rayflow, start):
    rayflow.require_ray()
    run = start("""
        @task(runtime_env={"env_vars": {"COLOUR": "ultramarine", "SHADE": "dark", "OMP_NUM_THREADS": "3"}})
        def paint():
            import ray
            from ray._private import state
            read = ray.remote(lambda: [os.environ[name] for name in ("COLOUR", "SHADE", "OMP_NUM_THREADS")])
            found = ray.get(read.options(runtime_env={"env_vars": {"SHADE": "light"}}).remote())
            head = state.state._connect_and_get_accessor()
            shown = b"".join([*head.get_actor_table(None, None), *head.get_job_table()])
            return [found, b"OMP_NUM_THREADS" in shown, b"ultramarine" in shown]
        paint()
    """)
    assert run.wait() == "success", run.log("paint")
    assert run.value("paint") == [["ultramarine", "light", "3"], True, False]
