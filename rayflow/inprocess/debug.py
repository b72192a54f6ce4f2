"""`rayflow tasks debug`: one task instance of a server's run, in this process, with the local code."""

import bdb
import inspect
import logging
import pdb
from collections.abc import Callable, Mapping
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rayflow.bundles.loading.pickled_dag import PickleMetadata
from rayflow.client import inputs
from rayflow.client.rest import Client, path_of
from rayflow.client.runs import Run
from rayflow.inprocess.driver import log, logging_to_the_terminal, run_alone
from rayflow.inprocess.local_code import LocalCode, find_file
from rayflow.inprocess.remote import RemoteSandbox
from rayflow.model import envelopes
from rayflow.model.api import rest
from rayflow.model.bundles import PROJECT
from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED, instance_name
from rayflow.model.errors import InvalidError, RayflowError
from rayflow.model.protocol.inputs import AttemptInputs
from rayflow.model.protocol.work import Order, Outcome
from rayflow.model.states import TaskState
from rayflow.sdk.context.task_context import CONTEXT_NAMES
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.xcom_arg import Verbatim
from rayflow.sdk.parameters import by_name
from rayflow.sdk.runtime import use_runtime

LONGEST_SHOWN = 2000
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL)


def debug_task(
    client: Client, run: rest.DagRun, task_id: str, map_index: int | None, place: Path | None, *, is_local: bool
) -> Outcome:
    """Run the task with the arguments that it had, and open the debugger if it fails."""
    map_index = _choose_index(client, run, task_id) if map_index is None else map_index
    found = (source := inputs.Inputs(client, run.dag_id, run.dag_run_id, task_id)).fetch(map_index)
    names, is_project = _names_of_file(client, found)
    file = find_file(run.dag_id, task_id, names, place)
    sandbox, name = RemoteSandbox(client, is_local=is_local), instance_name(task_id, map_index)
    with ExitStack() as stack:
        stack.callback(use_runtime, use_runtime(sandbox))
        stack.enter_context(logging_to_the_terminal(sandbox.masker))
        logging.getLogger("httpx").setLevel(logging.WARNING)
        code = LocalCode(file, stack, is_project=is_project)
        stack.enter_context(chdir(code.working_folder))
        code.load(found.run.file)
        dag, task = code.operator(run.dag_id, task_id, found.child_function)
        log.info("Running %s of %s with %s", name, run.dag_run_id, file)
        if found.env_names:
            log.warning("The run's own variables are not given out, so set any that it needs: %s", found.env_names)
        if found.arguments is None:
            log.warning("It has not got as far as its arguments, so they come from the run's present values")
        elif function := getattr(task, "python_callable", None):
            try:
                _give(task, function, source.decoded(found, Run(client, run)._decode))
            except AttributeError as error:
                raise InvalidError(f"The task's inputs do not fit the local code. {error}") from None
        _prepare(task, (errors := list[BaseException]()).append)
        order = Order(1, map_index, found.try_number, max_tries=found.try_number - 1)
        outcome = run_alone(sandbox, dag, task_id, replace(found.run, is_resumable=False), order)
        log.info("%s: %s", name, outcome.state)
        for value in outcome.values:
            if value.key == RETURN_KEY:
                log.info("It returned %s", envelopes.shown(value.data)[:LONGEST_SHOWN])
        if errors and not isinstance(errors[0], bdb.BdbQuit):
            pdb.post_mortem(errors[0].__traceback__)
        return outcome


def _choose_index(client: Client, run: rest.DagRun, task_id: str) -> int:
    """Return the index of a task's only instance, or else of the first that has failed."""
    instances = sorted(client.task_instances(run.dag_id, run.dag_run_id, task_id), key=lambda one: one.map_index)
    if len(instances) <= 1:
        return instances[0].map_index if instances else UNMAPPED
    if failed := [one.map_index for one in instances if one.state is TaskState.FAILED]:
        return failed[0]
    raise InvalidError(
        f"None of the {len(instances):,} instances of {task_id!r} has failed, so name one with --map-index"
    )


def _names_of_file(client: Client, found: AttemptInputs) -> tuple[list[str], bool]:
    """Return the paths that the DAG's file may have here, and whether it was shipped as a script."""
    run = found.run
    if not run.is_resumable:
        return [run.file, run.file.partition("/")[2]], False
    label = path_of(
        "dags", run.dag_id, "snapshots", run.snapshot_id, *f"{run.file.removesuffix('.py')}.json".split("/")
    )
    with suppress(RayflowError):  # Only those who may submit code can read it.
        if script := msgspec.json.decode(b"".join(client.chunks(label)), type=PickleMetadata).script:
            return [script.removeprefix(f"{PROJECT}/")], True
    return [], True


def _give(task: Any, function: Any, recorded: Mapping[str, Any]) -> None:
    """Replace a task's arguments with those that it had. Any that the local code has added stay as it has them."""
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    args, kwargs = task.op_args, task.op_kwargs
    local = by_name(function, args if type(args) in (list, tuple) else (), kwargs if isinstance(kwargs, dict) else {})
    known = {name: value for name, value in recorded.items() if not isinstance(value, inputs.NotRecorded)}
    for name in recorded.keys() - known.keys():
        log.warning("The argument %s was not recorded, so it comes from the local code", name)
    for name in known.keys() - parameters.keys() - CONTEXT_NAMES if not takes_all else ():
        log.warning("The local function no longer takes the argument %s", name)
    given = local | {name: Verbatim(value) for name, value in known.items() if takes_all or name in parameters}
    if task._expansion and len(known) == len(recorded) and known.keys() >= set(task._expansion.names):
        task._expansion = None
    # What comes before `*args` or a slash cannot be passed by name.
    ordered = list(parameters.values())
    last = max((at for at, one in enumerate(ordered) if one.kind in _POSITIONAL and one.name in given), default=-1)
    task.op_args = []
    for one in ordered[: last + 1]:
        value = given.pop(one.name, Verbatim(one.default))
        if one.kind is not one.VAR_POSITIONAL:
            task.op_args.append(value)
        else:
            task.op_args += map(Verbatim, value.value) if isinstance(value, Verbatim) else value
    task.op_kwargs = given


def _prepare(task: Task, on_error: Callable[[BaseException], None]) -> None:
    """Turn off what would tell others of the attempt, or cut a debugger short."""
    silenced = ("on_execute_callback", "on_success_callback", "on_skipped_callback", "email", "retry_policy")
    vars(task).update(dict.fromkeys(silenced), execution_timeout=None)
    task.on_failure_callback = lambda context: on_error(context["exception"])
    task._policy = replace(task._policy, cache=False)
