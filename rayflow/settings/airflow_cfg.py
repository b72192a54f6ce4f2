"""Finding and reading `airflow.cfg`."""

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import msgspec

from rayflow.model.errors import InvalidError
from rayflow.settings.airflow_defaults import RELEASES, Name, current_name, defaults_of, is_default, normalized
from rayflow.settings.credentials import NEVER_INHERITED
from rayflow.settings.schema import Settings, known_names

# Holds the value of AIRFLOW_HOME where it is Rayflow that has set that, for DAG code.
OWN_AIRFLOW_HOME = "RAYFLOW_AIRFLOW_HOME"
# A file with so many of Airflow's defaults was written by Airflow. Nobody has chosen them.
DEFAULTS_OF_A_GENERATED_FILE = 50
# Airflow writes a key of its own into every file, and taking it would make the stored secrets unreadable.
NEVER_FROM_THE_FILE = NEVER_INHERITED | {("core", "fernet_key"), ("api", "ssl_ca_file"), ("api", "admin_password")}
AIRFLOWS_OWN = "stays Airflow's own"
FOLDERS = {("core", "dags_folder"): "dags", ("core", "plugins_folder"): "plugins"}
# These are taken only from a file that the user has pointed at, and not from one that happens to be in ~/airflow.
SOURCES_OF_DAGS = {("core", "dags_folder"), ("dag_processor", "dag_bundle_config_list")}
# Airflow 3 has other defaults for these, and obeys the old ones in a file that Airflow 2 wrote. They move dates.
OUTLASTING_AN_UPGRADE = {
    ("scheduler", key) for key in ("catchup_by_default", "create_cron_data_intervals", "create_delta_data_intervals")
}
SHORT_BOOLEANS = {"t": "true", "f": "false"}


@dataclass(frozen=True)
class AirflowCfg:
    path: Path
    # What somebody has chosen, by current name.
    values: dict[Name, str] = field(default_factory=dict)
    # The choices that Rayflow has a setting for and cannot take, each with why.
    refused: dict[Name, str] = field(default_factory=dict)
    # Its `dags_folder`, if that is where Airflow has it by default.
    default_dags: dict[Name, str] = field(default_factory=dict)


def airflow_home(environ: Mapping[str, str]) -> Path | None:
    """Return Airflow's home, if the user has named one."""
    home = environ.get("AIRFLOW_HOME")
    return _as_path(home) if home and home != environ.get(OWN_AIRFLOW_HOME) else None


def named_file(environ: Mapping[str, str], chosen: str | None) -> Path | None:
    """Return the file that `[core] airflow_config`, given as `chosen`, or AIRFLOW_CONFIG names."""
    name = chosen or environ.get("AIRFLOW_CONFIG")
    return _as_path(name) if name else None


def find_airflow_cfg(environ: Mapping[str, str], chosen: str | None) -> AirflowCfg | None:
    home = airflow_home(environ) or _as_path("~/airflow")
    path = named_file(environ, chosen) or home / "airflow.cfg"
    # Unlike Path's, it is also false where a folder on the way may not be searched.
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    try:
        return _read(path, path.read_bytes(), home, bool(airflow_home(environ) or named_file(environ, chosen)))
    except OSError as error:
        raise InvalidError(f"{path} cannot be read: {error.strerror}. {_how_to_skip()}") from None


def _as_path(text: str) -> Path:
    return Path(expanded(text)).absolute()


def expanded(text: str) -> str:
    """Expand variables and a leading ~, as Airflow does in every value."""
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111


def _how_to_skip() -> str:
    return f"RAYFLOW__CORE__AIRFLOW_CONFIG={os.devnull} has Rayflow read no such file."


@lru_cache(maxsize=1)
def _read(path: Path, content: bytes, home: Path, is_pointed_at: bool) -> AirflowCfg:
    written = _parse(path, content)
    untouched = max(
        ({name for name in written if _is_untouched(name, written[name], one)} for one in RELEASES), key=len
    )
    if len(untouched) < DEFAULTS_OF_A_GENERATED_FILE:
        untouched = set()
    elif is_pointed_at:
        untouched -= {name for name in OUTLASTING_AN_UPGRADE & untouched if is_default(name, written[name], 2)}
    cfg = AirflowCfg(path)
    for name, value in written.items():
        if name in FOLDERS and Path(value) in (home / FOLDERS[name], path.parent / FOLDERS[name]):
            if is_pointed_at and name in SOURCES_OF_DAGS and Path(value).is_dir():
                cfg.default_dags[name] = value
        elif name in untouched or (name in known_names() and not value):
            continue
        elif name not in known_names():
            cfg.values[name] = value
        elif name in SOURCES_OF_DAGS and not is_pointed_at:
            cfg.refused[name] = "would run Airflow's DAGs here too. Set AIRFLOW_HOME or AIRFLOW_CONFIG to have that"
        elif problem := _problem_with(name, value := _plain(name, value)):
            cfg.refused[name] = problem
        else:
            cfg.values[name] = value
    return cfg


def _is_untouched(name: Name, value: str, release: int) -> bool:
    return name in defaults_of(release) and name not in FOLDERS and is_default(name, value, release)


def _parse(path: Path, content: bytes) -> dict[Name, str]:
    """Return the file's values by current name. Errors quote no line, since it may hold a password."""
    import configparser

    parser = configparser.ConfigParser(strict=False)
    try:
        parser.read_file(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not UTF-8 text. {_how_to_skip()}") from None
    except configparser.MissingSectionHeaderError as error:
        raise InvalidError(f"Line {error.lineno} of {path} is not in a [section]. {_how_to_skip()}") from None
    except configparser.ParsingError as error:
        line = error.errors[0][0]
        raise InvalidError(f"Line {line} of {path} is neither a [section] nor key = value. {_how_to_skip()}") from None
    values: dict[Name, str] = {}
    for section in parser.sections():
        for key, value in parser.items(section, raw=True):
            with suppress(configparser.InterpolationError):
                value = parser.get(section, key)
            name = normalized(section, key)
            # Of an old name and the current one, the current one counts.
            if name == current_name(name) or current_name(name) not in values:
                values[current_name(name)] = expanded(value.strip())
    return values


def _plain(name: Name, value: str) -> str:
    """Spell a boolean as Rayflow reads it. Airflow also takes a letter, and a comment after it."""
    word = value.partition("#")[0].strip().lower()
    word = SHORT_BOOLEANS.get(word, word)
    return word if word in ("true", "false") and not _problem_with(name, word) and name not in FOLDERS else value


def _problem_with(name: Name, value: str) -> str | None:
    section, key = name
    if name in NEVER_FROM_THE_FILE:
        return AIRFLOWS_OWN
    if name in FOLDERS and not Path(value).is_dir():
        return f"names {value}, which is no folder here"
    try:
        msgspec.convert({section: {key: value}, "home": Path()}, Settings, strict=False)
    except msgspec.ValidationError as error:
        return f"has a value that Rayflow cannot use ({str(error).partition(' - at ')[0]})"
    return None
