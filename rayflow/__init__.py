"""Apache Airflow's model, running on Ray. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rayflow.sdk import dag_extensions

if TYPE_CHECKING:
    from rayflow.bundles.loading.dagbag import DagBag as DagBag
    from rayflow.client.failures import RunFailedError as RunFailedError
    from rayflow.client.failures import TaskFailedError as TaskFailedError
    from rayflow.client.runs import Run as Run
    from rayflow.client.submission import Client as Client
    from rayflow.model.errors import RayflowError as RayflowError
    from rayflow.model.states import TriggerRule as TriggerRule
    from rayflow.operators.actors import actor as actor
    from rayflow.operators.approvals import ApprovalOperator as ApprovalOperator
    from rayflow.operators.approvals import HITLBranchOperator as HITLBranchOperator
    from rayflow.operators.approvals import HITLEntryOperator as HITLEntryOperator
    from rayflow.operators.approvals import HITLOperator as HITLOperator
    from rayflow.operators.approvals import request_input as request_input
    from rayflow.operators.asset_decorator import asset as asset
    from rayflow.operators.bash import BashOperator as BashOperator
    from rayflow.operators.branch import BaseBranchOperator as BaseBranchOperator
    from rayflow.operators.branch import BranchDateTimeOperator as BranchDateTimeOperator
    from rayflow.operators.branch import BranchDayOfWeekOperator as BranchDayOfWeekOperator
    from rayflow.operators.branch import LatestOnlyOperator as LatestOnlyOperator
    from rayflow.operators.decorators import setup as setup
    from rayflow.operators.decorators import task as task
    from rayflow.operators.decorators import teardown as teardown
    from rayflow.operators.email import EmailOperator as EmailOperator
    from rayflow.operators.empty import EmptyOperator as EmptyOperator
    from rayflow.operators.external_task import ExternalTaskMarker as ExternalTaskMarker
    from rayflow.operators.external_task import ExternalTaskSensor as ExternalTaskSensor
    from rayflow.operators.python import BranchPythonOperator as BranchPythonOperator
    from rayflow.operators.python import PythonOperator as PythonOperator
    from rayflow.operators.python import ShortCircuitOperator as ShortCircuitOperator
    from rayflow.operators.sensors.basic import BashSensor as BashSensor
    from rayflow.operators.sensors.basic import FileSensor as FileSensor
    from rayflow.operators.sensors.basic import PythonSensor as PythonSensor
    from rayflow.operators.sensors.temporal import DateTimeSensor as DateTimeSensor
    from rayflow.operators.sensors.temporal import DayOfWeekSensor as DayOfWeekSensor
    from rayflow.operators.sensors.temporal import TimeDeltaSensor as TimeDeltaSensor
    from rayflow.operators.sensors.temporal import TimeSensor as TimeSensor
    from rayflow.operators.sensors.temporal import WaitSensor as WaitSensor
    from rayflow.operators.trigger_dagrun import TriggerDagRunOperator as TriggerDagRunOperator
    from rayflow.operators.triggers import DateTimeTrigger as DateTimeTrigger
    from rayflow.operators.triggers import FileDeleteTrigger as FileDeleteTrigger
    from rayflow.operators.triggers import FileTrigger as FileTrigger
    from rayflow.operators.triggers import TimeDeltaTrigger as TimeDeltaTrigger
    from rayflow.operators.virtualenv import ExternalPythonOperator as ExternalPythonOperator
    from rayflow.operators.virtualenv import PythonVirtualenvOperator as PythonVirtualenvOperator
    from rayflow.sdk.bases.operator import BaseOperator as BaseOperator
    from rayflow.sdk.bases.retry_policy import ExceptionRetryPolicy as ExceptionRetryPolicy
    from rayflow.sdk.bases.retry_policy import RetryAction as RetryAction
    from rayflow.sdk.bases.retry_policy import RetryDecision as RetryDecision
    from rayflow.sdk.bases.retry_policy import RetryPolicy as RetryPolicy
    from rayflow.sdk.bases.retry_policy import RetryRule as RetryRule
    from rayflow.sdk.bases.sensor import BaseSensorOperator as BaseSensorOperator
    from rayflow.sdk.bases.sensor import PokeReturnValue as PokeReturnValue
    from rayflow.sdk.children.futures import ChildFuture as ChildFuture
    from rayflow.sdk.context.asset_events import Metadata as Metadata
    from rayflow.sdk.context.task_context import Context as Context
    from rayflow.sdk.context.task_context import get_current_context as get_current_context
    from rayflow.sdk.definitions.assets import Asset as Asset
    from rayflow.sdk.definitions.assets import AssetAlias as AssetAlias
    from rayflow.sdk.definitions.assets import AssetAll as AssetAll
    from rayflow.sdk.definitions.assets import AssetAny as AssetAny
    from rayflow.sdk.definitions.assets import AssetOrTimeSchedule as AssetOrTimeSchedule
    from rayflow.sdk.definitions.assets import AssetWatcher as AssetWatcher
    from rayflow.sdk.definitions.dag import DAG as DAG
    from rayflow.sdk.definitions.dag import dag as dag
    from rayflow.sdk.definitions.edges import Label as Label
    from rayflow.sdk.definitions.edges import chain as chain
    from rayflow.sdk.definitions.edges import chain_linear as chain_linear
    from rayflow.sdk.definitions.edges import cross_downstream as cross_downstream
    from rayflow.sdk.definitions.options import PriorityWeightStrategy as PriorityWeightStrategy
    from rayflow.sdk.definitions.params import Param as Param
    from rayflow.sdk.definitions.task_group import TaskGroup as TaskGroup
    from rayflow.sdk.definitions.task_group import task_group as task_group
    from rayflow.sdk.definitions.xcom_arg import XComArg as XComArg
    from rayflow.sdk.definitions.xcom_arg import literal as literal
    from rayflow.sdk.exceptions import AirflowException as AirflowException
    from rayflow.sdk.exceptions import AirflowFailException as AirflowFailException
    from rayflow.sdk.exceptions import AirflowSensorTimeout as AirflowSensorTimeout
    from rayflow.sdk.exceptions import AirflowSkipException as AirflowSkipException
    from rayflow.sdk.exceptions import AirflowTaskTimeout as AirflowTaskTimeout
    from rayflow.sdk.exceptions import ChildTaskError as ChildTaskError
    from rayflow.sdk.exceptions import Preempted as Preempted
    from rayflow.sdk.files.data import Dir as Dir
    from rayflow.sdk.files.data import File as File
    from rayflow.sdk.files.object_storage import ObjectStoragePath as ObjectStoragePath
    from rayflow.sdk.ml.artifacts import log_artifact as log_artifact
    from rayflow.sdk.ml.checkpoints import Checkpoint as Checkpoint
    from rayflow.sdk.ml.metrics import log_metric as log_metric
    from rayflow.sdk.ml.metrics import log_metrics as log_metrics
    from rayflow.sdk.ml.params import log_params as log_params
    from rayflow.sdk.notifications.deadlines import Callback as Callback
    from rayflow.sdk.notifications.deadlines import DeadlineAlert as DeadlineAlert
    from rayflow.sdk.notifications.deadlines import DeadlineReference as DeadlineReference
    from rayflow.sdk.notifications.notifier import BaseNotifier as BaseNotifier
    from rayflow.sdk.secrets.connections import BaseHook as BaseHook
    from rayflow.sdk.secrets.connections import Connection as Connection
    from rayflow.sdk.secrets.masking import mask_secret as mask_secret
    from rayflow.sdk.secrets.variables import Variable as Variable
    from rayflow.sdk.triggers import BaseEventTrigger as BaseEventTrigger
    from rayflow.sdk.triggers import BaseTrigger as BaseTrigger
    from rayflow.sdk.triggers import TaskFailedEvent as TaskFailedEvent
    from rayflow.sdk.triggers import TaskSkippedEvent as TaskSkippedEvent
    from rayflow.sdk.triggers import TaskSuccessEvent as TaskSuccessEvent
    from rayflow.sdk.triggers import TriggerEvent as TriggerEvent
    from rayflow.version import __version__ as __version__

_NAMES_BY_MODULE = {
    "bundles.loading.dagbag": "DagBag",
    "client.failures": "RunFailedError TaskFailedError",
    "client.runs": "Run",
    "client.submission": "Client",
    "model.errors": "RayflowError",
    "model.states": "TriggerRule",
    "operators.actors": "actor",
    "sdk.ml.checkpoints": "Checkpoint",
    "sdk.ml.artifacts": "log_artifact",
    "sdk.ml.metrics": "log_metric log_metrics",
    "sdk.ml.params": "log_params",
    "operators.approvals": "ApprovalOperator HITLBranchOperator HITLEntryOperator HITLOperator request_input",
    "operators.asset_decorator": "asset",
    "operators.bash": "BashOperator",
    "operators.branch": "BaseBranchOperator BranchDateTimeOperator BranchDayOfWeekOperator LatestOnlyOperator",
    "operators.decorators": "setup task teardown",
    "operators.email": "EmailOperator",
    "operators.empty": "EmptyOperator",
    "operators.external_task": "ExternalTaskMarker ExternalTaskSensor",
    "operators.python": "BranchPythonOperator PythonOperator ShortCircuitOperator",
    "operators.sensors.basic": "BashSensor FileSensor PythonSensor",
    "operators.sensors.temporal": "DateTimeSensor DayOfWeekSensor TimeDeltaSensor TimeSensor WaitSensor",
    "operators.trigger_dagrun": "TriggerDagRunOperator",
    "operators.triggers": "DateTimeTrigger FileDeleteTrigger FileTrigger TimeDeltaTrigger",
    "operators.virtualenv": "ExternalPythonOperator PythonVirtualenvOperator",
    "sdk.children.futures": "ChildFuture",
    "sdk.context.asset_events": "Metadata",
    "sdk.definitions.assets": "Asset AssetAlias AssetAll AssetAny AssetOrTimeSchedule AssetWatcher",
    "sdk.secrets.connections": "BaseHook Connection",
    "sdk.context.task_context": "Context get_current_context",
    "sdk.definitions.dag": "DAG dag",
    "sdk.files.data": "Dir File",
    "sdk.notifications.deadlines": "Callback DeadlineAlert DeadlineReference",
    "sdk.definitions.edges": "Label chain chain_linear cross_downstream",
    "sdk.exceptions": """
        AirflowException AirflowFailException AirflowSensorTimeout AirflowSkipException AirflowTaskTimeout
        ChildTaskError Preempted
    """,
    "sdk.definitions.task_group": "TaskGroup task_group",
    "sdk.notifications.notifier": "BaseNotifier",
    "sdk.files.object_storage": "ObjectStoragePath",
    "sdk.bases.operator": "BaseOperator",
    "sdk.definitions.options": "PriorityWeightStrategy",
    "sdk.definitions.params": "Param",
    "sdk.bases.retry_policy": "ExceptionRetryPolicy RetryAction RetryDecision RetryPolicy RetryRule",
    "sdk.secrets.masking": "mask_secret",
    "sdk.bases.sensor": "BaseSensorOperator PokeReturnValue",
    "sdk.triggers": "BaseEventTrigger BaseTrigger TaskFailedEvent TaskSkippedEvent TaskSuccessEvent TriggerEvent",
    "sdk.secrets.variables": "Variable",
    "sdk.definitions.xcom_arg": "XComArg literal",
    "version": "__version__",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
# These bring fsspec or httpx, which would slow every file that imports `*`.
__all__ = sorted(_MODULES.keys() - {"ObjectStoragePath", "Client", "Run", "RunFailedError", "TaskFailedError"})


def _task_decorator(dag: "DAG") -> Any:
    from rayflow.operators.decorators import TaskDecorator

    return TaskDecorator(dag=dag)


def _run_test(dag: "DAG", **arguments: Any) -> Any:
    from rayflow.inprocess import run_dag

    return run_dag(dag, **arguments)


dag_extensions.task_decorator = _task_decorator
dag_extensions.run_test = _run_test
dag_extensions.history = lambda: import_module("rayflow.sdk.context.dag_run")


if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "timetables":
            return import_module("rayflow.timetables")
        if name not in _MODULES:
            raise AttributeError(f"module 'rayflow' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"rayflow.{_MODULES[name]}"), name)
        return value
