import os

import pytest

from tests.deployment import Deployment
from tests.postgres import find_programs
from tests.projects import WITH_INSTALLED
from tests.ray_cluster import RayCluster
from tests.s3 import S3Server


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    """It runs only while `rayflow_on_s3` does."""
    return S3Server(tmp_path_factory.mktemp("s3"))


@pytest.fixture(scope="package")
def cluster(s3):
    with RayCluster(s3.environ | WITH_INSTALLED) as cluster:
        cluster.cpu_node = cluster.add_node(num_cpus=2, labels={"zone": "a"})
        h100 = {"accelerator_type:H100": 1, "tape": 1}
        labels = {"zone": "b", "queue.default": "true", "queue.night": "true"}
        cluster.gpu_node = cluster.add_node(num_cpus=2, num_gpus=2, resources=h100, labels=labels)
        yield cluster


@pytest.fixture(scope="package")
def rayflow(request, cluster, tmp_path_factory):
    """A standalone that has joined a cluster with a head, a CPU node and a GPU node."""
    url = request.getfixturevalue("postgres").new_database() if find_programs() else None
    settings = {"core__executor": "RayExecutor,LocalExecutor", "core__default_timezone": "Asia/Tokyo"}
    deployment = Deployment(
        tmp_path_factory.mktemp("joined"), ray__address=cluster.address, database__sql_alchemy_conn=url, **settings
    )
    deployment.environ |= cluster.environ
    with deployment.watched():
        yield deployment


@pytest.fixture(scope="module")
def rayflow_on_s3(cluster, s3, tmp_path_factory):
    """As `rayflow`, with its storage in `s3`. Nodes have the labels zone=a and zone=b.

    For `deploy` and `start` to use it, a module defines a fixture named `rayflow` that returns it.
    """
    settings = {"core__executor": "RayExecutor,LocalExecutor", "core__storage": "s3://rayflow/storage"}
    deployment = Deployment(tmp_path_factory.mktemp("on-s3"), ray__address=cluster.address, **settings)
    deployment.environ |= cluster.environ
    # What is put here is installed on the server, and on no node.
    deployment.environ["PYTHONPATH"] += f"{os.pathsep}{deployment.folder / 'packages'}"
    (deployment.folder / "packages").mkdir()
    with s3, deployment.watched():
        yield deployment
