"""What pyproject.toml says of other packages. `make test-lowest` also runs these with the lowest versions."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from typer.main import get_command
from typer.testing import CliRunner

from rayflow.cli.main import app

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {one.name: one for one in map(Requirement, PROJECT["dependencies"])}
USERS_EXTRAS = ("azure", "gcs", "s3", "torch")
# They are imported only where the user has them.
OPTIONAL = {"IPython", "PIL", "airflow", "lightning", "numpy", "plotly", "pytorch_lightning", "torch", "transformers"}

IMPORT_ALL = f"""
import importlib, pkgutil, rayflow
for module in pkgutil.walk_packages(rayflow.__path__, "rayflow."):
    if not module.name.endswith("__main__"):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name in {OPTIONAL}, error
"""


def imported_packages():
    for file in (ROOT / "rayflow").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def commands(group, path=()):
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


def test_every_dependency_has_a_lower_bound_and_ray_an_upper_one():
    extras = [Requirement(line) for name in USERS_EXTRAS for line in PROJECT["optional-dependencies"][name]]
    unbounded = [one for one in (*REQUIRED.values(), *extras) if ">=" not in str(one.specifier)]
    assert unbounded == []
    assert {bound.operator for bound in REQUIRED["ray"].specifier} == {">=", "<"}


@pytest.mark.slow
def test_every_package_that_is_imported_is_required():
    providers = packages_distributions()
    others = set(imported_packages()) - sys.stdlib_module_names - OPTIONAL - {"rayflow"}
    assert {name for name in others if REQUIRED.keys().isdisjoint(map(canonicalize_name, providers[name]))} == set()


@pytest.mark.slow
def test_every_module_imports():
    subprocess.run([sys.executable, "-c", IMPORT_ALL], check=True)


@pytest.mark.slow
def test_every_command_shows_its_help():
    for path in commands(get_command(app)):
        result = CliRunner().invoke(app, [*path, "--help"], catch_exceptions=False)
        assert result.exit_code == 0 and "Usage" in result.stdout, path
