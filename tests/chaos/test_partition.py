import pytest

from tests.extras import needs
from tests.machines import run_isolated

pytestmark = pytest.mark.slow


@needs("moto", "s3fs")
@pytest.mark.timeout(600)
def test_a_node_that_is_cut_off_loses_its_task_and_its_late_result_is_refused(own_postgres, tmp_path):
    seen = run_isolated("tests.chaos.partition", tmp_path, own_postgres.new_database())
    assert seen["alive"] == [False, True], "the launcher's restart replaces Rayflow"
    assert (seen["state"], seen["value"]) == ("success", ["successor", "first"])
    assert seen["attempts"] == [[1, "node_lost"], [1, None]]
    assert "the first attempt's log" in seen["log"]
