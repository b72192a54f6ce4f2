import pytest

from rayflow.core.changes import Changes
from rayflow.core.runs import callbacks
from rayflow.model.protocol.callbacks import DagCallback, DeadlineCallback, TaskCallback
from rayflow.model.states import RunState, TaskState
from tests.core.harness import NOW, dag, new_run, task


@pytest.mark.parametrize(
    ("wanted", "columns"),
    [
        (TaskCallback("a", 3, 2, TaskState.UP_FOR_RETRY, "it died"), ("task_retry", "a", 3, 2, "it died")),
        (TaskCallback("a", -1, 1, TaskState.FAILED), ("task_failure", "a", -1, 1, None)),
        (TaskCallback("a", -1, 1, TaskState.SUCCESS), ("task_success", "a", -1, 1, None)),
        (DagCallback(RunState.FAILED, "timed_out"), ("dag_failure", "", -1, 0, "timed_out")),
        (DagCallback(RunState.SUCCESS, "success"), ("dag_success", "", -1, 0, "success")),
        (DeadlineCallback(2, NOW), ("deadline", "", 2, 0, "2024-01-01T00:00:00+00:00")),
    ],
)
def test_a_request_is_stored_as_released_databases_have_it_and_reads_back(wanted, columns):
    changes = Changes(NOW, callbacks.placeholder_ids())
    callbacks.order(new_run(dag("d", task("a"))), wanted, changes)
    (row,) = changes.attempts.values()
    assert (row.callback, row.task_id, row.map_index, row.try_number, row.error) == columns
    assert callbacks.request_of(row) == wanted
