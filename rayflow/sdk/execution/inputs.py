"""Recording an attempt's arguments, so that people can have them as the task got them."""

import hashlib
from contextlib import suppress
from typing import Any

import msgspec

from rayflow.model.protocol.inputs import Pulled, RecordedInputs, digest_of
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.task_context import DATED, Context
from rayflow.sdk.context.trigger_input import WatchedDict
from rayflow.sdk.definitions.xcom_arg import TaskOutput
from rayflow.sdk.parameters import by_name, parameters_of
from rayflow.sdk.values import described
from rayflow.settings import settings
from rayflow.storage.files import Storage
from rayflow.storage.spills import reference_to

# Any longer text goes to storage, or stays with the task that it came from.
LONGEST_TEXT = 4096
LONGEST_RECORD = 16_384
# The entries of the context that are data. The rest, such as `ti`, mean nothing outside the attempt.
DATA_IN_CONTEXT = frozenset({"params", "run_id", "templates_dict", "execution_date", *DATED})


class InputRecorder:
    """Sees a task's arguments before and after they are rendered, and so knows which are other tasks' values."""

    def __init__(self, task: BaseOperator, context: Context) -> None:
        self._task, self._context = task, context
        self._unrendered = getattr(task, "op_args", None), getattr(task, "op_kwargs", None)

    def record(self) -> None:
        # The task has not asked for this, and so must not fail over it.
        with suppress(Exception):
            if not ((rank := self._context.ti.order.rank) and rank.rank):
                self._context.dag_run.runtime.report_inputs(self._to_text(self._inputs()))
        described.forget_origins()

    def _inputs(self) -> RecordedInputs:
        task: Any = self._task
        if not (function := getattr(task, "python_callable", None)):
            return {name: self._encoded(name, getattr(task, name, None)) for name in task.template_fields}
        args, kwargs = self._unrendered
        # One task's value may be all of `op_args` or `op_kwargs`.
        before = by_name(function, args if type(args) in (list, tuple) else (), kwargs if type(kwargs) is dict else {})
        given = by_name(function, task.op_args or (), task.op_kwargs or {})
        for name in DATA_IN_CONTEXT.intersection(parameters_of(function).names).difference(given):
            given[name] = task.templates_dict if name == "templates_dict" else self._context.get(name)
        if settings().core.has_xcom_backend:
            before = {}  # What another task has stored is only a reference.
        return {
            name: self._pulled(source) if type(source := before.get(name)) is TaskOutput else self._encoded(name, value)
            for name, value in given.items()
        }

    def _pulled(self, output: TaskOutput) -> str | Pulled:
        source = output.operator.task_id, output.key, output._index_for(self._context)
        if not (texts := list(self._context.ti.fetched[source].values())) and source[2] is not None:
            return "null"
        if sum(map(len, texts)) > LONGEST_TEXT:
            return Pulled(*source, None, digest_of(texts))
        return Pulled(*source, texts)

    def _encoded(self, name: str, value: Any) -> str | None:
        try:
            text = described.describe(dict(dict.items(value)) if type(value) is WatchedDict else value)
            stored = self._context.dag_run.runtime.storage.to_envelope(text, name)
            return stored if len(stored) <= LONGEST_TEXT else self._spilled(stored, text)
        except Exception:  # Such as a client that cannot be pickled.
            return None

    def _spilled(self, stored: str, identity: str) -> str:
        """Put a text in storage, once for all the attempts of the run that have the same."""
        run, storage = self._context.dag_run.info, self._context.dag_run.runtime.storage
        moment = run.run_after.timestamp()
        digest = hashlib.sha256(f"{run.id} {moment} {stored is identity} {identity}".encode()).hexdigest()
        if not storage.exists(name := f"values/{max(int(moment), 0) // 10**4}/{digest[:32]}"):
            Storage.write(storage, name, [stored.encode()])  # It is sealed already, if it has to be.
        return reference_to(name)

    def _to_text(self, inputs: RecordedInputs) -> str:
        text = msgspec.json.encode(inputs).decode()
        return text if len(text) <= LONGEST_RECORD else self._spilled(text, text)
