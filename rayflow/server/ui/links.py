"""The addresses of pages, and of the REST routes that their forms call. Each has a proxy's prefix, if any."""

from functools import lru_cache
from urllib.parse import quote, urlencode

from rayflow.model.api.experiments import Trial
from rayflow.model.dag_spec import UNMAPPED
from rayflow.server.proxy import public_path


@lru_cache(maxsize=8192)
def part(name: str) -> str:
    return quote(name, safe=":")


def query(**values: object) -> str:
    return "?" + urlencode({name: value for name, value in values.items() if value is not None}, doseq=True)


def page(path: str) -> str:
    return public_path(path)


def static(name: str) -> str:
    return public_path(f"/static/{name}")


def rest(path: str) -> str:
    return public_path(f"/api/v2{path}")


def asset(asset_id: int) -> str:
    return page(f"/assets/{asset_id}")


def actor(ray_actor_id: str) -> str:
    return page(f"/cluster/actors/{part(ray_actor_id)}")


def dag(dag_id: str) -> str:
    return page(f"/dags/{part(dag_id)}")


def code(dag_id: str, snapshot_id: str) -> str:
    return dag(dag_id) + query(tab="code", snapshot=snapshot_id)


def run(dag_id: str, run_id: str) -> str:
    return f"{dag(dag_id)}/runs/{part(run_id)}"


def task(dag_id: str, run_id: str, task_id: str, map_index: int = UNMAPPED) -> str:
    whole = f"{run(dag_id, run_id)}/tasks/{part(task_id)}"
    return whole if map_index == UNMAPPED else f"{whole}/mapped/{map_index}"


def trial(dag_id: str, one: Trial) -> str:
    return task(dag_id, one.run_id, one.task_id, one.map_index) + query(tab="metrics")


def differences(dag_id: str, **values: object) -> str:
    return f"{dag(dag_id)}/differences{query(**values)}"


def dialog(name: str, /, **values: object) -> str:
    return page(f"/dialogs/{name}{query(**values)}")


def api(dag_id: str, run_id: str | None = None, task_id: str | None = None) -> str:
    of_run = f"/dagRuns/{part(run_id)}" if run_id else ""
    return rest(f"/dags/{part(dag_id)}") + of_run + (f"/taskInstances/{part(task_id)}" if task_id else "")


def changes(dag_id: str | None = None, run_id: str | None = None) -> str:
    return rest(f"/changes{query(dag_id=dag_id, dag_run_id=run_id)}")
