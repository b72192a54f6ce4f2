"""The page that leads from a script to a resumed sweep, followed step by step with its own code and commands."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.deployment import PASSWORD
from tests.test_docs import FENCE, ROOT

pytestmark = pytest.mark.slow


def test_the_page_does_what_it_says(rayflow, tmp_path):
    rayflow.require_ray()
    (folder := tmp_path / "work").mkdir()
    blocks = FENCE.findall((ROOT / "docs/sweep.md").read_text())
    for code in (code for language, code in blocks if language == "python"):
        (folder / code.split()[1]).write_text(code)
    first, compare, debug, resume = (code for language, code in blocks if language == "bash")
    own = {"RAYFLOW_URL": rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "RAYFLOW_HOME": str(tmp_path / "home")}

    def shell(command, exit_code=0, typed=""):
        program, *arguments = shlex.split(command)
        line = [sys.executable, *(["-m", "rayflow"] if program == "rayflow" else []), *arguments]
        environ = os.environ | own | {"COLUMNS": "200"}
        done = subprocess.run(line, cwd=folder, env=environ, input=typed, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done.stdout + done.stderr

    assert float(shell("python train.py")) > 0.9
    failed = shell(first, exit_code=1)
    assert "KeyError: 'score'" in failed
    header, *rows = (line.split() for line in shell(compare).splitlines() if "fit" in line or "accuracy" in line)
    assert len(rows) == 4 and {"0.01", "64"} <= set(rows[0]) and any("hidden" in name for name in header)
    inputs, first_digit = shell("python best.py").splitlines()
    assert "'lr': 0.01" in inputs and "'hidden': 64" in inputs and "'digit': 0" in first_digit
    assert "['model', 'accuracy']" in shell(debug, exit_code=1, typed="p list(trial)\nq\n")

    old, new = (line[1:] for language, code in blocks if language == "diff" for line in code.splitlines())
    (folder / "sweep.py").write_text((folder / "sweep.py").read_text().replace(old, new))
    resumed = shell(resume.replace("RUN_ID", failed.split()[0]))
    assert "Took over 4 task instances" in resumed
    assert float(shell("python use.py").split()[0]) > 0.9
    assert shell(compare).count("fit") == 8
