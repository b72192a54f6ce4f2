"""Pools of forks on a machine with more work than cores, where signals and forks race."""

import subprocess
import sys

import pytest

from tests.chaos.conftest import IS_LONG
from tests.deployment import Deployment

pytestmark = pytest.mark.slow

DAG = """
import multiprocessing
from airflow.sdk import DAG, task

with DAG("pools"):
    @task
    def use_pools(index):
        for _ in range(10):
            with multiprocessing.get_context("fork").Pool(4) as pool:
                assert pool.map(abs, [-index]) == [index]

    use_pools.expand(index=list(range(30)))
"""


@pytest.fixture
def busy_neighbour(executor):
    """As nice as the workers, since Ray's would otherwise hardly run."""
    program = f"import os\nos.nice({15 if executor == 'RayExecutor' else 0})\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", program]) as spinner:
        yield
        spinner.kill()


@pytest.mark.parametrize("executor", ["RayExecutor", "LocalExecutor"])
def test_every_pool_ends(tmp_path, busy_neighbour, executor):
    with Deployment(tmp_path, core__executor=executor, ray__dashboard=False) as rayflow:
        rayflow.write("pools.py", DAG)
        rayflow.unpause("pools")
        for _ in range(50 if IS_LONG else 1):
            assert rayflow.trigger("pools").wait() == "success"
