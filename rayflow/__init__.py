"""Apache Airflow's model, running on Ray. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayflow.bundles.dagbag import DagBag as DagBag
    from rayflow.client.failures import RunFailedError as RunFailedError
    from rayflow.client.failures import TaskFailedError as TaskFailedError
    from rayflow.client.runs import Run as Run
    from rayflow.client.submitting import Client as Client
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
    from rayflow.operators.other_dags import ExternalTaskMarker as ExternalTaskMarker
    from rayflow.operators.other_dags import ExternalTaskSensor as ExternalTaskSensor
    from rayflow.operators.python import BranchPythonOperator as BranchPythonOperator
    from rayflow.operators.python import PythonOperator as PythonOperator
    from rayflow.operators.python import ShortCircuitOperator as ShortCircuitOperator
    from rayflow.operators.sensors import BashSensor as BashSensor
    from rayflow.operators.sensors import FileSensor as FileSensor
    from rayflow.operators.sensors import PythonSensor as PythonSensor
    from rayflow.operators.time_sensors import DateTimeSensor as DateTimeSensor
    from rayflow.operators.time_sensors import DayOfWeekSensor as DayOfWeekSensor
    from rayflow.operators.time_sensors import TimeDeltaSensor as TimeDeltaSensor
    from rayflow.operators.time_sensors import TimeSensor as TimeSensor
    from rayflow.operators.time_sensors import WaitSensor as WaitSensor
    from rayflow.operators.trigger_dagrun import TriggerDagRunOperator as TriggerDagRunOperator
    from rayflow.operators.triggers import DateTimeTrigger as DateTimeTrigger
    from rayflow.operators.triggers import FileDeleteTrigger as FileDeleteTrigger
    from rayflow.operators.triggers import FileTrigger as FileTrigger
    from rayflow.operators.triggers import TimeDeltaTrigger as TimeDeltaTrigger
    from rayflow.operators.virtualenv import ExternalPythonOperator as ExternalPythonOperator
    from rayflow.operators.virtualenv import PythonVirtualenvOperator as PythonVirtualenvOperator
    from rayflow.sdk.asset_events import Metadata as Metadata
    from rayflow.sdk.assets import Asset as Asset
    from rayflow.sdk.assets import AssetAlias as AssetAlias
    from rayflow.sdk.assets import AssetAll as AssetAll
    from rayflow.sdk.assets import AssetAny as AssetAny
    from rayflow.sdk.assets import AssetOrTimeSchedule as AssetOrTimeSchedule
    from rayflow.sdk.assets import AssetWatcher as AssetWatcher
    from rayflow.sdk.checkpoints import Checkpoint as Checkpoint
    from rayflow.sdk.connections import BaseHook as BaseHook
    from rayflow.sdk.connections import Connection as Connection
    from rayflow.sdk.context import Context as Context
    from rayflow.sdk.context import get_current_context as get_current_context
    from rayflow.sdk.dag import DAG as DAG
    from rayflow.sdk.dag import dag as dag
    from rayflow.sdk.data import Dir as Dir
    from rayflow.sdk.data import File as File
    from rayflow.sdk.deadlines import Callback as Callback
    from rayflow.sdk.deadlines import DeadlineAlert as DeadlineAlert
    from rayflow.sdk.deadlines import DeadlineReference as DeadlineReference
    from rayflow.sdk.edges import Label as Label
    from rayflow.sdk.edges import chain as chain
    from rayflow.sdk.edges import chain_linear as chain_linear
    from rayflow.sdk.edges import cross_downstream as cross_downstream
    from rayflow.sdk.exceptions import AirflowException as AirflowException
    from rayflow.sdk.exceptions import AirflowFailException as AirflowFailException
    from rayflow.sdk.exceptions import AirflowSensorTimeout as AirflowSensorTimeout
    from rayflow.sdk.exceptions import AirflowSkipException as AirflowSkipException
    from rayflow.sdk.exceptions import AirflowTaskTimeout as AirflowTaskTimeout
    from rayflow.sdk.exceptions import Preempted as Preempted
    from rayflow.sdk.groups import TaskGroup as TaskGroup
    from rayflow.sdk.groups import task_group as task_group
    from rayflow.sdk.metrics import log_metric as log_metric
    from rayflow.sdk.notifying import BaseNotifier as BaseNotifier
    from rayflow.sdk.object_storage import ObjectStoragePath as ObjectStoragePath
    from rayflow.sdk.operator import BaseOperator as BaseOperator
    from rayflow.sdk.options import PriorityWeightStrategy as PriorityWeightStrategy
    from rayflow.sdk.params import Param as Param
    from rayflow.sdk.retries import ExceptionRetryPolicy as ExceptionRetryPolicy
    from rayflow.sdk.retries import RetryAction as RetryAction
    from rayflow.sdk.retries import RetryDecision as RetryDecision
    from rayflow.sdk.retries import RetryPolicy as RetryPolicy
    from rayflow.sdk.retries import RetryRule as RetryRule
    from rayflow.sdk.secrets import mask_secret as mask_secret
    from rayflow.sdk.sensors import BaseSensorOperator as BaseSensorOperator
    from rayflow.sdk.sensors import PokeReturnValue as PokeReturnValue
    from rayflow.sdk.triggers import BaseEventTrigger as BaseEventTrigger
    from rayflow.sdk.triggers import BaseTrigger as BaseTrigger
    from rayflow.sdk.triggers import TaskFailedEvent as TaskFailedEvent
    from rayflow.sdk.triggers import TaskSkippedEvent as TaskSkippedEvent
    from rayflow.sdk.triggers import TaskSuccessEvent as TaskSuccessEvent
    from rayflow.sdk.triggers import TriggerEvent as TriggerEvent
    from rayflow.sdk.variables import Variable as Variable
    from rayflow.sdk.xcom_arg import XComArg as XComArg
    from rayflow.sdk.xcom_arg import literal as literal
    from rayflow.version import __version__ as __version__

_NAMES_BY_MODULE = {
    "bundles.dagbag": "DagBag",
    "client.failures": "RunFailedError TaskFailedError",
    "client.runs": "Run",
    "client.submitting": "Client",
    "model.errors": "RayflowError",
    "model.states": "TriggerRule",
    "operators.actors": "actor",
    "sdk.checkpoints": "Checkpoint",
    "sdk.metrics": "log_metric",
    "operators.approvals": "ApprovalOperator HITLBranchOperator HITLEntryOperator HITLOperator request_input",
    "operators.asset_decorator": "asset",
    "operators.bash": "BashOperator",
    "operators.branch": "BaseBranchOperator BranchDateTimeOperator BranchDayOfWeekOperator LatestOnlyOperator",
    "operators.decorators": "setup task teardown",
    "operators.email": "EmailOperator",
    "operators.empty": "EmptyOperator",
    "operators.other_dags": "ExternalTaskMarker ExternalTaskSensor",
    "operators.python": "BranchPythonOperator PythonOperator ShortCircuitOperator",
    "operators.sensors": "BashSensor FileSensor PythonSensor",
    "operators.time_sensors": "DateTimeSensor DayOfWeekSensor TimeDeltaSensor TimeSensor WaitSensor",
    "operators.trigger_dagrun": "TriggerDagRunOperator",
    "operators.triggers": "DateTimeTrigger FileDeleteTrigger FileTrigger TimeDeltaTrigger",
    "operators.virtualenv": "ExternalPythonOperator PythonVirtualenvOperator",
    "sdk.asset_events": "Metadata",
    "sdk.assets": "Asset AssetAlias AssetAll AssetAny AssetOrTimeSchedule AssetWatcher",
    "sdk.connections": "BaseHook Connection",
    "sdk.context": "Context get_current_context",
    "sdk.dag": "DAG dag",
    "sdk.data": "Dir File",
    "sdk.deadlines": "Callback DeadlineAlert DeadlineReference",
    "sdk.edges": "Label chain chain_linear cross_downstream",
    "sdk.exceptions": """
        AirflowException AirflowFailException AirflowSensorTimeout AirflowSkipException AirflowTaskTimeout
        Preempted
    """,
    "sdk.groups": "TaskGroup task_group",
    "sdk.notifying": "BaseNotifier",
    "sdk.object_storage": "ObjectStoragePath",
    "sdk.operator": "BaseOperator",
    "sdk.options": "PriorityWeightStrategy",
    "sdk.params": "Param",
    "sdk.retries": "ExceptionRetryPolicy RetryAction RetryDecision RetryPolicy RetryRule",
    "sdk.secrets": "mask_secret",
    "sdk.sensors": "BaseSensorOperator PokeReturnValue",
    "sdk.triggers": "BaseEventTrigger BaseTrigger TaskFailedEvent TaskSkippedEvent TaskSuccessEvent TriggerEvent",
    "sdk.variables": "Variable",
    "sdk.xcom_arg": "XComArg literal",
    "version": "__version__",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
# These bring fsspec or httpx, which would slow every file that imports `*`.
__all__ = sorted(_MODULES.keys() - {"ObjectStoragePath", "Client", "Run", "RunFailedError", "TaskFailedError"})


def _test_dag(dag: "DAG", **arguments: Any) -> Any:
    """What `DAG.test` calls. It needs the scheduler, which the SDK may not import."""
    return import_module("rayflow.inprocess").run_dag(dag, **arguments)


if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "timetables":
            return import_module("rayflow.timetables")
        if name not in _MODULES:
            raise AttributeError(f"module 'rayflow' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"rayflow.{_MODULES[name]}"), name)
        return value
