"""Airflow's ways into its database. A session can only be passed on to the queries that Rayflow answers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NoReturn, Self

from rayflow.compat.unavailable import UnavailableAttribute
from rayflow.sdk.context.dag_run import Run, asking_runtime, last_run
from rayflow.sdk.exceptions import UnsupportedFeature
from rayflow.sdk.runtime import running
from rayflow.sdk.unsupported import NO_DATABASE, without_database

NEW_SESSION: Any = None


class Session:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def _nothing_to_do(self, *args: object) -> None:
        """Nothing can have been written through it."""

    __exit__ = close = commit = flush = rollback = expunge_all = _nothing_to_do

    def __getattr__(self, name: str) -> NoReturn:
        raise UnavailableAttribute(f"session.{name}: {NO_DATABASE}")


@contextmanager
def create_session(scoped: bool = True) -> Iterator[Session]:
    yield Session()


def provide_session(func: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(func).parameters).index("session")

    @wraps(func)
    def with_session(*args: Any, **kwargs: Any) -> Any:
        if position >= len(args):
            kwargs.setdefault("session", Session())
        return func(*args, **kwargs)

    return with_session


def initdb(*args: Any, **kwargs: Any) -> None:
    """Do nothing, for a test suite that sets up Airflow's database. Its DAGs need none here."""
    if running:
        raise UnsupportedFeature(NO_DATABASE)


def get_last_dagrun(dag_id: str, session: Any = None, include_externally_triggered: bool = False) -> Run | None:
    return last_run(dag_id, include_externally_triggered)


@without_database("DagModel", "set_is_paused get_paused_dag_ids deactivate_deleted_dags dags_needing_dagruns")
class DagModel:
    """What a task can read of any DAG."""

    dag_id: str
    is_paused: bool
    is_stale: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedFeature(f"DagModel(...) would make a row: {NO_DATABASE}")

    @classmethod
    def get_dagmodel(cls, dag_id: str, session: Any = None) -> Self | None:
        if (outline := asking_runtime("DagModel.get_dagmodel").outline_dag(dag_id)) is None:
            return None
        found = object.__new__(cls)
        found.dag_id, found.is_paused, found.is_stale = dag_id, outline.is_paused, outline.is_stale
        return found

    get_current = get_dagmodel
    is_active = property(lambda self: not self.is_stale)

    def get_is_paused(self, *, session: Any = None) -> bool:
        return self.is_paused

    def get_is_active(self, *, session: Any = None) -> bool:
        return not self.is_stale

    def get_last_dagrun(self, session: Any = None, include_externally_triggered: bool = False) -> Run | None:
        return last_run(self.dag_id, include_externally_triggered)
