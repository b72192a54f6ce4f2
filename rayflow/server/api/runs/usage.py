"""Rayflow's own routes for attempts, metrics and GPU use."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, starmap
from tempfile import SpooledTemporaryFile

import msgspec
from fastapi import APIRouter, Response

from rayflow.model.api.cluster_view import ClusterView
from rayflow.model.api.usage import Attempt, GpuTotal, Grouping, Series
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import ConflictError
from rayflow.operations.monitoring import curves, usage
from rayflow.operations.monitoring.cluster import cluster_view
from rayflow.server.inputs import MapIndex, Moment, Number, Text
from rayflow.server.services import ServicesDep
from rayflow.server.transport.streaming import PIECE_BYTES, joined, open_object, streamed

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
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> Attempts:
    """Every dispatch, oldest first. A try can span several, and each rank of a gang has its own."""
    with services.database.read() as conn:
        return Attempts(usage.list_attempts(conn, dag_id, dag_run_id, task_id, map_index))


@router.get(INSTANCE + "/metrics", response_model=Metrics)
def get_metrics(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex | None = None,
    name: Text | None = None,
    try_number: Number | None = None,
) -> Response:
    """Without a map index, those of all the task's instances. Without a try, those of the latest."""
    with services.database.read() as conn:
        found = curves.find(conn, dag_id, dag_run_id, task_id, map_index, name or None, try_number)
    each = starmap(_series_json, curves.with_points(services.database, found))
    return streamed(chain([b'{"metrics":['], joined(each), [b"]}"]))


def _series_json(curve: curves.Curve, pages: curves.Pages) -> Iterator[bytes]:
    """Yield a curve as JSON. The values come after all the steps, and wait for that on disk if they are many."""
    facts = curve._asdict()
    del facts["stretches"]
    yield open_object(facts, "steps") + b"["
    with SpooledTemporaryFile(PIECE_BYTES) as held:
        for number, page in enumerate(filter(None, pages)):
            comma = b"," if number else b""
            steps, values = (comma + msgspec.json.encode(one)[1:-1] for one in zip(*page, strict=True))
            held.write(values)
            yield steps
        yield b'],"values":['
        held.seek(0)
        yield from iter(lambda: held.read(PIECE_BYTES), b"")
    yield b"]}"


@router.get("/cluster")
def get_cluster(services: ServicesDep) -> ClusterView:
    """The nodes, who holds what on them, and the queue."""
    if view := cluster_view(services.database):
        return view
    raise ConflictError("No scheduler is answering. Start one: rayflow scheduler")


@router.get("/usage")
def get_usage(
    services: ServicesDep, by: Grouping = "dag", start_date: Moment | None = None, end_date: Moment | None = None
) -> GpuUsage:
    with services.database.read() as conn:
        return GpuUsage(usage.gpu_totals(conn, by, start_date, end_date))
