"""The callbacks on a real GPU, whose random generator and mixed precision have states of their own."""

from pathlib import Path

import pytest

from tests.extras import needs

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

TRAININGS = (Path(__file__).parents[1] / "integrations/trainings.py").read_text()
ON_THE_GPU = {"lightning": {"accelerator": "gpu", "precision": "bf16-mixed"}, "transformers": {"use_cpu": False}}


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("lightning", marks=needs("lightning")),
        pytest.param("transformers", marks=needs("transformers", "accelerate")),
    ],
)
def test_a_training_that_is_killed_goes_on_to_the_same_weights_and_has_one_curve(rayflow, start, library):
    rayflow.write("trainings.py", TRAININGS)
    run = start(f"""
        @task(num_gpus=1, retries=1, retry_delay=0)
        def fit(ti):
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            import torch
            import trainings

            torch.use_deterministic_algorithms(True, warn_only=True)
            steps, settings = [], {ON_THE_GPU[library]}

            def on_step(step):
                steps.append(step)
                if step == 6 and ti.try_number == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

            broken = trainings.with_{library}({{"every_n_steps": 5}}, on_step, **settings)
            unbroken = trainings.with_{library}(None, lambda _: None, **settings)
            return [broken, unbroken, steps, torch.cuda.max_memory_allocated()]

        fit()
    """)
    assert run.wait() == "success", run.log("fit", 2)
    broken, unbroken, steps, memory = run.value("fit")
    assert (broken, steps) == (unbroken, list(range(5, 12)))
    assert memory > 0
    first = int(library == "transformers")
    curves = run.get("/taskInstances/fit/metrics", name="loss")["metrics"]
    assert [curve["steps"] for curve in curves] == [list(range(first, first + 12))]
