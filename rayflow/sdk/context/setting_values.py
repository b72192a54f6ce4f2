"""What `conf` answers for a setting: what is given, then what is in force in Rayflow, then Airflow's default."""

import os
import sys
from collections.abc import Mapping

from rayflow.model.masking import is_sensitive
from rayflow.sdk.context.plugins import import_paths
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.providers import default_settings
from rayflow.sdk.runtime import running
from rayflow.settings import settings
from rayflow.settings.airflow_defaults import HOME, RELEASES, Name, current_name, defaults_of
from rayflow.settings.credentials import is_credential
from rayflow.settings.handing_down import as_text
from rayflow.settings.schema import known_names
from rayflow.settings.sources import from_environment, from_files

# Rayflow's default for it stands for no limit, and is of no use as a number.
UNLIMITED_BY_DEFAULT = ("core", "parallelism")


def value_of(asked: Name, set_by_code: Mapping[Name, str]) -> str | None:
    name = current_name(asked)
    if is_credential(name):
        return None
    if name == ("api", "base_url"):
        return settings().public_url
    if name in (("core", "dags_folder"), ("core", "plugins_folder")):
        return _folder(name[1].removesuffix("_folder"))
    for source in (from_environment(), set_by_code, from_files()):
        if (value := source.get(asked, source.get(name))) is not None:
            return as_text(value)
    return _in_force(name) or airflow_default(name)


def _folder(name: str) -> str:
    """Return the copy that this code was loaded from, which is the only one that every machine has."""
    if paths := import_paths():
        return paths[0] if name == "dags" else f"{paths[-1]}/{name}"
    return str(settings().bundle_folders[name])


def _in_force(name: Name) -> str | None:
    if name not in known_names() or name == UNLIMITED_BY_DEFAULT:
        return None
    section, key = name
    value = getattr(getattr(settings(), section), key)
    return None if value is None else as_text(value)


def airflow_default(name: Name) -> str | None:
    """Return the default in the release that the calling code is read as or, if only the other has one, in that."""
    for release in (_release_in_use(), *RELEASES):
        if (default := defaults_of(release).get(name)) is not None:
            return default.replace(HOME, os.environ.get("AIRFLOW_HOME", ""))
    return _defaults_of_providers().get(name)


def _defaults_of_providers() -> Mapping[Name, str]:
    # Only code that uses a provider pays for finding them all.
    return default_settings() if "airflow.providers" in sys.modules else {}


def _release_in_use() -> int:
    loading = definition_context.loading
    chosen = (loading and loading.airflow_version) or settings().core.airflow_version
    if running and not loading:
        return int(chosen or running[-1].dag.airflow_version or 3)
    is_marked = any(
        frame.f_globals.get(definition_context.AIRFLOW_3_MARK) for frame in definition_context.author_frames()
    )
    return chosen or (3 if is_marked else 2)


def all_names(set_by_code: Mapping[Name, str]) -> set[Name]:
    """Return the settings that have a value."""
    names = {*from_environment(), *set_by_code, *from_files(), *filter(_in_force, known_names())}
    names.update(*map(defaults_of, RELEASES), _defaults_of_providers())
    return {current_name(name) for name in names if not is_credential(name)}


def source_of(name: Name) -> str:
    if name in from_environment():
        return "env var"
    return "airflow.cfg" if name in from_files() else "default"


def is_secret(name: Name) -> bool:
    return is_credential(name) or is_sensitive(name[1]) or name[1].endswith("backend_kwargs")
