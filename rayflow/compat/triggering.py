"""The functions with which Airflow's tasks start a run of another DAG without an operator."""

from datetime import datetime
from typing import Any

from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.operators.trigger_dagrun import run_request
from rayflow.sdk import timezone
from rayflow.sdk.context.dag_run import Run, asking_runtime
from rayflow.sdk.exceptions import DagNotFound, DagRunAlreadyExists
from rayflow.sdk.runtime import require_attempt


def trigger_dag(
    dag_id: str,
    run_id: str | None = None,
    conf: dict[str, Any] | str | None = None,
    execution_date: datetime | None = None,
    replace_microseconds: bool = True,
    session: Any = None,
    *,
    logical_date: datetime | None = None,
    run_after: datetime | None = None,
    note: str | None = None,
    triggered_by: Any = None,
    triggering_user_name: str | None = None,
) -> Run:
    """Start a run and return it. It counts as triggered by the task that asks, whoever is named."""
    runtime = asking_runtime("trigger_dag")
    logical_date = logical_date or execution_date
    if not logical_date and require_attempt().dag.airflow_version != 3:
        logical_date = timezone.utcnow()
    if logical_date and replace_microseconds:
        logical_date = logical_date.replace(microsecond=0)
    try:
        summary = runtime.trigger_run(run_request(dag_id, run_id, conf, logical_date, run_after, note))
    except NotFoundError as error:
        raise DagNotFound(str(error)) from None
    except ConflictError as error:
        raise DagRunAlreadyExists(error) from None
    own: Run = require_attempt().context.dag_run
    return own._other(summary)


class LocalClient:
    """Of Airflow's client for its own database, the one method that needs none here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def trigger_dag(self, dag_id: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        run = trigger_dag(dag_id, *args, **kwargs)
        names = "dag_id conf state run_type logical_date data_interval_start data_interval_end start_date end_date"
        described = {name: getattr(run, name) for name in names.split()}
        return described | {"dag_run_id": run.run_id, "external_trigger": True}
