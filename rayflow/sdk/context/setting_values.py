"""What `conf` answers for a setting: what is given, then what is in force in Rayflow, then Airflow's default."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rayflow.model.masking import is_sensitive
from rayflow.sdk import read_notes
from rayflow.sdk.context.plugins import import_paths
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.exceptions import AirflowConfigException
from rayflow.sdk.providers import described_settings
from rayflow.sdk.runtime import running
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.settings import settings
from rayflow.settings.airflow_cfg import FOLDERS
from rayflow.settings.airflow_defaults import HOME, RELEASES, Name, current_name, defaults_of
from rayflow.settings.credentials import MAY_BE_INDIRECT, is_credential
from rayflow.settings.handing_down import as_text
from rayflow.settings.schema import known_names
from rayflow.settings.sources import from_environment, from_files
from rayflow.settings.values import existing_path, output_of, path_to_write

# Rayflow's default for it stands for no limit, and is of no use as a number.
UNLIMITED_BY_DEFAULT = ("core", "parallelism")


def value_of(asked: Name, set_by_code: Mapping[Name, str]) -> str | None:
    value = _value(asked, set_by_code)
    if asked not in FOLDERS:
        read_notes.note(read_notes.Kind.SETTING, " ".join(asked), read_notes.state_of(value))
    return value


def _value(asked: Name, set_by_code: Mapping[Name, str]) -> str | None:
    name = current_name(asked)
    if is_credential(name):
        return None
    if name == ("api", "base_url"):
        return settings().public_url
    if name in FOLDERS:
        return _folder(FOLDERS[name])
    for source in (from_environment(), set_by_code, from_files()):
        given = source.get(asked, source.get(name))
        if not given and (secret := _given_indirectly(name, source)) is not None:
            mask_secret(secret, name[1])
            return secret
        if given is not None:
            return _with_paths_located(name, as_text(given))
    return _in_force(name) or airflow_default(name)


def _given_indirectly(name: Name, source: Mapping[Name, Any]) -> str | None:
    """Return what the key's `_cmd` prints or its `_secret` names. Only keys that hold a secret have those."""
    section, key = name
    command, path = source.get((section, f"{key}_cmd")), source.get((section, f"{key}_secret"))
    if not (command or path) or not (name in MAY_BE_INDIRECT or _of_providers().get(name, {}).get("sensitive")):
        return None
    if command:
        return output_of(name, command)
    answers = (backend_lookup.ask(backend, "get_config", str(path)) for backend in backend_lookup.configured())
    if (answer := next((one for one in answers if one is not None), None)) is None:
        raise AirflowConfigException(f"[{section}] {key}_secret names {path!r}, which no secrets backend has")
    return as_text(answer)


def _with_paths_located(name: Name, text: str) -> str:
    if name == ("openlineage", "config_path") and text:
        return str(existing_path(text) or text)
    if name == ("openlineage", "transport") and "log_file_path" in text:
        with suppress(ValueError):
            return json.dumps(json.loads(text, object_hook=_with_log_file_located))
    return text


def _with_log_file_located(transport: dict[str, Any]) -> dict[str, Any]:
    path = transport.get("log_file_path")
    return (
        transport | {"log_file_path": path_to_write(path)} if isinstance(path, str) and "://" not in path else transport
    )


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
    default = _of_providers().get(name, {}).get("default")
    return None if default is None else str(default)


def _of_providers() -> Mapping[Name, dict[str, Any]]:
    # Only code that uses a provider pays for finding them all.
    return described_settings() if "airflow.providers" in sys.modules else {}


def _release_in_use() -> int:
    loading = definition_context.loading
    chosen = (loading and loading.reading().airflow_version) or settings().core.airflow_version
    if running and not loading:
        return int(running[-1].dag.airflow_version or chosen or 3)
    is_marked = any(
        frame.f_globals.get(definition_context.AIRFLOW_3_MARK) for frame in definition_context.author_frames()
    )
    return chosen or (3 if is_marked else 2)


def all_names(set_by_code: Mapping[Name, str]) -> set[Name]:
    """Return the settings that have a value."""
    names = {*from_environment(), *set_by_code, *from_files(), *filter(_in_force, known_names())}
    names.update(*map(defaults_of, RELEASES), filter(airflow_default, _of_providers()))
    return {current_name(name) for name in names if not is_credential(name)}


def source_of(name: Name) -> str:
    if name in from_environment():
        return "env var"
    return "airflow.cfg" if name in from_files() else "default"


def is_secret(name: Name) -> bool:
    return is_credential(name) or is_sensitive(name[1]) or name[1].endswith("backend_kwargs")
