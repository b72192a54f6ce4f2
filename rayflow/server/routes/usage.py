"""Rayflow's own routes for attempts, metrics and GPU use."""

from dataclasses import dataclass

from fastapi import APIRouter

from rayflow.model.cluster_view import ClusterView
from rayflow.model.dag import UNMAPPED
from rayflow.model.errors import ConflictError
from rayflow.model.usage import Attempt, GpuTotal, Grouping, Series
from rayflow.operations import curves, usage
from rayflow.operations.cluster import cluster_view
from rayflow.server.inputs import MapIndex, Moment, Number, Text
from rayflow.server.services import Context

router = APIRouter(tags=["Usage"])

INSTANCE = "/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}"


@dataclass
class Attempts:
    attempts: list[Attempt]


@dataclass
class Metrics:
    metrics: list[Series]


@dataclass
class GpuUsage:
    totals: list[GpuTotal]


@router.get(INSTANCE + "/attempts")
def get_attempts(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> Attempts:
    """Every dispatch, oldest first. A try can span several, and each rank of a gang has its own."""
    with services.database.read() as conn:
        return Attempts(usage.attempts(conn, dag_id, dag_run_id, task_id, map_index))


@router.get(INSTANCE + "/metrics")
def get_metrics(
    services: Context,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex | None = None,
    name: Text | None = None,
    try_number: Number | None = None,
) -> Metrics:
    """Without a map index, those of all the task's instances. Without a try, those of the latest."""
    with services.database.read() as conn:
        return Metrics(curves.series(conn, dag_id, dag_run_id, task_id, map_index, name or None, try_number))


@router.get("/cluster")
def get_cluster(services: Context) -> ClusterView:
    """The nodes, who holds what on them, and the queue."""
    if view := cluster_view(services.database):
        return view
    raise ConflictError("No scheduler is answering. Start one: rayflow scheduler")


@router.get("/usage")
def get_usage(
    services: Context, by: Grouping = "dag", start_date: Moment | None = None, end_date: Moment | None = None
) -> GpuUsage:
    with services.database.read() as conn:
        return GpuUsage(usage.gpu_totals(conn, by, start_date, end_date))
