"""Whether a task may have read what an earlier task left for it in a place that no digest covers."""

import os
import re
import sys
from collections.abc import Iterable

from rayflow.sdk.bases.sensor import BaseSensorOperator
from rayflow.sdk.cache.state import outside_files
from rayflow.sdk.cache.tracing.file_reads import OF_LIBRARIES, FileReads
from rayflow.sdk.cache.tracing.recording import ABSOLUTE_PATH, Recording
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.read_notes import Kind

DATABASE_CLIENTS = (
    *("MySQLdb", "asyncpg", "clickhouse_connect", "databricks.sql", "duckdb", "google.cloud.bigquery", "mysql"),
    *("oracledb", "pg8000", "psycopg", "psycopg2", "pymongo", "pymysql", "pyodbc", "redis", "snowflake", "trino"),
)
# Their compiled code opens files and URLs without Python's knowing.
COMPILED_READERS = (
    *("av", "catboost", "cv2", "decord", "faiss", "h5py", "lance", "lightgbm", "lmdb", "netCDF4", "onnxruntime"),
    *("polars", "pyarrow", "rasterio", "safetensors", "sentencepiece", "soundfile", "tables", "tensorflow"),
    *("tensorstore", "tokenizers", "torch", "xgboost"),
)
STORE_URL = re.compile(r"\b(s3a?|gcs|gs|abfss?|az|hdfs|file)://")
# Where a pattern or a template stops being a path.
PLACEHOLDER = re.compile(r"[*?\[{%]")


def unseen_source(recording: Recording, texts: Iterable[str]) -> str:
    """Name such a place, or return an empty text. `texts` are those of the task's code and arguments."""
    if any(kind is Kind.CONNECTION for kind, _ in list(recording.reads)) or _is_loaded(DATABASE_CLIENTS):
        return "a Connection or a database"
    if recording.has_used_network:
        return "a service or a URL"
    if path := recording.files.updated():
        return path
    if recording.has_run_command:
        return "whatever its commands read"
    if recording.unseen or _is_loaded(COMPILED_READERS):
        for text in texts:
            if STORE_URL.search(text):
                return "a service or a URL"
            if any(_leads_to_folder(path, recording.files) for path in (text, *ABSOLUTE_PATH.findall(text))):
                return "a folder outside the project"
    return ""


def possible_change(source: str, context: Context, run_id: str) -> str | None:
    """Say what may have changed a place that `unseen_source` has named, since the task read it in that run."""
    if not (source and (before := _upstream_ids(context))):
        return None
    if writer := context.dag_run.runtime.first_computed(before):
        return f"it uses {source}, which {writer} may have changed as it ran again"
    if run_id != context.dag_run.info.resumed_from:
        return f"it uses {source}, which a task before it may have changed in a run after {run_id}"
    return None


def _upstream_ids(context: Context) -> list[str]:
    """Return the tasks before this one that may write anything. A sensor only looks."""
    # A child task comes after whatever its parent does.
    owner = context.dag_run.dag._owner_of(context.ti.task_id)
    before = (task for task in owner.get_flat_relatives(upstream=True) if not isinstance(task, BaseSensorOperator))
    return sorted(task.task_id for task in before)


def _is_loaded(modules: Iterable[str]) -> bool:
    return not sys.modules.keys().isdisjoint(modules)


def _leads_to_folder(text: str, files: FileReads) -> bool:
    """Return whether a text is a folder outside the project, or the start of paths in one. A file counts by itself."""
    if not text.startswith("/") or outside_files.size_of_file(text) is not None:
        return False
    start = PLACEHOLDER.split(text, maxsplit=1)[0]
    folder = (start if os.path.isdir(start) else start.rpartition("/")[0]).rstrip("/")  # noqa: PTH112
    return os.path.isdir(folder) and files.is_outside(folder) and not f"{folder}/".startswith(OF_LIBRARIES)  # noqa: PTH112
