"""The ids of runs."""

import re
from datetime import datetime

from rayflow.model.dag_spec import DagHeader
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.planning import PlannedRun
from rayflow.model.states import RunType

# Run ids end up in URLs, file names and shell commands.
RUN_ID = re.compile(r"(?!.*\.\.|[.~]$)[A-Za-z0-9_.~:+-]{1,250}")


def default_run_id(run_type: RunType, moment: datetime) -> str:
    return f"{run_type.value}__{moment.isoformat()}"


def dated_run_id(run_type: RunType, header: DagHeader, planned: PlannedRun) -> str:
    """Name a run as Airflow 2 does, after its logical date, or as Airflow 3 does, after the time that it is due."""
    return default_run_id(run_type, planned.run_after if header.airflow_version == 3 else planned.interval[0])


def checked_run_id(run_id: object) -> str:
    if not (isinstance(run_id, str) and RUN_ID.fullmatch(run_id)):
        raise InvalidError(
            f"{run_id!r:.300} cannot be a run id. Use up to 250 ASCII letters, digits and _ . ~ : + -, without '..'"
        )
    return run_id
