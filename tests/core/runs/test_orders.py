import pytest

from rayflow.core.cluster.workers import Worker
from rayflow.core.runs.orders import rank_of
from rayflow.model.protocol.cluster import SchedulingClass, WorkerReady


def variables_of(*nodes):
    """Each node is given as the devices of its ranks."""
    gang = [
        Worker("worker", SchedulingClass("test"), str(number), ready=WorkerReady(devices=devices))
        for number, ranks in enumerate(nodes)
        for devices in ranks
    ]
    for worker in gang:
        worker.gang = gang
    return [rank_of(worker, 1).environment for worker in gang]


@pytest.mark.parametrize(
    "nodes",
    [
        [["0", "1", "2"]],
        [["5", "2"], ["3"]],
        [["0,1", "2,3"]],
        [["6,7,1", "2,3,4"], ["GPU-a,GPU-b,GPU-c"]],
        [["0", "0"]],
        [["3", "1", "1", "0"], ["2", "2"]],
    ],
    ids=str,
)
def test_local_rank_leads_to_all_of_a_ranks_own_gpus_and_to_no_others(nodes):
    expected = [(devices, len(ranks)) for ranks in nodes for devices in ranks]
    for variables, (own, neighbours) in zip(variables_of(*nodes), expected, strict=True):
        visible = variables["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(set(visible)) == len(visible)
        assert int(variables["LOCAL_WORLD_SIZE"]) == neighbours
        assert visible[int(variables["LOCAL_RANK"]) :: neighbours] == own.split(",")


@pytest.mark.parametrize("ranks", [["", "", ""], ["2", "0", "1"], ["4,5", "0,1", "2,3"]], ids=str)
def test_ranks_that_share_no_gpu_are_numbered_in_order(ranks):
    assert [variables["LOCAL_RANK"] for variables in variables_of(ranks)] == ["0", "1", "2"]
