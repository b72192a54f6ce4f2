import math

import pytest

from tests.gpu.test_cuda_process import ask_the_driver

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("num_gpus", [0.5, 1, 2])
def test_a_rank_picks_its_own_gpu_and_finds_its_arguments_there(rayflow, start, tmp_path, num_gpus):
    (node,) = rayflow.get("/cluster")["nodes"]
    if node["resources"].get("GPU", 0) < (needed := math.ceil(2 * num_gpus)):
        pytest.skip(f"It takes {needed} GPUs")
    run = start(f"""
        @task(num_gpus=0.5)
        def make():
            import torch

            model = torch.nn.Linear(2, 1).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(2, device="cuda")).sum().backward()
            optimizer.step()
            return model, optimizer, torch.zeros(0, 4, device="cuda")

        @task(num_workers=2, num_gpus={num_gpus})
        def rank(made):
            import torch

            model, optimizer, empty = made
            torch.cuda.set_device(own := int(os.environ["LOCAL_RANK"]))
            tensors = model.weight, optimizer.state[model.weight]["exp_avg"], empty
            assert [one.device.index for one in tensors] == [own] * 3
            assert [one for one in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(one)] == [own]
            model(torch.ones(2, device="cuda"))
            (SCRATCH / os.environ["RANK"]).write_text(str(torch.cuda.get_device_properties(own).uuid))

        @task
        def without_gpu(made):
            return [made[0].weight.device.type, made[2].device.type]

        rank(made := make())
        without_gpu(made)
    """)
    assert run.wait() == "success", [one["error"] for one in run.instances()]
    assert run.value("without_gpu") == ["cpu", "cpu"]
    for attempt in run.attempts("rank"):
        own = ask_the_driver("uuid", attempt["devices"][0])
        assert own == f"GPU-{(tmp_path / str(attempt['rank'])).read_text()}"
