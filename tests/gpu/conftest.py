"""These need an NVIDIA GPU and a CUDA build of PyTorch. `make test-gpu` runs them."""

import pytest

from tests.deployment import Deployment
from tests.postgres import find_programs


@pytest.fixture(scope="package", params=["RayExecutor", "LocalExecutor"])
def rayflow(request, tmp_path_factory):
    """A standalone that finds the machine's GPUs by itself."""
    url = request.getfixturevalue("postgres").new_database() if find_programs() else None
    settings = {"core__executor": request.param, "core__killed_task_cleanup_time": 1, "ray__dashboard": False}
    deployment = Deployment(tmp_path_factory.mktemp(request.param), database__sql_alchemy_conn=url, **settings)
    with deployment.watched():
        deployment.require_ray = lambda: request.param == "RayExecutor" or pytest.skip("It is about Ray")
        yield deployment
    assert not deployment.processes()
