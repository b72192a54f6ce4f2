"""`rayflow tasks test`: one task by itself, in the calling process."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from rayflow.core.runs import orders
from rayflow.core.runs.graph import Graph
from rayflow.inprocess.driver import Session, log, logging_to_the_terminal, run_alone
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import InvalidError
from rayflow.model.masking import secrets_in
from rayflow.model.protocol.work import Order, Outcome, RunRequest
from rayflow.model.states import TaskState
from rayflow.operations.lookups import missing
from rayflow.operations.runs import triggering
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.exceptions import AirflowSkipException
from rayflow.sdk.runtime import use_runtime
from rayflow.sdk.secrets.masking import hide_all
from rayflow.settings import settings
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import SealingStorage
from rayflow.store.db.database import existing_database
from rayflow.store.definitions import versions
from rayflow.store.runs import dag_runs, live, xcoms
from rayflow.timetables.planner import Planner


def run_task(
    dag: DAG,
    task_id: str,
    when: str | None,
    read_date: Callable[[str | None], datetime | None],
    conf: dict[str, Any],
    map_index: int,
    *,
    only_render: bool,
) -> tuple[Outcome, Mapping[str, Any]]:
    """Run or only render one task, and return its outcome and its rendered fields.

    `when` is a run's id or a date. If the installation has that run, the task gets its conf and values.
    """
    task = dag.task_dict.get(task_id) or missing("task", task_id, f"DAG {dag.dag_id!r}")
    if task.is_mapped and map_index == UNMAPPED:
        raise InvalidError(f"The task {task_id!r} is mapped, so name one of its instances with --map-index")
    with ExitStack() as stack:
        stack.enter_context(dag._code)
        sandbox, real, fields = Session(dag, {}, {}).sandbox, None, dict[str, Any]()
        if when and (installed := existing_database(settings())):
            reader = stack.enter_context(installed.read())
            real = dag_runs.get_run(reader, dag.dag_id, when)
            real = real or dag_runs.run_at(reader, dag.dag_id, read_date(when) or datetime.now(UTC))
        date = real.logical_date if real else read_date(when) or datetime.now(UTC)
        real_conf = sandbox.storage.open_envelope(real.conf if real else "{}")
        hide_all(real_conf.secrets, sandbox)
        request = RunRequest(dag.dag_id, logical_date=date, conf=json.loads(real_conf.text) | conf)
        row = triggering.trigger_run(
            sandbox.database, request, "test", run_type=None, ask=lambda h, q: Planner(h, dag.timetable).answer(q)
        )
        with sandbox.database.write() as conn:
            (run,) = live.load_runs(conn, [(row, Graph(versions.get_spec(conn, row.version_id)), ())])
            if real:
                xcoms.copy_run(reader, real.id, conn, row.id)
                sandbox.storage = _Overlay(sandbox.storage, Storage(settings().storage_url))
        stack.callback(use_runtime, use_runtime(sandbox))
        stack.enter_context(logging_to_the_terminal(sandbox.masker))

        def stop_here(context: Any) -> None:
            for name in context.ti.task.template_fields:
                value = getattr(context.ti.task, name, None)
                hide_all(secrets_in(value, name), sandbox)
                fields[name] = sandbox.masker.mask(value if isinstance(value, str) else repr(value))
            raise AirflowSkipException("It was only rendered")

        if only_render:
            task._pre_execute_hook, task.on_skipped_callback, task.on_failure_callback = stop_here, None, None
        info = replace(orders.run_info(run), start_date=datetime.now(UTC))
        outcome = run_alone(sandbox, dag, task_id, info, Order(1, map_index, 1, 0))
        if not only_render or outcome.state is TaskState.FAILED:
            log.info("%s: %s", task_id, outcome.state)
        return outcome, fields


class _Overlay(SealingStorage):
    """Reads the installation's big values, and writes only to a scratch folder."""

    def __init__(self, scratch: SealingStorage, below: Storage) -> None:
        super().__init__(scratch.url, scratch.keyring, scratch.masker)
        self._below = below

    def _resolve(self, name: str) -> tuple[Any, str]:
        filesystem, path = super()._resolve(name)
        is_below = name.startswith("values/") and not filesystem.exists(path) and self._below.exists(name)
        return self._below._resolve(name) if is_below else (filesystem, path)
