"""Measuring what an attempt uses."""

import resource
import threading
import time
from contextlib import suppress
from pathlib import Path

from rayflow.model.protocol.work import Usage
from rayflow.worker.reporting.cards import handles_of

GPU_SAMPLE_SECONDS = 0.5
KIB = 1024


class Meter:
    def __init__(self) -> None:
        self._own = self._children = resource.getrusage(resource.RUSAGE_SELF)
        self._low_peak = 0

    def begin(self) -> None:
        self._own, self._children = (
            resource.getrusage(resource.RUSAGE_SELF),
            resource.getrusage(resource.RUSAGE_CHILDREN),
        )
        if self._own.ru_maxrss > self._low_peak:
            # This has Linux forget the peak of earlier attempts.
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
            self._low_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def read(self) -> Usage:
        """What the attempt has used. Of child processes, it counts those that have ended, and the memory of the
        largest.
        """
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = _cpu(own) - _cpu(self._own) + _cpu(children) - _cpu(self._children)
        child_peak = children.ru_maxrss if children.ru_maxrss > self._children.ru_maxrss else 0
        return Usage(max(own.ru_maxrss, child_peak) * KIB, round(seconds, 6))


def _cpu(usage: resource.struct_rusage) -> float:
    return usage.ru_utime + usage.ru_stime


class GpuMeter:
    """Samples the load of an attempt's GPUs. NVML reports on whole devices, so tasks that share one each see it all."""

    def __init__(self, devices: list[str]) -> None:
        import pynvml

        self.reset()
        # With no driver, the GPUs were only declared.
        with suppress(pynvml.NVMLError):
            self._handles = handles_of(devices)
            threading.Thread(target=self._keep_sampling, name="gpu-meter", daemon=True).start()

    def reset(self) -> None:
        # The number of samples, the sum of their loads, and their highest memory.
        self._totals = 0, 0.0, 0

    def read(self) -> tuple[float | None, int | None]:
        count, load, memory = self._totals
        return (load / count, memory) if count else (None, None)

    def _keep_sampling(self) -> None:
        import pynvml

        # A slice of a partitioned GPU reports no load.
        with suppress(pynvml.NVMLError):
            while True:
                loads = [pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in self._handles]
                # The first version of this call counts the driver's own reserve as used.
                used = [pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used for handle in self._handles]
                count, load, memory = self._totals
                self._totals = count + 1, load + sum(loads) / len(loads) / 100, max(memory, sum(used))
                time.sleep(GPU_SAMPLE_SECONDS)
