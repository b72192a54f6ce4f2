from pathlib import Path

import pytest

from tests.extras import needs


@pytest.mark.slow
@needs("torch")
@pytest.mark.parametrize("name, last", [("torch_training", "evaluate"), ("batch_inference", "score")])
def test_the_pytorch_examples_learn(rayflow, name, last):
    rayflow.require_ray()
    rayflow.write(f"{name}.py", (Path(__file__).parents[3] / "dags" / f"{name}.py").read_text())
    rayflow.unpause(name)
    run = rayflow.trigger(name)
    assert run.wait() == "success", [one["error"] for one in run.instances()]
    assert run.value(last) > 0.9
