"""Keeping what MLflow and TensorBoard write to their default places, which vanish with the working folder."""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rayflow.sdk.context.task_context import Context
from rayflow.sdk.logs import attempt_log as log

# The module that each tool has imported by the time that it writes.
MLFLOW = "mlflow.tracking"
EVENT_WRITERS = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")
MLFLOW_STORES = ("mlruns", "mlartifacts", "mlflow.db", "mlflow.db-wal")
EVENT_FILE = "events.out.tfevents."
FLUSH_SECONDS = 10


def flush_event_writers() -> None:
    """Write out what TensorBoard's writers hold. They write from daemon threads, which an exit does not wait for."""
    if not any(map(sys.modules.__contains__, EVENT_WRITERS)):
        return
    deadline = time.monotonic() + FLUSH_SECONDS
    for thread in threading.enumerate():
        if type(thread).__module__ in EVENT_WRITERS:
            with suppress(Exception):  # It may be closing.
                state = vars(thread)
                # Only one of the two libraries says when it has written what it took from its queue.
                is_counted = type(thread).__module__ == EVENT_WRITERS[0]
                while time.monotonic() < deadline and (
                    state["_queue"].unfinished_tasks if is_counted else state["_queue"].qsize()
                ):
                    time.sleep(0.005)
                time.sleep(0 if is_counted else 0.01)
                state["_record_writer"].flush()


def keep_tool_files(context: Context) -> None:
    """Store what the tools have written in the working folder among the task's values, under the tool's name."""
    has_events = any(map(sys.modules.__contains__, EVENT_WRITERS))
    if not (has_events or MLFLOW in sys.modules):
        return
    folder, order = context.dag_run.runtime.working_folder(), context.ti.order
    # The folder of `dag.test()` stays.
    if folder.root is None or order.cache == "probe" or (order.rank and order.rank.rank):
        return
    try:
        if MLFLOW in sys.modules and (stores := _mlflow_stores(folder.path, context)):
            _keep(context, "mlflow", folder.path, stores, "To have them in one place, set MLFLOW_TRACKING_URI.")
        if has_events and (events := [file for file in _new_files(folder.path, context) if EVENT_FILE in file.name]):
            _keep(
                context, "tensorboard", folder.path, events, "To watch them live, write to a folder that you can reach."
            )
    except Exception as error:  # The task has not asked for this, and so must not fail over it.
        log.warning("What MLflow or TensorBoard wrote in the working folder could not be kept: %r", error)


def _mlflow_stores(folder: Path, context: Context) -> list[Path]:
    stores = [path for name in MLFLOW_STORES if (path := folder / name).exists()]
    if not any(next(_new_files(store, context), None) for store in stores):
        return []
    mlflow = sys.modules["mlflow"]
    # As it would at the exit, which comes too late. An actor's run may span its calls.
    while not context.ti.task._resource_request.replicas and mlflow.active_run():
        mlflow.end_run("FAILED" if sys.exception() else "FINISHED")
    mlflow.flush_async_logging()
    return stores


def _new_files(path: Path, context: Context) -> Iterator[Path]:
    """Yield the files at a path that have been written since the attempt began."""
    # A file's time comes from a coarser clock.
    since = context.ti.attempt_started_at.timestamp() - 0.02
    files = [path] if path.is_file() else (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return (file for file in files if not file.is_symlink() and file.stat().st_mtime >= since)


def _keep(context: Context, tool: str, folder: Path, paths: list[Path], advice: str) -> None:
    if tool in context.ti.pushed:
        return
    copy = Path(tempfile.mkdtemp(dir=context.dag_run.runtime.scratch_folder()), tool)
    for path in paths:
        (target := copy / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if path.is_dir() else shutil.copy2)(path, target)
    context.ti.xcom_push(tool, copy)
    log.info("The files that %s wrote in the working folder are kept as the value %r. %s", tool, tool, advice)
