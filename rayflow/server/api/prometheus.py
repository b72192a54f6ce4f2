"""`/metrics`, for Prometheus. The numbers come from the database, so every API server gives the same."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rayflow.operations.monitoring.gauges import Gauge, read_gauges
from rayflow.server.services import ServicesDep

router = APIRouter(tags=["Monitor"])


class _Readings(Collector):
    def __init__(self, gauges: Iterable[Gauge]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for gauge in self._gauges:
            family = GaugeMetricFamily(f"rayflow_{gauge.name}", gauge.meaning, labels=gauge.labels)
            for *values, number in gauge.rows:
                number = number.timestamp() if isinstance(number, datetime) else number
                family.add_metric([str(value or "none") for value in values], number)
            yield family


@router.get("/metrics", response_class=Response)
def get_prometheus_metrics(services: ServicesDep) -> Response:
    with services.database.read() as conn:
        return Response(generate_latest(_Readings(read_gauges(conn))), media_type=CONTENT_TYPE_LATEST)
