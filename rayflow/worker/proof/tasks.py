"""The proof that a task's attempts may share a process.

It covers the task's code and its arguments. Two things are known only afterwards, and then end the process as any
unproved attempt's would: that other tasks returned more than plain data (`values.has_built_objects`), and that the
attempt failed and had failure hooks to run.
"""

import builtins
import inspect
import logging
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

from rayflow.operators.decorators import DecoratedBranch, DecoratedOperator, DecoratedShortCircuit
from rayflow.operators.python import BranchPythonOperator, PythonOperator, ShortCircuitOperator
from rayflow.sdk.bytecode import Operation, operations, with_inner_code
from rayflow.sdk.code_analysis import is_own
from rayflow.sdk.context.task_context import CONTEXT_NAMES
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.expansion import GroupArgument
from rayflow.sdk.definitions.params import DagParam, Param
from rayflow.sdk.definitions.templating import has_markers
from rayflow.sdk.definitions.xcom_arg import Concatenated, Mapped, TaskOutput, Verbatim, Zipped
from rayflow.sdk.parameters import parameters_of
from rayflow.worker.proof import allowed
from rayflow.worker.proof.bytecode import NAME_LOADS, Imported, Unproved, constant_key, import_at, matches

# They do nothing but call a function, and act on its result.
CALLING_OPERATORS = (
    *(PythonOperator, BranchPythonOperator, ShortCircuitOperator),
    *(DecoratedOperator, DecoratedBranch, DecoratedShortCircuit),
)
# Rayflow's own, which attempts only read.
STRUCTURE = allowed.words("""
    _policy _dag _defined_at _expansion _mutable_attributes _own_params _resource_request downstream_task_ids params
    python_callable task_group upstream_task_ids
""")
# Never rendered.
TEXTS = allowed.words("doc doc_json doc_md doc_rst doc_yaml")
# The entries of the context that are plain data, or have only `CONTEXT_ATTRIBUTES` to offer.
CONTEXT = allowed.words("""
    dag_run data_interval_end data_interval_start ds ds_nodash logical_date params run_id task_instance ti ts ts_nodash
""")
CONTEXT_ATTRIBUTES = allowed.words("conf dag_id map_index max_tries run_id task_id try_number xcom_pull xcom_push")
ATTRIBUTES = allowed.READING_ATTRIBUTES | allowed.TASK_ATTRIBUTES | CONTEXT_ATTRIBUTES
# Only an attempt that does not succeed uses these.
FAILURE_HOOKS = allowed.words("email on_failure_callback on_retry_callback on_skipped_callback retry_policy")
IMPORTABLE = allowed.words("datetime json logging math os re time")
UNUSUAL_FUNCTIONS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def why_unproved(task: Task) -> str | None:
    """Say why a task's attempts might leave or see state in their process. None if they cannot."""
    try:
        TaskProof().check_task(task)
    except (Unproved, RecursionError) as reason:
        return str(reason)
    return None


def has_failure_hooks(task: Task) -> bool:
    return any(getattr(task, name) for name in FAILURE_HOOKS)


