import pytest

from rayflow.doctor import gpus

pytestmark = pytest.mark.gpu


def test_cuda_and_nccl_are_tried_on_the_idle_gpus():
    found = {finding.subject: finding.verdict for finding in gpus.check_this_machine(None)}
    assert found == {"this machine: GPUs": "ok", "NCCL": "ok"}
