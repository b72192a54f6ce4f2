import pytest

from tests.extras import needs
from tests.machines import run_isolated

pytestmark = pytest.mark.slow


@needs("moto", "s3fs")
def test_the_pods_start_run_a_dag_and_let_a_task_save_as_they_are_evicted(postgres, tmp_path):
    seen = run_isolated("tests.deploy.pods", tmp_path, postgres.new_database())
    assert (seen["state"], seen["value"]) == ("success", [3_000_000, "saved", []])
    by_verdict = {
        verdict: [one["subject"] for one in seen["findings"] if one["verdict"] == verdict]
        for verdict in ("ok", "problem")
    }
    assert by_verdict["problem"] == ["autoscaler"], "its container was left out"
    assert sum(subject.endswith(": storage") for subject in by_verdict["ok"]) == 2
