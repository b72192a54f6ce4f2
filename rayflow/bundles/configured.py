"""The bundles that the settings name, in the form of Airflow's `dag_bundle_config_list`."""

import re
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from rayflow.model.bundles import DAG_FOLDER, DEPLOYED, NAME_PATTERN, SUBMITTED
from rayflow.model.errors import InvalidError
from rayflow.settings import Seconds, Settings, project_folders

SETTING = "[dag_processor] dag_bundle_config_list"


class _Options(Struct, frozen=True, forbid_unknown_fields=True):
    path: str | None = None
    repo_url: str | None = None
    git_conn_id: str | None = None
    tracking_ref: str = "HEAD"
    subdir: str = ""
    refresh_interval: Seconds = 60
    airflow_version: Literal[2, 3] | None = None

    @property
    def is_git(self) -> bool:
        return bool(self.repo_url or self.git_conn_id)


class Origin(_Options, frozen=True):
    team: str | None = None


class _Entry(Struct, forbid_unknown_fields=True):
    name: str
    classpath: str = ""
    kwargs: _Options = field(default_factory=_Options)
    team_name: str | None = None


def configured_bundles(settings: Settings) -> dict[str, Origin]:
    """Return the origin of each bundle, by name.

    The DAG folder is always among them. An entry with no other place gives its options.
    """
    given = settings.dag_processor.dag_bundle_config_list
    try:
        entries = msgspec.convert(msgspec.json.decode(given) if isinstance(given, str) else given, list[_Entry])
    except msgspec.DecodeError as error:
        raise InvalidError(f"Invalid setting {SETTING}: {error}") from None
    bundles: dict[str, Origin] = {}
    for entry in entries:
        origin = Origin(**msgspec.structs.asdict(entry.kwargs), team=entry.team_name)
        kind = entry.classpath.rpartition(".")[2]
        if kind not in ("", "GitDagBundle" if origin.is_git else "LocalDagBundle"):
            raise InvalidError(f"{SETTING}: {entry.name!r} must be a LocalDagBundle, or a GitDagBundle with a repo_url")
        if Path(origin.subdir).is_absolute() or ".." in Path(origin.subdir).parts:
            raise InvalidError(f"{SETTING}: the subdir {origin.subdir!r} leaves the repository")
        if not origin.is_git and folders_of(origin, settings)["dags"] == settings.bundle_folders["dags"]:
            entry.name, origin = DAG_FOLDER, msgspec.structs.replace(origin, path=None)
        else:
            check_bundle_name(entry.name)
        if bundles.setdefault(entry.name, origin) is not origin:
            raise InvalidError(f"{SETTING} has the bundle {entry.name!r} twice")
    return {DAG_FOLDER: Origin()} | bundles


def check_bundle_name(name: str) -> None:
    if name in (DAG_FOLDER, SUBMITTED, DEPLOYED):
        raise InvalidError(f"The bundle name {name!r} is Rayflow's own. Choose another.")
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidError(f"The bundle name {name!r} must have 1 to 100 letters, digits, spaces and _ . -")


def folders_of(origin: Origin, settings: Settings) -> dict[str, Path]:
    return project_folders(Path(origin.path).expanduser().absolute()) if origin.path else settings.bundle_folders
