"""Airflow features that Rayflow lacks. A file that asks for one fails to load, with the feature's name."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

from rayflow.sdk.exceptions import NoEffectWarning, UnsupportedFeature

Class = TypeVar("Class", bound=type)

# Arguments of DAGs and operators, which are harmless while they are false or None.
ARGUMENTS = {
    "disable_bundle_versioning": "runs that are not pinned to their code",
    "run_as_user": "running a task as another user",
    "index_urls_from_connection_ids": "package indexes from connections",
}

# Names under `airflow`, as patterns for `module.name`.
IMPORTS = {
    "asset partitions": ("*Partition*", "*Mapper", "*Window", "*.partition_mappers.*"),
    "deadline references of your own": ("*.BaseDeadlineReference", "*.deadline_reference"),
    "adding listeners but through a plugin": ("airflow.listeners.*",),
    "DAG results": ("airflow.sdk.result",),
    "lineage other than through OpenLineage": ("*.lineage", "*.lineage.*"),
}

# These only warn. Most do nothing in Airflow 3 either, and `durable` is its default.
WITHOUT_EFFECT = {
    "sla": "SLAs were removed in Airflow 3",
    "sla_miss_callback": "SLAs were removed in Airflow 3",
    "durable": "a retry triggers another run",
    "access_control": "Rayflow has no permissions for single DAGs or assets",
}

NO_DATABASE = (
    "DAG code cannot reach Rayflow's database, through the ORM or otherwise. "
    "Use Variable, Connection, ti.xcom_pull, DagRun.find, dag_run.get_task_instances or the REST API"
)


def lacking(cause: str, feature: str) -> str:
    return f"{cause}: Rayflow does not support {feature}"


def refuse_unsupported(owner: str, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if value and name in ARGUMENTS:
            raise UnsupportedFeature(lacking(f"{owner} sets {name}", ARGUMENTS[name]))
        if value and name in WITHOUT_EFFECT:
            warn_of_no_effect(name, WITHOUT_EFFECT[name])


def warn_of_no_effect(argument: str, reason: str) -> None:
    warnings.warn(f"{argument} has no effect: {reason}", NoEffectWarning, stacklevel=1)


def without_database(known_as: str, methods: str) -> Callable[[Class], Class]:
    """Give a class the methods with which Airflow's would query its database, each saying what to use instead."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedFeature(f"{known_as}.{name}: {NO_DATABASE}")

    def decorate(cls: Class) -> Class:
        for name in methods.split():
            setattr(cls, name, staticmethod(partial(refuse, name)))
        return cls

    return decorate
