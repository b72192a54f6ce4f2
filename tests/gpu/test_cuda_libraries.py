from pathlib import Path

import pytest

from tests.extras import needs

pytestmark = pytest.mark.gpu

# Each gives 6.
BODIES = {
    "loader": """
        import torch
        total = torch.zeros(1, device="cuda")
        for batch in torch.utils.data.DataLoader(range(4), num_workers=2, pin_memory=True, collate_fn=collate):
            total += batch.cuda(non_blocking=True)
        return total.item()
    """,
    "spawn": """
        import torch
        total = torch.zeros(1, device="cuda")
        torch.multiprocessing.spawn(add_six, (total,))
        return total.item()
    """,
    "compile": """
        import torch
        return torch.compile(lambda x: (2 * x).sum())(torch.ones(3, device="cuda")).item()
    """,
    "jax": """
        import jax
        assert jax.default_backend() == "gpu"
        return float(jax.numpy.arange(4).sum())
    """,
    "cupy": """
        import cupy
        return float(cupy.arange(4).sum())
    """,
    "transformers": """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=6)).cuda()
        return model(torch.tensor([[1, 2]], device="cuda")).logits.shape[-1]
    """,
}
OPTIONAL = ("jax", "cupy", "transformers")
HELPERS = """
def collate(numbers):
    import torch
    return torch.tensor(numbers)

def add_six(rank, total):
    import torch
    total += 6
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(*{name} & set(OPTIONAL))) for name in BODIES])
def test_a_library_uses_the_gpu_in_a_first_attempt_and_in_a_later_one(start, name):
    run = start("work() >> work()", before=f"{HELPERS}\n@task(num_gpus=1)\ndef work():{BODIES[name]}")
    assert run.wait() == "success", run.log("work") + run.log("work__1")
    assert (run.value("work"), run.value("work__1")) == (6, 6)


RAY_BODIES = {
    "num_gpus=0.5": """
        import ray
        ray.get(ray.remote(num_gpus=0.5)(note_device).remote())
    """,
    "num_gpus=1": """
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        scale, place = ScalingConfig(num_workers=1, use_gpu=True), RunConfig(storage_path=str(SCRATCH))
        TorchTrainer(note_device, scaling_config=scale, run_config=place).fit()
    """,
}
NOTE_DEVICE = """
def note_device():
    import torch
    assert torch.ones(1, device="cuda").item()
    (SCRATCH / "device").write_text(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))
"""


@pytest.mark.parametrize("request_", RAY_BODIES, ids=["remote", "train"])
def test_ray_work_computes_on_the_gpu_that_is_lent(rayflow, start, tmp_path, request_):
    rayflow.require_ray()
    own = "    import torch\n        return str(torch.cuda.get_device_properties(0).uuid)"
    run = start("work()", before=f"{NOTE_DEVICE}\n@task({request_})\ndef work():{RAY_BODIES[request_]}{own}")
    assert run.wait() == "success", run.log("work")
    assert run.value("work") == (tmp_path / "device").read_text()


@pytest.mark.parametrize(
    "name, last, old, new",
    [
        # A rank for each GPU, since NCCL lets no two share one.
        ("torch_training", "evaluate", "num_workers=2", "num_workers=1, num_gpus=1"),
        ("batch_inference", "score", "@actor(", "@actor(num_gpus=0.5, "),
    ],
)
def test_the_pytorch_examples_learn(rayflow, name, last, old, new):
    source = (Path(__file__).parents[2] / "dags" / f"{name}.py").read_text()
    assert old in source
    rayflow.write(f"{name}.py", source.replace(old, new))
    rayflow.unpause(name)
    run = rayflow.trigger(name)
    assert run.wait() == "success", [one["error"] for one in run.instances()]
    assert run.value(last) > 0.9


VALUES = {
    "dense": "torch.arange(6.0, device='cuda').reshape(2, 3).T",
    "large": "torch.ones(2**20, dtype=torch.bfloat16, device='cuda')",
    "empty": "torch.zeros(0, 4, device='cuda')",
    "sparse": "torch.eye(3, device='cuda').to_sparse()",
    "parameter": "torch.nn.Parameter(torch.ones(2, device='cuda'))",
    "subclass": "torch.ones(2, device='cuda').as_subclass(Boxes)",
    "quantized": "torch.quantize_per_tensor(torch.ones(2, device='cuda'), 0.5, 0, torch.quint8)",
}


def test_a_value_on_a_gpu_arrives_equal_on_the_readers_gpu_or_else_its_cpu(start):
    run = start(
        f"""
        @task(num_gpus=1)
        def make(source):
            return eval(source)
        def check(value, source):
            expected = eval(source.replace("'cuda'", "'cpu'"))
            torch.testing.assert_close(value.cpu(), expected)
            assert (type(value), value.requires_grad) == (type(expected), expected.requires_grad)
            return value.device.type
        for name, source in {VALUES!r}.items():
            value = make.override(task_id=f"make_{{name}}", num_gpus=0.125)(source)
            task(check, task_id=f"cuda_{{name}}", num_gpus=0.125)(value, source)
            task(check, task_id=f"cpu_{{name}}")(value, source)
        """,
        before="import torch\nclass Boxes(torch.Tensor):\n    pass",
    )
    assert run.wait() == "success", {one["task_id"]: one["error"] for one in run.instances() if one["error"]}
    for device in ("cuda", "cpu"):
        assert {name: run.value(f"{device}_{name}") for name in VALUES} == dict.fromkeys(VALUES, device)
