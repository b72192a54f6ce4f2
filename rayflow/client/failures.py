"""The client's errors, and turning a refusal by the server back into the error that caused it."""

import json

from rayflow.model import errors
from rayflow.model.api.rest import TaskInstance
from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import RayflowError

_BY_STATUS = {status: kind for kind, status in errors.STATUSES.items()} | dict.fromkeys((400, 422), errors.InvalidError)


class UnreachableError(RayflowError):
    """The server, or its database, does not answer."""


class RunFailedError(RayflowError):
    pass


class TaskFailedError(RunFailedError):
    """The run failed because of this task instance. `traceback` is the one from its worker, if it raised."""

    def __init__(self, instance: TaskInstance, traceback: str) -> None:
        super().__init__(instance, traceback)
        self.instance, self.task_id, self.traceback = instance, instance.task_id, traceback

    def __str__(self) -> str:
        one = self.instance
        name = instance_name(one.task_id, one.map_index)
        return f"The task {name} of {one.dag_id} failed: {one.error or one.reason}\n\n{self.traceback}".rstrip()


def error_of(status: int, body: bytes, location: str | None = None) -> RayflowError:
    if location:
        # Following it could take a password or a token elsewhere.
        return RayflowError(f"The server redirects to {location}. Give Rayflow the URL that needs no redirect.")
    try:
        detail = json.loads(body)["detail"]
        if isinstance(detail, list):
            detail = "; ".join(
                f"{'.'.join(map(str, item['loc'][1:] or item['loc']))}: {item['msg']}" for item in detail
            )
    except (ValueError, KeyError, TypeError):
        detail = f"The server answered with HTTP {status}: {body[:200].decode(errors='replace')}"
        if status == 404:  # It is a proxy's, and so does not say that the thing asked for is missing.
            return RayflowError(f"The URL does not lead to Rayflow. Is its path right? {detail}")
    return _BY_STATUS.get(status, UnreachableError if status in (502, 503, 504) else RayflowError)(detail)
