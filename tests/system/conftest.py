import json
import shutil
from pathlib import Path

import pytest

from tests.deployment import Deployment
from tests.postgres import find_programs
from tests.projects import WITH_INSTALLED

CONFORMANCE = Path(__file__).parents[1] / "conformance"
# Short enough for tests to wait them out. The heartbeat timeout is not among them, since a busy machine could miss it.
SETTINGS = {
    "core__killed_task_cleanup_time": 1,
    "core__task_success_overtime": 4,
    "core__callback_timeout": 5,
    "scheduler__task_instance_heartbeat_sec": 0.5,
    "scheduler__task_instance_heartbeat_timeout_detection_interval": 0.2,
    "triggerer__job_heartbeat_sec": 0.3,
    "triggerer__triggerer_health_check_threshold": 3,
    "dag_processor__min_file_process_interval": 3600,
    "ray__num_cpus": 2,
    "ray__num_gpus": 2,
    "ray__dashboard": False,
}


@pytest.fixture(scope="session", params=["RayExecutor", "LocalExecutor"])
def rayflow(request, tmp_path_factory):
    """One standalone for each executor, shared by all tests, with two CPUs and two declared GPUs."""
    url = request.getfixturevalue("postgres").new_database() if find_programs() else None
    folder = tmp_path_factory.mktemp(request.param)
    shutil.copytree(CONFORMANCE / "dags", folder / "dags")
    # The DAG folder is read as Airflow 3, so files for Airflow 2 have a bundle of their own.
    (folder / "airflow_2").mkdir()
    bundles = [{"name": "airflow_2", "kwargs": {"path": str(folder / "airflow_2"), "airflow_version": 2}}]
    settings = SETTINGS | {"dag_processor__dag_bundle_config_list": json.dumps(bundles)}
    deployment = Deployment(folder, core__executor=request.param, database__sql_alchemy_conn=url, **settings)
    deployment.environ |= WITH_INSTALLED
    with deployment.watched():
        deployment.require_ray = lambda: request.param == "RayExecutor" or pytest.skip("It is about Ray")
        yield deployment
    assert not deployment.processes()
