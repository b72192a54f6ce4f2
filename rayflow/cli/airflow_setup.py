"""Saying, in `dags check` and at start-up, which of Airflow's settings and plugins are wrong or have no effect."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec
from msgspec.structs import replace
from typer import echo

from rayflow.model.bundles import OPTIONS_FILE, BundleOptions, Review
from rayflow.model.dag_spec import LOCAL_SETTINGS
from rayflow.model.errors import InvalidError
from rayflow.settings import raw_settings, settings, without_credentials
from rayflow.settings.sources import airflow_cfg, home_in_use
from rayflow.settings.unused import without_effect

# Set for the components that a command starts, which would each say the same again.
REVIEWED = "RAYFLOW_SETUP_REVIEWED"
# Providers take long to import the first time.
LEAST_SECONDS = 120


@contextmanager
def linked_project(dags: Path, reading: BundleOptions) -> Iterator[Path]:
    """Yield a root that has what a snapshot of a DAG folder would. Tasks get nothing else, so no check may see more."""
    from rayflow.bundles.extension_files import plugin_files

    folders = settings().folders_around(dags)
    options = replace(reading, plugins=plugin_files(folders["plugins"], settings().core))
    with tempfile.TemporaryDirectory(prefix="rayflow-check-") as root:
        for name, place in folders.items():
            Path(root, name).symlink_to(place)
        Path(root, OPTIONS_FILE).write_bytes(msgspec.json.encode(options))
        yield Path(root)


def review(dags: Path) -> Review:
    """Review the settings, and the extensions that the DAGs of a folder would have."""
    found = Review(warnings=[*without_effect(), *_folders_passed_over(dags)])
    if not _has_extensions(dags):
        return found
    seconds = max(settings().core.dagbag_import_timeout, LEAST_SECONDS)
    with linked_project(dags, BundleOptions()) as root:
        command = [sys.executable, "-P", "-m", "rayflow.bundles.loading.review", str(root)]
        try:
            ended = subprocess.run(
                command,
                cwd=root,
                env=without_credentials(os.environ) | {"RAYFLOW_HOME": str(settings().home)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return replace(
                found, errors=[f"The plugins, policies and backends were still loading after {seconds:g} s."]
            )
    if not ended.stdout:
        last_words = ended.stderr.decode(errors="replace")[-2000:]
        return replace(found, errors=[f"A plugin, policy or backend ended the process that loaded it.\n{last_words}"])
    of_code = msgspec.json.decode(ended.stdout, type=Review)
    return Review(of_code.errors, found.warnings + of_code.warnings)


def _has_extensions(dags: Path) -> bool:
    from rayflow.bundles.extension_files import local_settings_file, plugin_files
    from rayflow.sdk.context.plugins import installed_targets

    folders = settings().folders_around(dags)
    return bool(
        settings().class_paths
        or "openlineage" in raw_settings()
        or local_settings_file(folders)
        or PathFinder.find_spec(LOCAL_SETTINGS)
        or plugin_files(folders["plugins"], settings().core)
        or any(installed_targets().values())
    )


def _folders_passed_over(dags: Path) -> Iterator[str]:
    home, folders = home_in_use(settings(), os.environ), settings().folders_around(dags)
    for name in ("plugins", "config") if home else ():
        theirs = Path(home or "", name)
        if any(theirs.glob("*.py")) and theirs.resolve() != folders[name].resolve():
            yield f"{theirs} has no effect, since {folders[name]} is used. [core] {name}_folder chooses."


def review_at_start(dags: Path | None) -> None:
    """Print the warnings, and refuse to start with an error. A component that loads no DAG code gives no folder."""
    if REVIEWED in os.environ:
        return
    if cfg := airflow_cfg(os.environ):
        echo(f"Airflow's settings are read from {cfg.path}", err=True)
    found = review(dags) if dags else Review(warnings=without_effect())
    for warning in found.warnings:
        echo(f"Warning: {warning}", err=True)
    if found.errors:
        raise InvalidError("\n".join(found.errors))
    os.environ[REVIEWED] = "1"
