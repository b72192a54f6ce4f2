"""The tokens with which attempts and triggerers call the Task Execution API, and what each of them may ask for."""

from dataclasses import dataclass
from functools import lru_cache

import msgspec

from rayflow.model.access import Reach
from rayflow.model.errors import ForbiddenError
from rayflow.model.protocol.task_queries import StateOwner
from rayflow.model.protocol.tokens import Holder, holder_of, signature
from rayflow.operations.lookups import missing
from rayflow.store.coordination import triggerers
from rayflow.store.db.database import Database
from rayflow.store.db.installation import get_installation
from rayflow.store.db.paging import Record
from rayflow.store.runs import attempts, dag_runs


@dataclass(frozen=True)
class Caller:
    """An attempt that has not ended, or a triggerer that is alive."""

    # None for a triggerer. Triggers call with its token, since they outlast the attempts that began them.
    attempt: Record | None
    reach: Reach

    def check_may_call(self, database: Database, method: str, arguments: msgspec.Struct) -> None:
        """Refuse a request for what is private to another task instance or run.

        As in Airflow, a task may read the values and states of its team's other runs.
        """
        if (attempt := self.attempt) is None:
            if method == "get_run_environment":
                raise ForbiddenError("Only a run's own attempts may read its variables")
            if (run := getattr(getattr(arguments, "owner", arguments), "run", None)) is not None:
                with database.read() as conn:
                    self.reach.require((dag_runs.team_of(conn, run) or missing("run", run)).team, "That run")
            return
        own = StateOwner(None, attempt.run, attempt.task_id, attempt.map_index)
        owner = msgspec.structs.replace(getattr(arguments, "owner", own), item=None)
        # A DAG's callback has no task of its own.
        is_foreign_store = owner != own and owner.asset is None and bool(attempt.task_id or owner.run != own.run)
        if is_foreign_store or getattr(arguments, "run", attempt.run) != attempt.run:
            raise ForbiddenError("This token belongs to an attempt of another task instance")


class TaskTokens:
    """Checks task tokens against the installation's signing key and the attempts that are out."""

    def __init__(self, database: Database) -> None:
        self._database = database
        with database.read() as conn:
            self._signing_key = get_installation(conn).signing_key
        self.dag_of = lru_cache(maxsize=4096)(self._read_dag_of)

    def sign(self, statement: str) -> str:
        return signature(self._signing_key, statement)

    def holder(self, token: str) -> Holder | None:
        """Return the attempt or triggerer that a token was signed for, or None if it is not genuine."""
        return holder_of(self._signing_key, token)

    def caller(self, holder: Holder) -> Caller | None:
        """Look up the holder of a token, or return None if it has ended."""
        with self._database.read() as conn:
            if holder.team is None and (attempt := attempts.unfinished_with_team(conn, holder.id)):
                return Caller(attempt, Reach(attempt.team, who="this task"))
            is_alive = triggerers.is_member(conn, holder.id)
        return Caller(None, Reach(holder.team, who="this trigger")) if is_alive else None

    def _read_dag_of(self, attempt_id: int) -> str | None:
        with self._database.read() as conn:
            return attempts.dag_of_attempt(conn, attempt_id)
