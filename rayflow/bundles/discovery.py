"""Which files of a DAG folder are DAG files."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from rayflow.bundles.listing.folders import is_environment, is_junk
from rayflow.bundles.listing.ignore_rules import IgnoreRules, Syntax
from rayflow.model.bundles import AirflowVersion
from rayflow.model.errors import InvalidError
from rayflow.settings import Core

IGNORE_FILE = ".airflowignore"
SYNTAX_OF_RELEASE: dict[int | None, Syntax] = {2: "mostly regexp", 3: "glob", None: "either"}


@dataclass
class Discovery:
    """The DAG files that were found, and the problems of others, by paths relative to the DAG folder."""

    files: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)


def might_define_dags(source: bytes) -> bool:
    """Apply Airflow's safe mode, which keeps scripts and helpers from being run as DAG files."""
    text = source.lower()
    return (b"airflow" in text or b"rayflow" in text) and (b"dag" in text or b"asset" in text)


def find_dag_files(folder: Path, core: Core, airflow_version: AirflowVersion | None = None) -> Discovery:
    syntax = core.dag_ignore_file_syntax or SYNTAX_OF_RELEASE[airflow_version or core.airflow_version]
    found = Discovery()

    def visit(current: Path, prefix: str, rules: IgnoreRules, ancestors: frozenset[Path]) -> None:
        try:
            rules = rules.with_file(current / IGNORE_FILE, prefix, syntax)
        except InvalidError as error:
            found.problems[prefix + IGNORE_FILE] = f"{error}."
        for path in sorted(current.iterdir(), key=str):
            name = prefix + path.name
            if is_junk(path.name):
                continue
            if path.is_dir():
                real = path.resolve()
                if not (real in ancestors or is_environment(path) or rules.ignores(f"{name}/")):
                    visit(path, f"{name}/", rules, ancestors | {real})
            elif path.suffix in (".py", ".zip") and path.is_file() and not rules.ignores(name):
                if path.suffix == ".py":
                    source = path.read_bytes()
                    if not core.dag_discovery_safe_mode or might_define_dags(source):
                        found.files.append(name)
                    elif might_define_dags(source.replace(b"\0", b"")):
                        found.problems[name] = (
                            "Python cannot read this file, which looks like UTF-16. Save it as UTF-8."
                        )
                elif _packages_dags(path):
                    found.problems[name] = "DAGs in a zip file are not supported. Unpack it into the DAG folder."

    visit(folder, "", IgnoreRules(), frozenset({folder.resolve()}))
    return found


def _packages_dags(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            modules = [name for name in archive.namelist() if name.endswith(".py") and "/" not in name]
            for name in modules:
                with archive.open(name) as module:
                    if might_define_dags(module.read(1 << 20)):
                        return True
    except Exception:  # A damaged or encrypted archive can raise nearly anything, and is only a data file.
        return False
    return False
