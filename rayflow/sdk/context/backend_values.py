"""An attempt's values on their way through `[core] xcom_backend`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rayflow.sdk.files.data import Data
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.sdk.values.encoding import COLLECTIONS, Reference, decode, encode_whole
from rayflow.sdk.values.received import ReceivedValues
from rayflow.sdk.values.xcom_backends import XComResult, from_reference, to_reference

DEEPEST_FILE = 4


def stored_for(ti: Any, key: str, value: Any) -> Any:
    """Return what Rayflow stores for a value that a task pushes."""
    # A child's result goes to its parent, and is no XCom of Airflow's.
    if ti.order.call or _holds_files(value):
        return value
    return to_reference(value, key=key, task_id=ti.task_id, dag_id=ti.dag_id, run_id=ti.run_id, map_index=ti.map_index)


def _holds_files(value: Any, depth: int = DEEPEST_FILE) -> bool:
    """Only Rayflow can store those, with what they hold, before the attempt's working folder is removed."""
    if isinstance(value, Path | Data):
        return type(value).__module__.startswith(("pathlib", "rayflow.sdk.files.data"))
    if not depth or type(value) not in COLLECTIONS:
        return False
    return any(_holds_files(item, depth - 1) for item in (value.values() if type(value) is dict else value))


def as_references(
    ti: Any, texts: Mapping[int, str], key: str, task_id: str | None, dag_id: str, run_id: str
) -> Mapping[int, str]:
    """Return pulled values that go through the backend when they are decoded."""
    dag = ti.dag_run._asking_dag
    if task_id and dag_id == dag.dag_id and task_id not in dag.task_dict:
        return texts  # A child's.

    def reference(index: int, text: str) -> str:
        return Reference.of(text, partial(_load, ti, text, XComResult(key, None, task_id, dag_id, run_id, index)))

    received = texts if isinstance(texts, ReceivedValues) else ReceivedValues(texts, str, str)
    return received.giving(reference)


def _load(ti: Any, text: str, result: XComResult) -> Any:
    run = ti.dag_run
    result.value = decode(text, getattr(run.runtime, "storage", None))
    if _holds_files(result.value):
        return result.value
    # After `dag.test()`, the backend's module is importable only within this.
    with run._asking_dag._code:
        value = from_reference(result)
    mask_secret(value, result.key)
    # The guards of Bash commands look at what a task was given, of which the reference shows nothing.
    received = run.sealer.trigger_input.received
    if text in received or ti.task.runs_shell:
        ti.pulled.append({0: (whole := encode_whole(value))})
        if text in received:
            received[whole] = received[text]
    return value
