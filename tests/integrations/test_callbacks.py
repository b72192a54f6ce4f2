"""The callbacks, with the real libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.extras import needs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# By case, the first step that the retry takes.
FIRST_RETRIED = {
    "lightning": {
        "after an epoch": 4,
        "in the first epoch": 2,
        "own generator": 6,
        "loader with workers": 6,
        "accumulating": 3,
        "by steps": 5,
        "by steps, after an epoch": 4,
        "draining": 6,
        "after stopping early": None,
        "two folds": 8,
        "another rate": 0,
    },
    "transformers": {"its own saves": 5, "after an epoch": 4, "best and early": 8, "draining": 3},
}


@needs("lightning", "transformers", "accelerate")
@pytest.mark.parametrize("library", FIRST_RETRIED)
def test_a_retry_goes_on_from_the_checkpoint_and_ends_as_a_training_with_no_callback_does(library, tmp_path):
    environ = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "RAYFLOW_HOME": str(tmp_path / "home")}
    command = [sys.executable, "-m", "tests.integrations.cases", library]
    ended = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-5000:]
    expected = {name: {"is_same": True, "first_retried": step} for name, step in FIRST_RETRIED[library].items()}
    assert json.loads(ended.stdout.splitlines()[-1]) == expected, ended.stderr[-5000:]