class TaskProof:
    def __init__(self) -> None:
        self._checked: set[FunctionType] = set()
        # Code may do either, but not both: nothing here follows which object gets changed.
        self._reads_shared_containers = self._mutates = False

    def check_task(self, task: Task) -> None:
        if type(task) not in CALLING_OPERATORS:
            raise Unproved(f"it is a {type(task).__name__}")
        assert isinstance(task, PythonOperator)
        request, dag = task._resource_request, task.dag
        if request.isolated or request.uses_gpus or request.num_workers or task._policy.cache:
            raise Unproved("its options need more than plain data")
        if task.render_template_as_native_obj or dag.render_template_as_native_obj or dag.jinja_environment_kwargs:
            raise Unproved("all its text is rendered")
        if task.template_ext or task.map_index_template:
            raise Unproved("it has templates")
        for name, value in vars(task).items():
            if name not in STRUCTURE and name not in TEXTS and name not in FAILURE_HOOKS:
                self._check_argument(value)
        for param in (*dag.params.declared.values(), *task._own_params.values()):
            if type(param) is not Param or (param.has_value and not allowed.is_plain(param.value)):
                raise Unproved("a param is not plain data")
        if "params" in vars(task) or any(param.schema for param in task._own_params.values()):
            raise Unproved("it has params of its own to check")
        group = task.task_group.mapped_group if task.task_group else None
        for expansion in filter(None, (task._expansion, group.expansion if group else None)):
            self._check_argument(expansion.sources)
        self._check_function(task.python_callable)
        _check_use_of_context(task.python_callable)
        if self._reads_shared_containers and self._mutates:
            raise Unproved("it may change a list, a dict or a set that outlasts it")

    def _check_argument(self, value: Any) -> None:
        """Check an argument. Each attempt gets its own copy of its containers, but not of what stands for a value."""
        kind = type(value)
        if kind is str and has_markers(value):
            raise Unproved("it has templates")
        if kind is dict:
            self._check_arguments([*value, *value.values()])
        elif kind in (list, tuple, set):
            self._check_arguments(value)
        elif kind in (Concatenated, Mapped, Zipped):
            self._check_arguments(value.sources)
            if kind is Mapped:
                self._check_shared(value.function)
            elif kind is Zipped and value.how == "max":
                self._check_shared(value.fillvalue)
        elif kind is Verbatim:
            self._check_shared(value.value)
        elif kind is GroupArgument:
            self._check_arguments(value.expansion.sources)
            if value.default is not inspect.Parameter.empty:
                self._check_argument(value.default)
                self._check_shared(value.default)
        elif kind not in (TaskOutput, DagParam) and not allowed.is_immutable(value):
            raise Unproved(f"it is given a {kind.__name__}")

    def _check_arguments(self, values: Iterable[Any]) -> None:
        for value in values:
            self._check_argument(value)

    def _check_shared(self, value: Any) -> None:
        """Check an object that every attempt would see."""
        if allowed.is_immutable(value) or type(value) in (logging.Logger, logging.RootLogger):
            return
        if allowed.is_plain(value):
            self._reads_shared_containers = True
        elif not (allowed.is_among(value, allowed.CALLABLES) or allowed.is_among(value, allowed.TASK_CALLABLES)):
            self._check_function(value)

    def _check_function(self, function: Any) -> None:
        if type(function) is not FunctionType or not is_own(function):
            raise Unproved(f"it uses {getattr(function, '__name__', None) or type(function).__name__}")
        if function in self._checked:
            return
        self._checked.add(function)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._check_shared(default)
        bodies = [operations(code) for code in with_inner_code(function.__code__)]
        imported = Imported(function.__globals__)
        for found in bodies:
            for position, operation in enumerate(found):
                if operation.name == "IMPORT_NAME":
                    if (statement := import_at(found, position)).module not in IMPORTABLE:
                        raise Unproved(f"it imports {statement.module}")
                    imported.add(statement)
        for found in bodies:
            position = 0
            while position < len(found):
                position = self._check_operation(function, imported, found, position) + 1

    def _check_operation(
        self, function: FunctionType, imported: Imported, found: Sequence[Operation], position: int
    ) -> int:
        """Check an operation, and return the position of the last one that this covers."""
        name, argument = found[position][:2]
        if name in NAME_LOADS:
            values = [*imported.values_of(argument), *_outer_values(function, name, argument)]
            ends = [allowed.follow(value, found, position) for value in values]
            for value, _ in ends:
                self._check_shared(value)
            return min((end for _, end in ends), default=position)
        if name in allowed.MUTATING_OPERATIONS or (name == "LOAD_ATTR" and argument in allowed.MUTATING_ATTRIBUTES):
            self._mutates = True
        elif name == "LOAD_ATTR":
            if argument not in ATTRIBUTES and not allowed.is_plain_format(found, position):
                raise Unproved(f"it uses the attribute {argument}")
        elif name == "STORE_DEREF":
            if argument in function.__code__.co_freevars:
                raise Unproved(f"it assigns to {argument}")
        elif name not in allowed.OPERATIONS and name not in ("IMPORT_FROM", "IMPORT_NAME"):
            raise Unproved(f"it has the operation {name}")
        return position


def _outer_values(function: FunctionType, operation: str, name: str) -> list[Any]:
    """What a name stands for if it is not the function's own variable."""
    if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        for namespace in (function.__globals__, vars(builtins)):
            if name in namespace:
                return [namespace[name]]
        raise Unproved(f"{name} is not defined")
    if operation == "LOAD_DEREF" and name in (names := function.__code__.co_freevars):
        try:
            return [(function.__closure__ or ())[names.index(name)].cell_contents]
        except ValueError:
            raise Unproved(f"{name} is not defined") from None
    return []


def _check_use_of_context(function: Any) -> None:
    code: CodeType = function.__code__
    if code.co_flags & UNUSUAL_FUNCTIONS or vars(function):
        raise Unproved("it is not an ordinary function")
    names, _, takes_all = parameters_of(function)
    wanted = set(CONTEXT_NAMES.intersection(names))
    if takes_all:
        rest = code.co_varnames[len(names) + 1 if code.co_flags & inspect.CO_VARARGS else len(names)]
        for found in map(operations, with_inner_code(code)):
            for position, operation in enumerate(found):
                if operation.name in NAME_LOADS and operation.argument == rest:
                    key = constant_key(found, position)
                    is_call = matches(found, position + 1, "LOAD_ATTR", "LOAD_CONST", "CALL")
                    if is_call and found[position + 1].argument == "get":
                        key = found[position + 2].argument
                    wanted |= CONTEXT_NAMES if key is None else CONTEXT_NAMES & {key}
    if unknown := wanted - CONTEXT:
        raise Unproved(f"it may use {min(unknown)} from its context")
