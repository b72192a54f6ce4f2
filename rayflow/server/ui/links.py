"""The addresses of pages, and of the REST routes that their forms call."""

from functools import lru_cache
from urllib.parse import quote, urlencode

from rayflow.model.dag_spec import UNMAPPED

API = "/api/v2"


@lru_cache(maxsize=8192)
def part(name: str) -> str:
    return quote(name, safe=":")


def query(**values: object) -> str:
    return "?" + urlencode({name: value for name, value in values.items() if value is not None})


def dag(dag_id: str) -> str:
    return f"/dags/{part(dag_id)}"


def code(dag_id: str, snapshot_id: str) -> str:
    return dag(dag_id) + query(tab="code", snapshot=snapshot_id)


def run(dag_id: str, run_id: str) -> str:
    return f"{dag(dag_id)}/runs/{part(run_id)}"


def task(dag_id: str, run_id: str, task_id: str, map_index: int = UNMAPPED) -> str:
    page = f"{run(dag_id, run_id)}/tasks/{part(task_id)}"
    return page if map_index == UNMAPPED else f"{page}/mapped/{map_index}"


def dialog(name: str, /, **values: object) -> str:
    return f"/dialogs/{name}{query(**values)}"


def api(dag_id: str, run_id: str | None = None, task_id: str | None = None) -> str:
    of_run = f"/dagRuns/{part(run_id)}" if run_id else ""
    return API + dag(dag_id) + of_run + (f"/taskInstances/{part(task_id)}" if task_id else "")


def changes(dag_id: str | None = None, run_id: str | None = None) -> str:
    return f"{API}/changes{query(dag_id=dag_id, dag_run_id=run_id)}"
