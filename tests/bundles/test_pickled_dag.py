"""The pickle in which the Python client ships a DAG."""

from itertools import combinations

from rayflow import DAG, EmptyOperator, task
from rayflow.client.pickled_dag import pickle_dag
from rayflow.client.shipment import Shipment
from rayflow.model.bundles import SnapshotLimits

OPTIONS = ("retries", "priority_weight", "pool_slots", "max_active_tis_per_dag", "max_retry_delay")


def shipped(dag):
    shipment = Shipment(dag, False)
    pickled = pickle_dag(dag, shipment, (), SnapshotLimits(file_mib=1, total_mib=8, files=500))
    return shipment.files[pickled.file.removesuffix(".py") + ".pickle"].read()


def test_a_dag_that_is_submitted_again_is_the_same_bytes():
    def weights():
        return 0.25, "not a name"

    with DAG("again") as dag:
        task(weights)()
        # Many sets of names, so that under most hash seeds some of them collide.
        for names in combinations(OPTIONS, 2):
            EmptyOperator(task_id="-".join(names), **dict.fromkeys(names, 2))
    first = shipped(dag)
    kept_meanwhile = weights()
    assert shipped(dag) == first
    assert kept_meanwhile in weights.__code__.co_consts
