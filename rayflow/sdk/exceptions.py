"""The exceptions that DAG code raises and catches, under Airflow's names."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any


class AirflowException(Exception):
    """The base of the errors that the SDK raises."""


class AirflowSkipException(AirflowException):
    """Ends the task as skipped."""


class AirflowFailException(AirflowException):
    """Ends the task as failed, whatever retries it has left."""


class AirflowSensorTimeout(AirflowException):
    """A wait ran out of time. Like `AirflowFailException`, it is not retried."""


class AirflowRescheduleException(AirflowException):
    """Frees the worker, and runs the task again from its start at the given time, in the same try."""

    def __init__(self, reschedule_date: datetime) -> None:
        super().__init__()
        self.reschedule_date = reschedule_date


@dataclass(eq=False, kw_only=True)
class TaskDeferred(BaseException):
    """What `defer` raises. An `except Exception` in the task does not swallow it."""

    trigger: Any
    method_name: str
    kwargs: dict[str, Any] | None = None
    timeout: timedelta | float | None = None


@dataclass(eq=False, kw_only=True)
class TaskAwaitingInput(BaseException):
    """Like `TaskDeferred`, for a wait that a person ends."""

    question: dict[str, Any]
    method_name: str
    kwargs: dict[str, Any] | None = None
    timeout: timedelta | float | None = None


class TaskDeferralError(AirflowException):
    """The task's trigger failed."""


class TaskDeferralTimeout(AirflowException):
    """The task's trigger did not fire in time."""


class AirflowTaskTimeout(BaseException):
    """The task ran past its `execution_timeout`. An `except Exception` in the task does not swallow it."""


class Preempted(BaseException):
    """Raise it to leave once `checkpoint.is_draining`. The task runs again, which costs it no retry."""


class TaskTerminated(BaseException):
    """The attempt was told to stop."""


class AirflowNotFoundException(AirflowException):
    pass


class AirflowBadRequest(AirflowException):
    pass


class AirflowConfigException(AirflowException):
    pass


class AirflowOptionalProviderFeatureException(AirflowException):
    pass


class AirflowPluginException(AirflowException):
    pass


class AirflowClusterPolicyViolation(AirflowException):
    """A policy refuses a DAG, which makes an import error of its file."""


class AirflowClusterPolicySkipDag(AirflowException):
    """A policy leaves a DAG out, with no error."""


class AirflowClusterPolicyError(AirflowException):
    pass


class AirflowTimetableInvalid(AirflowException):
    pass


class AirflowDagCycleException(AirflowException):
    pass


class AirflowDagDuplicatedIdException(AirflowException):
    pass


class DuplicateTaskIdFound(AirflowException):
    pass


class TaskNotFound(AirflowException):
    pass


class DagNotFound(AirflowNotFoundException):
    pass


class DagRunNotFound(AirflowNotFoundException):
    pass


class DagRunAlreadyExists(AirflowBadRequest):
    pass


class XComNotFound(AirflowException):
    pass


class ParamValidationError(AirflowException, ValueError):
    pass


class VariableNotFound(AirflowNotFoundException, KeyError):
    """The Variable is not set. It is also a `KeyError`, which is what Airflow 2 files catch."""

    __str__ = Exception.__str__


class ChildTaskError(AirflowException):
    """A child task has failed for good, or was past a limit and not started."""


class UnsupportedFeature(AirflowException):
    """The file asks for something that Rayflow cannot honour."""


class AirflowProviderDeprecationWarning(DeprecationWarning):
    pass


class NoEffectWarning(UserWarning):
    """An argument is accepted, as it is by Airflow 3, and does nothing."""
