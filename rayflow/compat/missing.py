"""Why a name under `airflow` does not exist here, and what to use in its place."""

from difflib import get_close_matches
from fnmatch import fnmatchcase

from rayflow.compat.interface import SERVERS
from rayflow.compat.names import NAMES
from rayflow.compat.successors import successor_of
from rayflow.sdk.unsupported import IMPORTS, NO_DATABASE

ADVICE = {
    "SubDAGs were removed in Airflow 3, and Rayflow has none. Use a TaskGroup": ("*.subdag*", "*.SubDagOperator"),
    NO_DATABASE: (
        *("airflow.utils.session.*", "airflow.utils.db.*", "airflow.utils.sqlalchemy.*", "airflow.jobs.*"),
        *("airflow.settings.Session", "airflow.settings.engine", "airflow.api.*", "airflow.models.base.*"),
        *(f"airflow.models.{name}" for name in ("DagModel", "DagTag", "Log", "Pool", "SlaMiss", "TaskFail", "XCom")),
        *("airflow.models.*Model", "airflow.models.xcom.XCom", "airflow.models.pool.*", "airflow.models.log.*"),
        *("airflow.models.serialized_dag.*", "*.clear_task_instances", "*.get_last_dagrun", "airflow.models.Base"),
        *("*.RenderedTaskInstanceFields", "*.TaskReschedule", "airflow.models.dag.DagTag"),
    ),
    "This is part of Airflow's examples. Copy it into the DAG folder or the plugins folder": (
        "airflow.example_dags.*",
    ),
    "Rayflow has a web server of its own, which takes no plugins": tuple(f"airflow.{name}.*" for name in SERVERS),
    "This needs Airflow 3.4, and Rayflow follows 3.3": ("airflow.providers.standard.sensors.asset.*",),
    **{f"Rayflow does not support {feature}": patterns for feature, patterns in IMPORTS.items()},
    "This moved to a provider package in Airflow 2. Install that, and import it from airflow.providers": (
        *("airflow.contrib.*", "airflow.hooks.*_hook.", "airflow.hooks.dbapi.", "airflow.operators.*_operator."),
        *("airflow.operators.sql.", "airflow.operators.*_to_*.", "airflow.kubernetes.*", "airflow.sensors.*"),
    ),
}


def advice_on(name: str) -> str | None:
    """Return what to use in place of `module.attribute`, or of a module, which is given with a final dot."""
    matching = (advice for advice, patterns in ADVICE.items() if any(fnmatchcase(name, one) for one in patterns))
    return next(matching, None)


def explain_module(module: str) -> str:
    parent = module.rpartition(".")[0]
    if is_provider(module) and parent in NAMES:
        package = "apache-" + "-".join(module.split(".")[:4]).replace("_", "-")
        return f"No module named {module!r}. Install the package {package}"
    if is_provider(module):
        why = successor_of(module) or "The installed version of the provider has no such module"
        return f"No module named {module!r}. {why}"
    if advice := advice_on(f"{module}."):
        return f"Cannot import {module}: {advice}"
    close = get_close_matches(module, NAMES, n=1, cutoff=0.85)
    return f"Rayflow has no module {module!r}" + (f". Did you mean {close[0]!r}?" if close else "")


def suggest_name(module: str, name: str) -> str:
    if is_provider(module) and module not in NAMES:
        return successor_of(name) or "The installed version of the provider has no such name"
    if homes := [other for other, names in NAMES.items() if name in names]:
        return f"{name} is in {min(homes, key=len)}"
    close = get_close_matches(name, NAMES.get(module, ()), n=1)
    return f"Rayflow has no {module}.{name}" + (f". Did you mean {close[0]!r}?" if close else "")


def is_provider(module: str) -> bool:
    """Return whether it is for an installed package to supply."""
    return f"{module}.".startswith("airflow.providers.") and not module.startswith("airflow.providers.standard")
