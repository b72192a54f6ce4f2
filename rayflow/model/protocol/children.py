"""What a running task asks of the scheduler about its child tasks, and what it is told.

A request travels as its worker's reply to the batch, and the scheduler's next call to that worker is the response.
So a parent has one request out at a time, and needs neither the API server nor a connection of its own.
"""

from msgspec import Struct

from rayflow.model.dag_spec import TaskSpec
from rayflow.model.states import TaskState

DEEPEST = 8
# In one run: child task instances, and the tasks that they are instances of.
MOST_CHILDREN, MOST_CHILD_TASKS = 100_000, 1000
# The children that one request starts or cancels.
MOST_IN_A_REQUEST = 500
# Begins a call to a worker that is a response, and not a batch.
RESPONSE_MARK = b"response"


class ChildCall(Struct, frozen=True, array_like=True, gc=False):
    """What a child runs, as text that only the SDK decodes."""

    function: str
    arguments: str


class NewChild(Struct, array_like=True, gc=False):
    # The same in each attempt of the parent, for the same call.
    key: str
    # The position of its task among those of the request.
    task: int
    call: ChildCall


class ChildRequest(Struct, array_like=True):
    attempt_id: int
    # Each has its own name as its id.
    tasks: list[TaskSpec] = []
    submit: list[NewChild] = []
    cancel: list[str] = []
    # Every child that the attempt has yet to hear the end of. It is sent first, and again after `is_forgotten`.
    unfinished: list[str] | None = None
    # Whether it does nothing but wait, so that its children may use what it holds.
    is_waiting: bool = False
    # How long the scheduler may keep the request while no child ends.
    patience: float = 0


class ChildPlace(Struct, array_like=True, gc=False):
    key: str
    task_id: str
    map_index: int


class ChildEnd(Struct, array_like=True, gc=False):
    key: str
    state: TaskState
    reason: str | None = None
    # What it returned, encoded. None if that has to be fetched.
    value: str | None = None


class ChildResponse(Struct, array_like=True):
    """It says only what has been committed."""

    places: list[ChildPlace] = []
    ends: list[ChildEnd] = []
    # The scheduler has restarted or read the run again, so the request has to be repeated with `unfinished`.
    is_forgotten: bool = False
    # Why the request was refused as a whole.
    problem: str | None = None
