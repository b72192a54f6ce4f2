"""Bundles: the places that code comes from."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from rayflow.model.dag_spec import LOCAL_SETTINGS, DagSpec
from rayflow.model.protocol.planning import Forecast

DAG_FOLDER = "dags-folder"
# What the Python client has shipped. Each DAG of these two has a snapshot of its own.
SUBMITTED, DEPLOYED = "submitted", "deployed"
NAME_PATTERN = r"^\w[\w. -]{0,99}$"
# In the root of a snapshot whose bundle has options.
OPTIONS_FILE = "bundle.json"
# Where it is looked for first. It may be anywhere on the path.
LOCAL_SETTINGS_FILE = f"config/{LOCAL_SETTINGS}.py"
# The folders of a project's snapshot: the project, and the author's modules from outside it.
PROJECT, MODULES = "project", "modules"
# Beside the files that the Python client sends, which are named by their digests.
MANIFEST_FILE = "manifest.json"


AirflowVersion = Literal[2, 3]


class Reading(Struct, frozen=True):
    """Which Airflow release a bundle's files are read as. It is kept, so that no new file moves a DAG's dates."""

    version: AirflowVersion | None = None
    # "upgrade" is for a bundle whose files an earlier Rayflow read one by one.
    source: Literal["setting", "import", "files", "upgrade"] = "files"
    # By id, the DAGs that already had their dates from a reading of their own.
    exceptions: dict[str, AirflowVersion] = {}


class BundleOptions(Struct, frozen=True, omit_defaults=True):
    """How to run a snapshot's code. Its paths are from the snapshot's root."""

    # With none, each file is read by its own imports.
    airflow_version: AirflowVersion | None = None
    # Where attempts start. A DAG folder's start in the root, as Airflow's do in the folder that holds it.
    working_folder: str = ""
    # A project's modules are found here before installed ones, and in `late_import_paths` after them.
    import_paths: tuple[str, ...] = ()
    late_import_paths: tuple[str, ...] = ()
    # The files that define plugins, so that no load has to search for them.
    plugins: tuple[str, ...] = ()
    airflow_exceptions: dict[str, AirflowVersion] = {}
    # Why the Airflow release is not known, and what would decide it.
    undecided: str | None = None


@dataclass
class Bundle:
    name: str
    kind: Literal["folder", "git", "upload"]
    team: str | None = None


@dataclass
class SnapshotLimits:
    file_mib: int
    total_mib: int
    files: int


@dataclass
class SnapshotReply:
    # None until the server has every file.
    snapshot_id: str | None
    lacking: list[str]
    # Shows, when the snapshot is submitted or deployed, that this user has sent it.
    receipt: str | None = None


@dataclass
class GitState:
    commit: str
    # Whether the project had changes or new files that were not committed.
    is_dirty: bool


class Trial(Struct, frozen=True):
    """What the processor made of shipped code. It has stored nothing."""

    dags: list[DagSpec] = []
    error: str | None = None
    forecasts: dict[str, Forecast] = {}
    warnings: list[str] = []
    # By task id, the installed packages that it will surely import.
    packages: dict[str, list[str]] = {}
    # What its runs execute: the shipped code, with the installation's plugins, policies and backends.
    snapshot_id: str | None = None


def file_key(bundle: str, file: str) -> str:
    """The name under which the database knows a file of a bundle's snapshots."""
    return file if bundle == DAG_FOLDER else f"@{bundle}/{file}"


def split_key(key: str) -> tuple[str, str]:
    bundle, _, file = key.partition("/")
    return (bundle[1:], file) if key.startswith("@") else (DAG_FOLDER, key)


class Provenance(Struct, frozen=True):
    """Where a version came from, if from the Python client."""

    author: str | None = None
    # It was sent for one run, and not deployed.
    is_submission: bool = False
    git: GitState | None = None
    # The author's, when they sent it.
    team: str | None = None


class Review(Struct, frozen=True):
    """What is wrong with an installation's settings and extensions, and which parts of them have no effect."""

    errors: list[str] = []
    warnings: list[str] = []
