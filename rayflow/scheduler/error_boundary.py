"""A run that the scheduler cannot handle is failed with the error, so that it does not stop every other."""

from types import TracebackType

from sqlalchemy.exc import DBAPIError

from rayflow.store.db.database import OUTAGES


class RunFaultError(Exception):
    def __init__(self, run_id: int, error: BaseException) -> None:
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        super().__init__(
            f"The scheduler could not go on with this run. {type(cause).__name__}: {str(cause).strip()!a:.500}"
        )
        self.run_id = run_id


class RunErrorBoundary:
    """Turns any error in a block that works on one run into a `RunFaultError`, unless it is an outage."""

    __slots__ = ("_run_id",)

    def __init__(self, run_id: int) -> None:
        self._run_id = run_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, (*OUTAGES, RunFaultError, MemoryError)):
            raise RunFaultError(self._run_id, error) from error
