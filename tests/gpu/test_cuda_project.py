import pytest

from tests.extras import needs
from tests.projects import Project

pytestmark = [pytest.mark.gpu, needs("torch")]

TRAINING = """
    from pathlib import Path
    import torch

    def fit():
        model = torch.nn.Linear(int(open("size.txt").read()), 1).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(model.in_features).cuda()).sum().backward()
        optimizer.step()
        Path("outputs").mkdir()
        torch.save(model.state_dict(), "outputs/model.pt")
        return Path("outputs")
"""
SCRIPT = """
    @task(num_gpus=1, cache=True)
    def fit():
        from kit import training
        return training.fit()

    @task
    def size(folder):
        import torch
        return torch.load(folder / "model.pt", map_location="cpu")["weight"].numel()

    with DAG("cached_on_a_gpu") as made:
        size(fit())
    run = Client().submit(made)
    show(size=run.result("size"), reason=run.task_instances("fit")[0].cache_reason)
"""


def test_a_model_that_was_trained_on_a_gpu_is_reused_until_its_config_changes(rayflow, tmp_path):
    project = Project(tmp_path / "project", {"src/kit/__init__.py": "", "src/kit/training.py": TRAINING})
    facts = []
    for edit in ({"size.txt": "3"}, {"README.md": "Unrelated"}, {"size.txt": "4"}):
        project.write(edit)
        facts.append(project.script(rayflow, SCRIPT))
    assert [one["size"] for one in facts] == [3, 3, 4]
    assert facts[1]["reason"].startswith("Reused") and "size.txt has changed" in facts[2]["reason"], facts
