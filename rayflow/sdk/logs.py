"""The `log` attribute of operators, hooks and notifiers, and the log of how an attempt went."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

USUAL_KEYWORDS = ("exc_info", "extra", "stack_info")

# Outside the registry of loggers, so that no configuration that a task makes can silence its own traceback.
attempt_log = logging.Logger("rayflow.task", logging.INFO)
attempt_log.parent, attempt_log.manager = logging.root, logging.Manager(logging.root)


@contextmanager
def attempt_log_to(handler: logging.Handler) -> Iterator[None]:
    """Send the attempt's log to this handler in place of the root logger's, which a task may remove."""
    attempt_log.addHandler(handler)
    attempt_log.propagate = False
    try:
        yield
    finally:
        attempt_log.removeHandler(handler)
        attempt_log.propagate = not attempt_log.handlers


class FieldLogger(logging.Logger):
    """A logger that also takes any keywords, as Airflow 3's do: `log.info("Started", job=7)`."""

    def _log(self, level: int, msg: object, args: Any, *, stacklevel: int = 1, **fields: Any) -> None:  # type: ignore[override]
        usual = {name: fields.pop(name) for name in USUAL_KEYWORDS if name in fields}
        if fields:
            text = "".join(f" {name}={value!r}" for name, value in fields.items())
            msg = f"{msg}{text.replace('%', '%%') if args else text}"
        super()._log(level, msg, args, stacklevel=stacklevel + 1, **usual)


def _logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    if type(logger) is logging.Logger:
        # `setLoggerClass` would change the loggers of every library too.
        logger.__class__ = FieldLogger
    return logger


class LoggingMixin:
    logger_name: str | None = None

    @classmethod
    def logger(cls) -> logging.Logger:
        return _logger(cls.__name__)

    @property
    def log(self) -> logging.Logger:
        return vars(self).get("log") or _logger(self.logger_name or type(self).__name__)

    @log.setter
    def log(self, logger: logging.Logger) -> None:
        vars(self)["log"] = logger
