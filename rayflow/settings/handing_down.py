"""How settings reach the processes that run DAG code, on this machine and on others."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rayflow.model.masking import is_sensitive
from rayflow.settings.airflow_cfg import OWN_AIRFLOW_HOME
from rayflow.settings.airflow_defaults import Name
from rayflow.settings.credentials import INDIRECT, is_credential
from rayflow.settings.schema import known_names
from rayflow.settings.sources import INHERITED, Inherited, inherited, name_in, raw_settings, settings

SHARED_SECTIONS = ("core", "api", "scheduler", "operators", "sensors", "smtp", "spot")
# Their names sound like those of secrets, and without them a worker would look for its secrets elsewhere.
BACKEND_SECTIONS = ("secrets", "workers")


def as_text(value: Any) -> str:
    """Spell a value of rayflow.toml as a variable would."""
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def without_credentials(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a process that runs DAG code. They hold what it may know of airflow.cfg."""
    kept = {variable: value for variable, value in environ.items() if not _holds_credentials(variable)}
    return kept | {INHERITED: _encoded(inherited(environ))}


def _holds_credentials(variable: str) -> bool:
    if variable.startswith(("RAYFLOW__", "AIRFLOW__")):
        return is_credential(name_in(variable))
    return variable in ("PGPASSWORD", "AIRFLOW_CONFIG")


def _encoded(inheritance: Inherited) -> str:
    return msgspec.json.encode(inheritance).decode()


def shared_environment() -> dict[str, str]:
    """The settings that bear on how DAG code behaves, as variables for workers on other machines."""
    variables, others = {}, Inherited(folders=inherited().folders)
    for section, keys in raw_settings().items():
        for key, value in keys.items():
            if not _may_leave_the_machine((section, key)):
                continue
            if section in SHARED_SECTIONS and (section, key) in known_names():
                variables[f"RAYFLOW__{section}__{key}".upper()] = as_text(value)
            elif section in BACKEND_SECTIONS or (section, key) not in known_names():
                others.values.setdefault(section, {})[key] = as_text(value)
    # OpenLineage's client has variables of its own.
    variables |= {
        name: os.environ[name] for name in os.environ if name.startswith("OPENLINEAGE_") and not is_sensitive(name)
    }
    return variables | {INHERITED: _encoded(others)}


def _may_leave_the_machine(name: Name) -> bool:
    section, key = name
    if is_credential(name) or section == "database" or name == ("core", "airflow_config"):
        return False
    # `_cmd` and `_secret` after the name of a secret only say where to get it.
    is_indirect = any(key.endswith(ending) and is_sensitive(key.removesuffix(ending)) for ending in INDIRECT)
    return section in BACKEND_SECTIONS or is_indirect or not (is_sensitive(key) or key.endswith(("_password", "_key")))


def adopt_environment(shared: Mapping[str, str]) -> None:
    """Apply the scheduler's `shared_environment`, except for what this machine sets itself."""
    if not shared:
        return
    own, theirs = inherited(), inherited({INHERITED: "{}", **shared})
    for section, keys in own.values.items():
        theirs.values.setdefault(section, {}).update(keys)
    theirs.folders = list(dict.fromkeys(theirs.folders + own.folders))
    os.environ.update({**shared, **os.environ, INHERITED: _encoded(theirs)})
    settings.cache_clear()


def leave_for(folder: Path) -> None:
    """Change the working folder, with settings that name relative paths still meaning what they did."""
    found = settings()
    os.environ[INHERITED] = _encoded(inherited())
    os.environ["RAYFLOW_HOME"] = str(found.home)
    os.environ["RAYFLOW__CORE__DAGS_FOLDER"] = str(found.bundle_folders["dags"])
    if found.core.plugins_folder:
        os.environ["RAYFLOW__CORE__PLUGINS_FOLDER"] = str(found.bundle_folders["plugins"])
    if found.api.ssl_ca_file:
        os.environ["RAYFLOW__API__SSL_CA_FILE"] = str(Path(found.api.ssl_ca_file).expanduser().absolute())
    if found.core.storage:
        os.environ["RAYFLOW__CORE__STORAGE"] = found.storage_url
    settings.cache_clear()
    settings()
    os.chdir(folder)


def ensure_airflow_home() -> None:
    """Set AIRFLOW_HOME, as Airflow always does, since files build paths from it. By default the DAG folder is in it."""
    if "AIRFLOW_HOME" not in os.environ:
        os.environ["AIRFLOW_HOME"] = os.environ[OWN_AIRFLOW_HOME] = str(settings().bundle_folders["dags"].parent)
