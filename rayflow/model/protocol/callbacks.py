"""Requests to run users' callbacks, which the scheduler makes when no attempt of a task is there to run them."""

from datetime import datetime

from msgspec import Struct

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import RunState, TaskState


class TaskCallback(Struct, frozen=True, tag="task"):
    """The callbacks of a task instance whose attempt died, or of a gang, where no rank knows how the others did."""

    task_id: str
    map_index: int
    try_number: int
    # Success, failed or up_for_retry.
    state: TaskState
    error: str | None = None


class DagCallback(Struct, frozen=True, tag="dag"):
    """The callbacks of a run that has ended."""

    state: RunState
    # Airflow's `context["reason"]`, such as timed_out.
    reason: str


class DeadlineCallback(Struct, frozen=True, tag="deadline"):
    """The callback of a deadline that a run has missed."""

    # Its place among the DAG's deadlines.
    number: int
    due_at: datetime


class ListenerCall(Struct, frozen=True, tag="listeners"):
    """A hook of the listeners, for a run's new state, or for one that a task instance was given from outside."""

    state: str
    message: str
    # Empty for the run itself.
    task_id: str = ""
    map_index: int = UNMAPPED
    try_number: int = 0

    @property
    def hook(self) -> str:
        return f"on_{'task_instance' if self.task_id else 'dag_run'}_{self.state}"


CallbackRequest = TaskCallback | DagCallback | DeadlineCallback | ListenerCall
