import json
import os
import subprocess
import sys
import time

import pytest

from rayflow.doctor import gpus
from rayflow.doctor.findings import clock_finding
from tests.deployment import environment
from tests.extras import needs


@pytest.mark.parametrize(
    ("offset", "text"),
    [(0, "It agrees"), (60, "It is 60 s ahead of this machine's"), (-3600, "It is 3600 s behind this machine's")],
)
def test_a_clock_is_compared_with_this_machines(offset, text):
    assert clock_finding("clock", lambda: time.time() + offset).text.startswith(text)


def test_each_broken_part_is_named_and_the_others_are_still_checked(tmp_path):
    (tmp_path / "file").touch()
    environ = environment(
        tmp_path,
        database__sql_alchemy_conn="postgresql://someone:hidden-word@127.0.0.1:9/rayflow",
        core__storage=tmp_path / "file/storage",
        core__execution_api_server_url="localhost/execution",
    )
    command = [sys.executable, "-m", "rayflow", "doctor", "--output=json"]
    ended = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    problems = {one["subject"]: one["text"] for one in json.loads(ended.stdout) if one["verdict"] == "problem"}
    assert (ended.returncode, list(problems)) == (1, ["database", "storage", "API server"])
    assert "Connection refused" in problems["database"]
    assert "[core] storage" in problems["storage"]
    assert "is not an HTTP URL" in problems["API server"]
    assert "hidden-word" not in ended.stdout + ended.stderr


def node_with_cards(free):
    """It has no driver, so only that is made up. Its jobs run here."""

    def run(function, gpu):
        return gpus.Survey("580", ["a", "b"], [], has_torch=True) if function is gpus.survey else function()

    return gpus.GpuNode("node", 2, free, run)


def test_busy_gpus_are_left_alone():
    [finding] = gpus.check([node_with_cards(free=0)])
    assert (finding.verdict, finding.text.endswith("since all are busy.")) == ("note", True)


@pytest.mark.slow
@needs("torch")
def test_the_jobs_run_on_each_node_and_across_ranks():
    one, all_reduce = gpus.check([node_with_cards(free=2)], device="cpu")
    assert (one.verdict, all_reduce.text) == ("ok", "An all-reduce gave the right sum. Ranks: 2. Nodes: 1.")


@pytest.mark.slow
@needs("torch")
def test_a_job_that_fails_gives_pytorchs_reason(monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    [finding] = gpus.check([node_with_cards(free=2)])
    assert finding.verdict == "problem"
    assert "A small CUDA job failed: " in finding.text
    assert "CUDA" in finding.text.partition("failed: ")[2] or "NVIDIA" in finding.text
