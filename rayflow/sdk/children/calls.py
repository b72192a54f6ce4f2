"""Writing down a call of a `@task` function, and making the child's operator of it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from rayflow.model.dag_spec import TaskSpec
from rayflow.model.protocol.children import ChildCall
from rayflow.model.states import TriggerRule
from rayflow.model.value_tags import TAG
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.task_function import BaseTaskFunction
from rayflow.sdk.children import references
from rayflow.sdk.children.identity import Identities
from rayflow.sdk.context.trigger_input import unwatched
from rayflow.sdk.context.value_sealer import ValueSealer
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.xcom_arg import Verbatim
from rayflow.sdk.parameters import by_name
from rayflow.sdk.runtime import TaskRuntime
from rayflow.sdk.values.encoding import decode, encode
from rayflow.sdk.values.stored_once import StoredOnce
from rayflow.storage.spills import spill

# The scheduler keeps a run's calls in memory, so any longer text goes to storage.
LONGEST_TEXT = 2048


class Described(NamedTuple):
    spec: TaskSpec
    call: ChildCall
    # The same wherever the function, its options and its arguments are.
    digest: str


class CallWriter:
    """Describes the calls that one attempt submits."""

    def __init__(self, dag: DAG, task_id: str, runtime: TaskRuntime, sealer: ValueSealer) -> None:
        self._owner, self._runtime, self._sealer = dag._owner_of(task_id), runtime, sealer
        self._stored, self._identities = StoredOnce(), Identities(runtime)
        self._known = lru_cache(maxsize=64)(self._describe_known)

    def describe(self, function: BaseTaskFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Described:
        if "preemptible" not in function.kwargs and "checkpoint" in by_name(function.function, args, kwargs):
            # The parameter is then not Rayflow's checkpoint, which the function alone cannot tell.
            function = function.override(preemptible=False)
        spec, text, identity = self._known(function)
        if text is None:
            # What it encloses may have changed since it was last submitted.
            whole = self._encode(function)
            text, identity = self._to_store(whole), self._identities.of((function.function, function.kwargs), whole)
        values: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        texts = {name: self._encode(value) for name, value in values.items()}
        positional = ",".join(texts[position] for position in range(len(args)))
        keywords = ",".join(f"{json.dumps(name)}:{texts[name]}" for name in kwargs)
        # The order of keywords makes no other call.
        parts = sorted((str(name), self._identities.of(values[name], text)) for name, text in texts.items())
        digest = hashlib.sha256(ascii((spec.task_id, identity, parts)).encode()).hexdigest()[:32]
        return Described(spec, ChildCall(text, self._to_store(f"[[{positional}],{{{keywords}}}]")), digest)

    def _describe_known(self, function: BaseTaskFunction) -> tuple[TaskSpec, str | None, str]:
        """Return the child's task and, unless the function has to travel by value, its text and its identity."""
        from rayflow.sdk.serialization import serialize_child  # Slow to import.

        spec = _apart_from_the_dag(serialize_child(_operator(function, self._owner)))
        if (found := references.route_to(function, self._owner)) is None:
            return spec, None, ""
        route, original = found
        options = {k: v for k, v in function.kwargs.items() if k not in original.kwargs or original.kwargs[k] is not v}
        text = self._encode(reference := [route, references.name_of(function), options])
        return spec, self._to_store(text), self._identities.of(reference, text)

    def _encode(self, value: Any) -> str:
        return encode(unwatched(value) if self._sealer.trigger_input.is_watching else value, once=self._stored)

    def _to_store(self, text: str) -> str:
        sealed = self._sealer.seal(text)
        return sealed if len(sealed) <= LONGEST_TEXT else spill(self._runtime.storage, sealed)


def child_task(dag: DAG, task_id: str, function_text: str) -> BaseOperator:
    """Make a child's operator, as yet with no arguments. As with a DAG's task, each attempt has to copy it."""
    # What was pickled is loaded anew, since it may have state.
    return (_make_task if TAG in function_text else _known_task)(dag, task_id, function_text)


def _make_task(dag: DAG, task_id: str, function_text: str) -> BaseOperator:
    owner, function = dag._owner_of(task_id), decode(function_text)
    if not isinstance(function, BaseTaskFunction):
        route, name, options = function
        function = references.follow(route, owner, name).override(**options)
    operator = _operator(function, owner)
    operator.task_id = task_id
    return operator


_known_task = lru_cache(maxsize=64)(_make_task)


def give_arguments(operator: BaseOperator, arguments_text: str) -> None:
    """Give a child's operator its arguments. They are data, so none is rendered as a template."""
    args, kwargs = decode(arguments_text)
    vars(operator).update(op_args=list(map(Verbatim, args)), op_kwargs={k: Verbatim(v) for k, v in kwargs.items()})


def _operator(function: BaseTaskFunction, owner: Task) -> BaseOperator:
    """Make an operator that has the `default_args` of its owner's group, and that the DAG knows nothing of."""
    assert owner.task_group is not None
    defaults = owner.task_group.inherited_args() | (function.kwargs.get("default_args") or {})
    with definition_context.fresh_context(None):
        operator = function.override(dag=None, task_group=None, default_args=defaults)._new_task((), {})
    operator.task_group = owner.dag.task_group
    if policies := owner.dag._extensions.policies:
        from rayflow.sdk.extensions.policies import Policies  # Few installations have any.

        Policies(policies).apply_to_task(operator)
    return operator


def _apart_from_the_dag(spec: TaskSpec) -> TaskSpec:
    """Drop the options that relate a task to others, which `default_args` may have given it."""
    return replace(
        spec,
        trigger_rule=TriggerRule.ALL_SUCCESS,
        is_setup=False,
        is_teardown=False,
        depends_on_past=False,
        wait_for_downstream=False,
    )
