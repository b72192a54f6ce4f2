"""Airflow's own example DAGs, which are unpacked from its wheels and are not part of this repository."""

import json
import os
import zipfile
from pathlib import Path, PurePosixPath

import pytest

from tests.conformance.suite import FOLDER, run_cases
from tests.deployment import Deployment

pytestmark = pytest.mark.slow

SUITE = json.loads((FOLDER / "examples.expected.json").read_text())
WHEELS = Path(__file__).parents[3] / ".airflow-wheels"
NO_WHEELS = f"Airflow's wheels are not in {WHEELS.name}, so its example DAGs are not run. .ci/run downloads them"


@pytest.fixture(scope="module")
def wheels():
    found = sorted(WHEELS.glob("*.whl"))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_WHEELS)
    return found


@pytest.fixture(scope="module", params=["RayExecutor", "LocalExecutor"])
def problems(request, wheels, tmp_path_factory):
    """From a standalone of their own, since one of their DAG ids is also among the other recorded cases."""
    folder = tmp_path_factory.mktemp("examples")
    files = {case["file"] for case in SUITE["cases"].values()} | {"airflow/example_dags/example_trigger_target_dag.py"}
    sql_folders = tuple(f"{PurePosixPath(file).parent}/sql/" for file in files)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if n in files or n.startswith(sql_folders)])
    (folder / "airflow").rename(folder / "dags")
    with Deployment(folder, core__executor=request.param, ray__num_cpus=2, ray__dashboard=False) as deployment:
        return run_cases(deployment, list(SUITE["cases"]), SUITE)


@pytest.mark.parametrize("case", SUITE["cases"])
def test_final_states_are_those_recorded_from_airflow(problems, case):
    assert problems[case] == []
