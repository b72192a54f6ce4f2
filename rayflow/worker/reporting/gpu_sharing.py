"""Telling the attempts that share a GPU which of them has taken more of its memory than it asked for.

Nothing caps a share. So each worker that has one keeps a file on its node that says what its attempt uses.
"""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from rayflow.model.resources import ResourceRequest, describe_size
from rayflow.worker.reporting.cards import handles_of

SAMPLE_SECONDS = 0.5
# A file outlasts its attempt, which may end just before the one that it has starved.
FRESH_SECONDS = 5
# As PyTorch, CUDA itself, CuPy, cuBLAS, JAX and TensorFlow say it.
OUT_OF_MEMORY = re.compile(
    r"CUDA.{0,20}out.of.memory|cudaErrorMemoryAllocation|cuda\.memory\.OutOfMemoryError|_STATUS_ALLOC_FAILED"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating",
    re.IGNORECASE,
)


class Use(Struct, frozen=True):
    """The memory of one attempt on a shared GPU, in bytes."""

    attempt: str
    asked: int
    used: int

    def __str__(self) -> str:
        return f"asked for {describe_size(self.asked)} and used {describe_size(self.used)}"


class GpuSharing:
    """Watches the share of one worker. `folder` is that of its device, and `log` writes to its attempt's log."""

    def __init__(
        self, folder: Path, worker_id: str, device: str, request: ResourceRequest, log: Callable[[str], None]
    ) -> None:
        import pynvml

        self._file, self._device, self._log = folder / worker_id, device, log
        self._lock = threading.Lock()
        # The running attempt with the most that it has used, and the runner from which its processes descend.
        self._peak: Use | None = None
        self._runner = 0
        self._has_warned = False
        self._asked: int | None = None
        # With no driver, the GPUs were only declared.
        with suppress(pynvml.NVMLError):
            (self._handle,) = handles_of([device])
            total = pynvml.nvmlDeviceGetMemoryInfo(self._handle).total
            self._asked = max(request.gpu_memory, round(request.num_gpus * total))
            folder.mkdir(parents=True, exist_ok=True)
            threading.Thread(target=self._keep_sampling, name="gpu-sharing", daemon=True).start()

    def begin(self, attempt: str, runner_pid: int) -> None:
        if self._asked is not None:
            with self._lock, suppress(OSError):
                self._peak, self._runner, self._has_warned = Use(attempt, self._asked, 0), runner_pid, False
                # It may fail before its first sample, and the others should still know of it.
                self._publish(self._peak)

    def end(self, error: str | None) -> str | None:
        """Stop watching the attempt. If it ran out of the GPU's memory, say who took too much."""
        with self._lock:
            own, self._peak = self._peak, None
        if own is None:
            return None
        if not (error and OUT_OF_MEMORY.search(error)):
            self._others()  # Which keeps the folder small.
            return None
        # The others may have grown since they were last sampled.
        time.sleep(2 * SAMPLE_SECONDS)
        over = sorted((use for use in self._others() if use.used > use.asked), key=lambda use: use.asked - use.used)
        findings = [f"{use.attempt} {use}." for use in over]
        if own.used > own.asked:
            findings.append(f"This task {own}.")
        if not findings:
            return (
                f"No task that shares GPU {self._device} was seen to use more memory than it asked for. "
                f"This one asked for {describe_size(own.asked)}."
            )
        return " ".join([f"More of the memory of GPU {self._device} was taken than was asked for.", *findings])

    def sample(self) -> None:
        with self._lock:
            if self._peak is None:
                return
            now = Use(self._peak.attempt, self._peak.asked, self._measure())
            self._peak = max(self._peak, now, key=lambda use: use.used)
            # What it held as it ended stays, since that is what the others ran into.
            if now.used or not self._peak.used:
                self._publish(now)
            if now.used > now.asked and not self._has_warned and (others := self._others()):
                self._has_warned = True
                self._log(
                    f"This task {now} of the memory of GPU {self._device}, so those that share it may run out: "
                    f"{', '.join(use.attempt for use in others)}. Ask for more with gpu_memory."
                )

    def _keep_sampling(self) -> None:
        import pynvml

        while True:
            # A full disk, or a driver that does not list processes, must not end the watch.
            with suppress(pynvml.NVMLError, OSError):
                self.sample()
            time.sleep(SAMPLE_SECONDS)

    def _measure(self) -> int:
        import pynvml

        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        return sum(process.usedGpuMemory or 0 for process in processes if _descends(process.pid, self._runner))

    def _publish(self, use: Use) -> None:
        draft = self._file.with_name(f".{self._file.name}")
        draft.write_bytes(msgspec.msgpack.encode(use))
        draft.replace(self._file)

    def _others(self) -> list[Use]:
        """What the device's other attempts use. The files of those that have ended are removed."""
        found = []
        for file in sorted(self._file.parent.glob("[!.]*")):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > FRESH_SECONDS:
                    file.unlink()
                elif file != self._file:
                    found.append(msgspec.msgpack.decode(file.read_bytes(), type=Use))
        return found


def _descends(pid: int, ancestor: int) -> bool:
    with suppress(psutil.Error):
        return pid == ancestor or any(parent.pid == ancestor for parent in psutil.Process(pid).parents())
    return False
