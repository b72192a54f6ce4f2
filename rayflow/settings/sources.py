"""Where settings come from: `RAYFLOW__SECTION__KEY`, `AIRFLOW__SECTION__KEY`, `rayflow.toml`, then `airflow.cfg`."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rayflow.model.errors import InvalidError
from rayflow.settings.airflow_cfg import AirflowCfg, airflow_home, find_airflow_cfg
from rayflow.settings.airflow_defaults import Name, current_name, normalized
from rayflow.settings.credentials import NEVER_INHERITED, is_credential
from rayflow.settings.schema import Settings

# An `Inherited`, as JSON. A process that has it looks for no airflow.cfg.
INHERITED = "RAYFLOW_INHERITED"
AIRFLOW_KEY = "AIRFLOW__CORE__FERNET_KEY"
# In the home, for the Fernet key that Rayflow makes when it is given none.
KEY_FILE = "fernet-key"


class Inherited(msgspec.Struct):
    """What a process that runs DAG code gets in place of `airflow.cfg`, which has credentials."""

    values: dict[str, dict[str, str]] = {}
    # Where a relative path in a setting may start: the folder that Rayflow was started in, and that of the file.
    folders: list[str] = []


def home_folder(environ: Mapping[str, str] = os.environ) -> Path:
    return Path(environ.get("RAYFLOW_HOME") or "~/.rayflow").expanduser().absolute()


def from_toml(environ: Mapping[str, str]) -> dict[Name, Any]:
    file = home_folder(environ) / "rayflow.toml"
    if file.parent.is_file():
        raise InvalidError(f"RAYFLOW_HOME must be a folder, and {file.parent} is a file")
    try:
        text = file.read_text(encoding="utf-8-sig") if file.exists() else ""
        sections = msgspec.convert(tomllib.loads(text), dict[str, dict[str, Any]])
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidError(f"{file} must be TOML with every key in a [section]: {error}") from None
    return {normalized(section, key): value for section, keys in sections.items() for key, value in keys.items()}


def name_in(variable: str) -> Name:
    section, _, key = variable.partition("__")[2].partition("__")
    return normalized(section, key)


def from_variables(environ: Mapping[str, str], prefix: str) -> dict[Name, str]:
    return {name_in(variable): value for variable, value in environ.items() if variable.startswith(prefix) and value}


def from_airflow_variables(environ: Mapping[str, str]) -> dict[Name, str]:
    """Return them by current name. Of an old name and the current one, the current one counts."""
    given = from_variables(environ, "AIRFLOW__")
    return {current_name(name): given.get(current_name(name), value) for name, value in given.items()}


def chosen_airflow_config(environ: Mapping[str, str]) -> str | None:
    chosen = environ.get("RAYFLOW__CORE__AIRFLOW_CONFIG") or from_toml(environ).get(("core", "airflow_config"))
    return str(chosen) if chosen else None


def airflow_cfg(environ: Mapping[str, str]) -> AirflowCfg | None:
    return None if INHERITED in environ else find_airflow_cfg(environ, chosen_airflow_config(environ))


def inherited(environ: Mapping[str, str] = os.environ) -> Inherited:
    """Return what this process has inherited or, failing that, what it would hand down."""
    if INHERITED in environ:
        return msgspec.json.decode(environ[INHERITED], type=Inherited)
    cfg = airflow_cfg(environ)
    values = {name: value for name, value in _from_airflow_cfg(environ, cfg).items() if not is_credential(name)}
    folders = [str(cfg.path.parent)] if cfg else []
    with suppress(FileNotFoundError):  # A deployment may have replaced it since the start.
        folders.insert(0, str(Path.cwd()))
    return Inherited(by_section(values), folders)


def _from_airflow_cfg(environ: Mapping[str, str], cfg: AirflowCfg | None) -> dict[Name, str]:
    if INHERITED in environ:
        return {
            (section, key): value for section, keys in inherited(environ).values.items() for key, value in keys.items()
        }
    if cfg is None:
        return {}
    # Airflow's default folder is meant only by someone who has no DAGs of Rayflow's own.
    has_own = Path("dags").exists() or (home_folder(environ) / "dags").exists()
    return cfg.values if has_own else cfg.default_dags | cfg.values


def by_section(values: Mapping[Name, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for (section, key), value in values.items():
        sections.setdefault(section, {})[key] = value
    return sections


def from_files(environ: Mapping[str, str] = os.environ) -> dict[Name, Any]:
    return _from_airflow_cfg(environ, airflow_cfg(environ)) | from_toml(environ)


def from_environment(environ: Mapping[str, str] = os.environ) -> dict[Name, str]:
    theirs = {name: value for name, value in from_airflow_variables(environ).items() if name not in NEVER_INHERITED}
    return theirs | from_variables(environ, "RAYFLOW__")


def raw_settings(environ: Mapping[str, str] = os.environ) -> dict[str, dict[str, Any]]:
    """Every key that is set, by section, whether Rayflow knows it or not."""
    values = from_files(environ) | from_environment(environ)
    if base_url := values.pop(("webserver", "base_url"), None):  # Its place in Airflow 2.
        values.setdefault(("api", "base_url"), base_url)
    return by_section(values)


def own_fernet_key(environ: Mapping[str, str]) -> str | None:
    """Return the key that Rayflow has without Airflow's variable, if it has one yet."""
    if key := environ.get("RAYFLOW__CORE__FERNET_KEY") or from_toml(environ).get(("core", "fernet_key")):
        return str(key)
    file = home_folder(environ) / KEY_FILE
    return file.read_text().strip() if file.exists() else None


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    sections = raw_settings(environ)
    # Airflow's variable may be set only for a while, as for an import. So beside a key of Rayflow's it only decrypts.
    if environ.get(AIRFLOW_KEY) and not environ.get("RAYFLOW__CORE__FERNET_KEY") and (own := own_fernet_key(environ)):
        sections["core"]["fernet_key"] = f"{own},{environ[AIRFLOW_KEY]}"
    try:
        for section, key in (("ray", "resources"), ("ray", "labels"), ("oidc", "teams")):
            if isinstance(text := sections.get(section, {}).get(key), str):
                sections[section][key] = msgspec.json.decode(text)
        for key in ("admins", "operators", "submitters", "viewers"):
            if isinstance(text := sections.get("oidc", {}).get(key), str):
                sections["oidc"][key] = _as_list(text)
        found = msgspec.convert(sections | {"home": home_folder(environ)}, Settings, strict=False)
    except msgspec.DecodeError as error:
        raise InvalidError(f"Invalid setting: {str(error).replace('$.', '')}") from None
    return found if INHERITED in environ else _with_airflows_folders(found, environ)


def home_in_use(found: Settings, environ: Mapping[str, str]) -> Path | None:
    """Return Airflow's home, if the user has named it or Rayflow has its DAG folder from there."""
    cfg = airflow_cfg(environ)
    is_from_cfg = cfg and cfg.values.get(("core", "dags_folder")) == found.core.dags_folder
    return airflow_home(environ) or (cfg.path.parent if cfg and is_from_cfg else None)


def _with_airflows_folders(found: Settings, environ: Mapping[str, str]) -> Settings:
    """Take `plugins` and `config` from Airflow's home, as Airflow does, unless they are beside the DAG folder."""
    if (home := home_in_use(found, environ)) is None:
        return found
    at_home = {
        f"{name}_folder": str(home / name)
        for name in ("plugins", "config")
        if not (getattr(found.core, f"{name}_folder") or found.bundle_folders[name].exists()) and (home / name).is_dir()
    }
    return replace(found, core=replace(found.core, **at_home))


def _as_list(text: str) -> Any:
    """Read a comma list, or JSON for names that have commas."""
    return msgspec.json.decode(text) if text.startswith("[") else list(filter(None, map(str.strip, text.split(","))))


@cache
def settings() -> Settings:
    """This process's settings, read once."""
    return load_settings()
