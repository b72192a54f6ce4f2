"""Operators whose work is a job in another system, which a retry finds again in place of starting a second."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from rayflow.sdk.context.task_context import Context
from rayflow.sdk.logs import LoggingMixin


class ResumeDecision(NamedTuple):
    action: Literal["submit", "reconnect", "already_succeeded"]
    external_id: Any = None
    status: str | None = None


class ResumableJobMixin(LoggingMixin):
    """Makes an operator reconnect to the job of an earlier attempt.

    List it before the operator's base, write the six methods below, and call `execute_resumable` in `execute`.
    """

    external_id_key = "remote_job_id"
    _own_arguments = frozenset({"durable"})

    submit_job: Callable[[Context], Any]
    get_job_status: Callable[[Any, Context], str]
    is_job_active: Callable[[str], bool]
    is_job_succeeded: Callable[[str], bool]
    poll_until_complete: Callable[[Any, Context], None]
    get_job_result: Callable[[Any, Context], Any]

    def __init__(self, *, durable: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.durable = durable

    def execute_resumable(self, context: Context) -> Any:
        action, job, _ = self.get_resume_decision(context)
        if action == "submit":
            self.persist_job_id(context, job := self.submit_job(context))
        if action != "already_succeeded":
            self.poll_until_complete(job, context)
        result = self.get_job_result(job, context)
        if self.durable:
            # The store outlasts a clear, and whoever clears a task that has succeeded wants a new job.
            context["task_state_store"].delete(self.external_id_key)
        return result

    def get_resume_decision(self, context: Context) -> ResumeDecision:
        job = context["task_state_store"].get(self.external_id_key) if self.durable else None
        if job is None:
            return ResumeDecision("submit")
        status = self.get_job_status(job, context)
        self.log.info("An earlier attempt started the job %s, whose status is %s", job, status)
        if self.is_job_active(status):
            return ResumeDecision("reconnect", job, status)
        return ResumeDecision("already_succeeded" if self.is_job_succeeded(status) else "submit", job, status)

    def persist_job_id(self, context: Context, external_id: Any) -> None:
        if self.durable and external_id is not None:
            context["task_state_store"].set(self.external_id_key, external_id)
