import json
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def examine(rayflow, **variables):
    command = [sys.executable, "-P", "-m", "rayflow", "doctor", "--output=json"]
    ended = subprocess.run(
        command, env=rayflow.environ | variables, cwd=rayflow.folder, stdout=subprocess.PIPE, check=False
    )
    return ended.returncode, json.loads(ended.stdout)


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="It is about GPUs that are only declared")
def test_every_node_is_checked_and_what_is_wrong_with_one_is_said_of_it(rayflow, cluster, tmp_path):
    (tmp_path / "rayflow").mkdir()
    (tmp_path / "rayflow/__init__.py").touch()
    (tmp_path / "rayflow/version.py").write_text("__version__ = '0.0.7'")
    old = cluster.add_node(num_cpus=0, env_vars={"PYTHONPATH": str(tmp_path)})
    try:
        status, findings = examine(rayflow)
    finally:
        cluster.kill_node(old, gracefully=True)
    problems = {one["subject"].partition("(")[2]: one["text"] for one in findings if one["verdict"] == "problem"}
    assert problems.keys() == {f"{old[:8]}): Rayflow", f"{cluster.gpu_node[:8]}): GPUs"}
    assert problems[f"{old[:8]}): Rayflow"].startswith("It has 0.0.7. Install Rayflow")
    assert problems[f"{cluster.gpu_node[:8]}): GPUs"].startswith("It offers 2, and has 0.")
    well = [one["subject"].partition("): ")[2] for one in findings if cluster.cpu_node[:8] in one["subject"]]
    assert (status, well) == (1, ["Rayflow", "clock", "API server", "storage"])
    assert not list((rayflow.home / "storage/installations").glob("doctor-*"))


def test_a_wrong_token_is_a_cluster_that_cannot_be_joined(rayflow):
    status, findings = examine(rayflow, RAY_AUTH_TOKEN="wrong")
    assert (status, findings[-1]["subject"], findings[-1]["verdict"]) == (1, "Ray", "problem")
    assert "RAY_AUTH_MODE and token" in findings[-1]["text"]
