import os
import shutil

import pytest

from tests.machines import run_isolated

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not (shutil.which("podman") and shutil.which("runc")) and "CI" not in os.environ, reason="No Podman"
)
def test_a_task_in_an_image_has_all_that_others_have_and_an_image_that_cannot_run_is_refused(tmp_path):
    seen = run_isolated("tests.deploy.containers", tmp_path)
    usual = {"checkpoint": "kept", "variable": "abc", "key": "a key", "timezone": "Asia/Tokyo"}
    assert seen["cpu"] == usual | {"module": "one", "data": 3_000_000, "gpus": ["", None]}
    assert seen["gpu"] == usual | {"module": "two", "data": 0, "gpus": ["0", "yes"]}
    assert "a line from the container" in seen["logs"]
    assert "last words" in seen["logs"]
    assert "3" in seen["die"]
    assert "The image localhost/missing does not run" in seen["missing"]
    assert "and Rayflow 0.0.7. An image needs" in seen["old"]
