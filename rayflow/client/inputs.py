"""Fetching and decoding the arguments that a task instance was given."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayflow.client.rest import Client, run_path
from rayflow.model.dag_spec import UNMAPPED, instance_name
from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.model.protocol.inputs import MOST_INDEXES, AttemptInputs
from rayflow.model.states import LIVE, TaskState

# Takes encoded values, and the snapshot whose code made them.
Decode = Callable[[Collection[str], str], list[Any]]


@dataclass(frozen=True)
class NotRecorded:
    """Stands for an argument whose value the attempt could not keep."""

    why: str


@dataclass(frozen=True)
class Inputs:
    """The inputs of one task in one run."""

    client: Client
    dag_id: str
    run_id: str
    task_id: str

    def read(self, map_index: int | None, await_end: Callable[[], object], decode: Decode) -> Any:
        """Return one instance's arguments or, for a mapped task with no index, those of each."""
        if self.client.run(self.dag_id, self.run_id).state in LIVE:
            with suppress(NotFoundError):
                if (found := self.fetch(UNMAPPED if map_index is None else map_index)).arguments is not None:
                    return self.decoded(found, decode)
            await_end()
        if map_index is not None:
            return self.decoded(self.fetch(map_index), decode)
        instances = self.client.task_instances(self.dag_id, self.run_id, self.task_id)
        if indexes := [one.map_index for one in instances if one.map_index >= 0 and one.state is not TaskState.REMOVED]:
            return [self.decoded(found, decode) for found in self._fetch_all(sorted(indexes))]
        return self.decoded(self.fetch(UNMAPPED), decode)

    def fetch(self, map_index: int) -> AttemptInputs:
        return next(self._fetch_all([map_index]))

    def _fetch_all(self, indexes: list[int]) -> Iterator[AttemptInputs]:
        path = run_path(self.dag_id, self.run_id, "taskInstances", self.task_id, "inputs")
        for start in range(0, len(indexes), MOST_INDEXES):
            query = {"map_index": indexes[start : start + MOST_INDEXES], "reveal": True}
            yield from self.client.request(list[AttemptInputs], "GET", path, query=query)

    def decoded(self, found: AttemptInputs, decode: Decode) -> dict[str, Any]:
        task = instance_name(self.task_id, found.map_index)
        if (arguments := found.arguments) is None:
            raise NotFoundError(
                f"{task} has no inputs in {self.run_id!r}, since no attempt got as far as its arguments"
            )
        for name, argument in arguments.items():
            if argument.is_replaced:
                raise ConflictError(f"The argument {name} that {task} got is gone: {argument.problem}")
        values = iter(decode([text for one in arguments.values() for text in one.texts], found.run.snapshot_id))
        given: dict[str, Any] = {}
        for name, argument in arguments.items():
            items = [next(values) for _ in argument.texts]
            if argument.problem:
                given[name] = NotRecorded(argument.problem)
            else:
                given[name] = items if argument.is_list else items[0]
        return given
