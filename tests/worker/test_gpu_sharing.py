"""Who took too much of a shared GPU. A stand-in answers for NVML."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from rayflow.model.resources import ResourceRequest
from rayflow.worker.reporting import gpu_sharing
from rayflow.worker.reporting.cards import smallest_memory

GIB = 2**30
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB."


@pytest.fixture
def used(monkeypatch):
    """The GiB that each process has on a card of 40."""
    by_pid = {}
    nvml = SimpleNamespace(
        NVMLError=RuntimeError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetHandleByUUID=len,
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(total=(40 - 16 * device) * GIB),
        nvmlDeviceGetComputeRunningProcesses=lambda device: [
            SimpleNamespace(pid=pid, usedGpuMemory=gib * GIB) for pid, gib in by_pid.items()
        ],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    # The tests take the samples.
    monkeypatch.setattr(threading.Thread, "start", lambda _: None)
    monkeypatch.setattr(gpu_sharing, "SAMPLE_SECONDS", 0)
    return by_pid


@pytest.fixture
def sharers(used, tmp_path):
    """Two attempts. This process stands for a child of the first, and a pid that no process has for the second."""

    def sharer(name, runner_pid, **request):
        log = []
        watch = gpu_sharing.GpuSharing(tmp_path, name, "0", ResourceRequest(**request), log.append)
        watch.begin(f"sweep.{name} (run_1)", runner_pid)
        return SimpleNamespace(watch=watch, log=log)

    def after_using(first_gib, second_gib):
        used.update({os.getpid(): first_gib, 2**22 + 1: second_gib})
        both = sharer("first", os.getppid(), gpu_memory=10 * GIB), sharer("second", 2**22 + 1, num_gpus=0.5)
        for one in (both[0], both[0], both[1]):
            one.watch.sample()
        return both

    return after_using


def test_the_smallest_of_the_given_cards_counts(used):
    assert [smallest_memory(devices) for devices in (None, ["0"], [])] == [24 * GIB, 40 * GIB, None]


def test_the_victim_is_told_who_took_too_much_even_if_that_has_just_ended_and_the_culprit_is_warned_once(sharers):
    culprit, victim = sharers(30, 8)
    assert culprit.watch.end(None) is None
    assert victim.watch.end(OUT_OF_MEMORY) == (
        "More of the memory of GPU 0 was taken than was asked for. "
        "sweep.first (run_1) asked for 10 GiB and used 30 GiB."
    )
    (warning,) = culprit.log
    assert "asked for 10 GiB and used 30 GiB" in warning and "sweep.second (run_1)" in warning
    assert victim.log == []


def test_a_task_that_took_too_much_itself_is_told_so(sharers):
    _, culprit = sharers(8, 31)
    assert culprit.watch.end(OUT_OF_MEMORY).endswith("asked for. This task asked for 20 GiB and used 31 GiB.")


def test_nobody_is_blamed_who_kept_to_their_share(sharers):
    first, _ = sharers(10, 20)
    assert first.watch.end(OUT_OF_MEMORY).startswith("No task that shares GPU 0 was seen to use more")


def test_nobody_is_blamed_for_another_error_or_for_what_is_long_past(sharers, tmp_path):
    _, other = sharers(30, 8)
    assert other.watch.end("MemoryError: out of memory") is None
    _, victim = sharers(30, 8)
    os.utime(tmp_path / "first", (0, 0))
    assert "sweep.first" not in victim.watch.end(OUT_OF_MEMORY)
    assert not (tmp_path / "first").exists()
