"""Running callbacks, and choosing those that a failure calls for."""

import html
from functools import partial
from typing import TYPE_CHECKING, Any

from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.options import Callbacks, as_list
from rayflow.sdk.logs import attempt_log
from rayflow.sdk.timeouts import time_limit
from rayflow.sdk.tracebacks import describe, summarize
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.sdk.definitions.abstract_operator import Task


def run_callbacks(callbacks: Callbacks, context: Context, what: str = "A callback") -> str | None:
    """Call each callback, and return the last error. One that fails is logged, and changes nothing else."""
    failure, seconds = None, settings().core.callback_timeout
    for callback in as_list(callbacks):
        try:
            with time_limit(seconds, f"It ran past [core] callback_timeout, {seconds:g} s"):
                callback(context)
        except BaseException as error:
            attempt_log.error("%s failed:\n%s", what, describe(error))
            failure = summarize(error)
    return failure


def on_failure(task: "Task", *, will_retry: bool) -> list[Any]:
    """Return the callbacks and the e-mail that are due when an attempt of this task fails."""
    due = as_list(task.on_retry_callback if will_retry else task.on_failure_callback)
    if task.email and (task.email_on_retry if will_retry else task.email_on_failure):
        due.append(partial(_email_alert, will_retry=will_retry))
    return due


def _email_alert(context: Context, *, will_retry: bool) -> None:
    from rayflow.sdk.notifications.mail import send_email

    ti = context.ti
    subject = f"{ti.dag_id}.{ti.task_id} {'failed and will be retried' if will_retry else 'failed'} in {ti.run_id}"
    # The error's text may hold a secret, and only the log is masked.
    send_email(
        ti.task.email,
        f"Rayflow alert: {subject}",
        f"<p>{html.escape(subject)}, on try {ti.try_number} of {ti.max_tries + 1}, "
        f"with {type(context['exception']).__name__}.</p>"
        f'<p><a href="{html.escape(ti.log_url)}">Open the log</a></p>',
    )
