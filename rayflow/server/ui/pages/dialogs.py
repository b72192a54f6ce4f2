"""The forms that act on DAGs, runs and tasks. Each is sent to a route of the REST API."""

import json
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, Request, Response

from rayflow.model.access import Right
from rayflow.model.dag_spec import UNMAPPED
from rayflow.operations import serializers
from rayflow.operations.auth.ownership import own_run
from rayflow.operations.dags import upcoming
from rayflow.operations.lookups import find_dag, instance_in
from rayflow.operations.secrets import confs
from rayflow.operations.specs import SpecReader
from rayflow.server.auth.permissions import needs
from rayflow.server.inputs import MapIndex
from rayflow.server.services import ServicesDep
from rayflow.server.ui.fields import field_for
from rayflow.server.ui.rendering import fragment

router = APIRouter(prefix="/dialogs")


@router.get("/trigger")
@needs(Right.OPERATE)
def trigger_dialog(services: ServicesDep, http: Request, dag_id: str, like: str | None = None) -> Response:
    """Show the form that triggers a run, filled in from the conf of the run `like`."""
    with services.database.read() as conn:
        dag = find_dag(conn, dag_id)
        conf = confs.shown(own_run(conn, http.auth.reach, dag_id, like).conf) if like else {}
    header = serializers.header_of(dag.header)
    fields = [
        field_for(
            name, one.schema, one.description, conf.get(name, one.default), has_value=one.has_default or name in conf
        )
        for name, one in confs.shown_params(header.params).items()
    ]
    rest = {name: value for name, value in conf.items() if name not in header.params}
    asks = bool(fields or like or services.settings.webserver.show_trigger_form_if_no_params)
    other = json.dumps(rest, indent=2) if rest else ""
    return fragment(
        http, "dialogs/trigger.html", dag=dag, header=header, fields=fields, other=other, asks=asks, like=like
    )


@router.get("/unpause")
@needs(Right.OPERATE)
def unpause_dialog(services: ServicesDep, http: Request, dag_id: str) -> Response:
    preview = upcoming.on_unpause(services.database, services.settings, dag_id)
    return fragment(http, "dialogs/unpause.html", dag_id=dag_id, preview=preview)


@router.get("/backfill")
@needs(Right.OPERATE)
def backfill_dialog(services: ServicesDep, http: Request, dag_id: str) -> Response:
    with services.database.read() as conn:
        header = serializers.header_of(find_dag(conn, dag_id).header)
    now = datetime.now(UTC).replace(second=0, microsecond=0)
    return fragment(http, "dialogs/backfill.html", header=header, start=now - timedelta(days=7), end=now)


@router.get("/clear")
@router.get("/clear-new")
@router.get("/mark")
@router.get("/note")
@needs(Right.OPERATE)
def rerun_dialog(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    run_id: str | None = None,
    task_id: str | None = None,
    map_index: MapIndex = UNMAPPED,
) -> Response:
    """Show the form that clears, marks or annotates a task or a run, or that clears a DAG."""
    name = http.url.path.rpartition("/")[2]
    with services.database.read() as conn:
        header = SpecReader(conn).dag(find_dag(conn, dag_id).version_id).header
        run = None if name == "clear" and run_id is None else own_run(conn, http.auth.reach, dag_id, run_id or "")
        instance = instance_in(conn, run, task_id, map_index) if run and task_id else None
    context = {"header": header, "run": run, "task_id": task_id, "map_index": map_index, "instance": instance}
    return fragment(http, f"dialogs/{name}.html", **context)
