import os

import pytest

from tests.deployment import Deployment
from tests.postgres import throwaway_postgres
from tests.ray_cluster import RayCluster

IS_LONG = bool(os.environ.get("CHAOS"))
LEASE_SECONDS = 2
SETTINGS = {"scheduler__scheduler_heartbeat_sec": LEASE_SECONDS / 4, "scheduler__task_instance_heartbeat_sec": 0.5}


@pytest.fixture(scope="package")
def own_postgres():
    """One that tests may stop."""
    with throwaway_postgres(durable=True) as server:
        yield server


@pytest.fixture(scope="module")
def cluster():
    with RayCluster() as cluster:
        cluster.nodes = [cluster.add_node(num_cpus=2) for _ in range(2)]
        yield cluster


@pytest.fixture(scope="module")
def rayflow(cluster, own_postgres, tmp_path_factory):
    settings = SETTINGS | {"database__sql_alchemy_conn": own_postgres.new_database(), "ray__address": cluster.address}
    deployment = Deployment(tmp_path_factory.mktemp("chaos"), scheduler__task_instance_heartbeat_timeout=10, **settings)
    deployment.environ |= cluster.environ
    with deployment.watched():
        yield deployment
