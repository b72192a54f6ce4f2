"""What one attempt has yet to be told of its child tasks."""

from collections.abc import Iterable

from rayflow.core.changes import Changes, key_of
from rayflow.core.runs import children
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import RETURN_KEY
from rayflow.model.protocol.children import ChildEnd, ChildPlace, ChildRequest, ChildResponse
from rayflow.model.rows import InstanceRow
from rayflow.model.states import FINISHED, TaskState

# Of the values in one response. The parent fetches the rest.
MOST_CHARACTERS = 2**20


class ChildNews:
    """Applies an attempt's requests, and gathers the response. It holds only while `run` is the run in memory."""

    def __init__(self, run: Run, parent: InstanceRow) -> None:
        self.run, self.parent = run, parent
        self.response = ChildResponse()
        self._unfinished: set[str] = set()
        self._characters = 0

    def apply(self, request: ChildRequest, changes: Changes) -> None:
        refused = children.submit(self.run, self.parent, request, changes)
        self.response.ends += (ChildEnd(key, TaskState.FAILED, reason) for key, reason in refused.items())
        children.cancel(self.run, self.parent, request.cancel, changes)
        keys = (*(new.key for new in request.submit), *(request.unfinished or ()))
        for key in keys:
            if key not in refused and (child := children.find(self.run, self.parent, key)):
                self.response.places.append(ChildPlace(key, child.task_id, child.map_index))
                self._unfinished.add(key)
                self.note(child, changes)

    def note(self, child: InstanceRow, changes: Changes) -> None:
        """Add the end of one of the parent's children, if it has come and is news."""
        key = self.run.children[child.task_id, child.map_index].key
        if child.state in FINISHED and key in self._unfinished:
            self._unfinished.remove(key)
            value = self._value_of(child, changes) if self._characters < MOST_CHARACTERS else None
            self._characters += len(value or "")
            self.response.ends.append(ChildEnd(key, TaskState(child.state), child.reason, value))

    def take_response(self) -> ChildResponse:
        response, self.response, self._characters = self.response, ChildResponse(), 0
        return response

    @staticmethod
    def _value_of(child: InstanceRow, changes: Changes) -> str | None:
        attempt = changes.attempts.get(child.attempt_id or 0)
        # A gang's value may have come in an earlier pass.
        if attempt is None or attempt.rank is not None or attempt.state is not TaskState.SUCCESS:
            return None
        value = changes.values.get(key_of(child), {}).get(RETURN_KEY)
        return value.data if value else "null"


def finished_children(run: Run, changes: Changes) -> Iterable[tuple[InstanceRow, InstanceRow]]:
    """Yield the children that a step has left finished, each with its parent."""
    for instance in changes.instances.values():
        if instance.state in FINISHED and (parent := run.parent_of(instance)):
            yield instance, parent
