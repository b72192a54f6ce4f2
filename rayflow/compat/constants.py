"""Airflow's constants, with the values that they have here."""

from datetime import timedelta
from typing import Any

from rayflow.sdk.context.task_context import CONTEXT_NAMES
from rayflow.sdk.definitions.options import TaskOptions
from rayflow.settings import settings

KNOWN_CONTEXT_KEYS = CONTEXT_NAMES
# Whether Python is at least that version.
PY36 = PY37 = PY38 = PY39 = PY310 = PY311 = True
ID_LEN = 250
TAG_MAX_LEN = 100
MAX_XCOM_SIZE = 49_344
DB_SAFE_MINIMUM, DB_SAFE_MAXIMUM = -(2**31), 2**31 - 1
XCOM_RUN_ID = "trigger_run_id"

DEFAULT_FORMAT_PREFIX, ENV_VAR_FORMAT_PREFIX = "airflow.ctx.", "AIRFLOW_CTX_"
_OF_A_TASK = "DAG_ID TASK_ID LOGICAL_DATE EXECUTION_DATE TRY_NUMBER DAG_RUN_ID DAG_OWNER DAG_EMAIL TEAM_NAME"
AIRFLOW_VAR_NAME_FORMAT_MAPPING = {
    f"AIRFLOW_CONTEXT_{name}": {
        "default": DEFAULT_FORMAT_PREFIX + name.lower(),
        "env_var_format": ENV_VAR_FORMAT_PREFIX + name,
    }
    for name in _OF_A_TASK.split()
}

DEFAULT_OWNER = TaskOptions.owner
DEFAULT_QUEUE = TaskOptions.queue
DEFAULT_POOL_NAME = TaskOptions.pool
DEFAULT_POOL_SLOTS = TaskOptions.pool_slots
DEFAULT_PRIORITY_WEIGHT = TaskOptions.priority_weight
DEFAULT_WEIGHT_RULE = TaskOptions.weight_rule
DEFAULT_TRIGGER_RULE = TaskOptions.trigger_rule
DEFAULT_EXECUTOR = TaskOptions.executor
DEFAULT_TASK_EXECUTION_TIMEOUT = TaskOptions.execution_timeout
DEFAULT_EMAIL_ON_FAILURE = TaskOptions.email_on_failure
DEFAULT_EMAIL_ON_RETRY = TaskOptions.email_on_retry
DEFAULT_IGNORE_FIRST_DEPENDS_ON_PAST = TaskOptions.ignore_first_depends_on_past
DEFAULT_WAIT_FOR_PAST_DEPENDS_BEFORE_SKIPPING = TaskOptions.wait_for_past_depends_before_skipping


def __getattr__(name: str) -> Any:
    if name == "DEFAULT_RETRIES":
        return settings().core.default_task_retries
    if name == "DEFAULT_RETRY_DELAY":
        return timedelta(seconds=settings().core.default_task_retry_delay)
    raise AttributeError(name)
