"""What each running attempt holds of its node's memory, what it is entitled to, and so who pays for a shortage."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from rayflow.model.protocol.cluster import EVICTED, DeathReason
from rayflow.model.states import Cause
from rayflow.worker.agent.memory.limits import read_numbers
from rayflow.worker.folders import WorkerFolder

# No attempt without a request is blamed for holding this little, unless the node itself is tiny.
SMALLEST_SHARE = 256 * 2**20
# Walking the pages of a larger process would take long enough for a leak to outrun the node agent.
LARGEST_WALKED = 2**30


class Holding(Struct):
    attempt_id: int
    held: int
    # Its `memory`, or 0.
    request: int
    share: int = 0
    # The node agent has chosen to kill it.
    is_victim: bool = False
    # What it is about to add, if it goes on at its pace.
    growth: int = 0
    # It has most of a node that could never give it all of its request.
    fills_node: bool = False
    # Should the whole node die before this time, this attempt is taken to have filled it.
    suspect_until: float = 0

    @property
    def excess(self) -> int:
        return self.held - self.share

    def death_reason(self) -> DeathReason:
        """Say whether an attempt that died while its node was out of memory was at fault."""
        if self.held <= 0:  # It was never measured.
            return EVICTED
        basis = "its memory request" if self.request else "a fair part of what no task has requested"
        share = f"its share of {describe_memory(self.share)} ({basis})"
        held = f"The attempt was killed, since its node ran out of memory. It held {describe_memory(self.held)}"
        if self.excess > 0:
            return DeathReason(Cause.OUT_OF_MEMORY, f"{held}, which is more than {share}.")
        if self.fills_node:
            return DeathReason(Cause.OUT_OF_MEMORY, f"{held}, and the node cannot give it all of {share}.")
        return DeathReason(Cause.EVICTED, f"{held}, which is within {share}, so it was not at fault.")


def describe_memory(amount: int) -> str:
    return f"{amount / 2**20:,.0f} MiB"


def set_shares(holdings: Sequence[Holding], capacity: int, total: int) -> None:
    """Give each attempt its share of the node's memory.

    `capacity` is the part of `total` that is for attempts. The rest counts as one more without a request.
    """
    unreserved = capacity - sum(min(one.held, one.request) for one in holdings)
    fair_part = unreserved // (sum(not one.request for one in holdings) + 1)
    for one in holdings:
        one.share = one.request or max(fair_part, min(SMALLEST_SHARE, total // 4))
        # Ray offers all of a pod's memory for requests, though it needs some itself.
        one.fills_node = one.request > capacity and one.held + one.growth > total / 2


def choose_victim(holdings: Sequence[Holding], worthwhile: int) -> Holding | None:
    """Choose the attempt that is furthest over its share, or else a bystander whose death frees enough."""
    if over := [one for one in holdings if one.excess > 0]:
        return max(over, key=lambda one: one.excess)
    large = [one for one in holdings if one.held > worthwhile]
    return max(large, key=lambda one: (not one.request, one.held), default=None)


def choose_suspect(holdings: Sequence[Holding]) -> Holding | None:
    """Choose the attempt that will be at fault if the memory runs out before anything is done about it."""
    at_fault = [one for one in holdings if one.excess + one.growth > 0 or one.fills_node]
    return max(at_fault, key=lambda one: one.excess + one.growth, default=None)


def measure(processes: Sequence[psutil.Process]) -> int:
    """Measure what an attempt's runner and fork hold. What they have from their template does not count."""
    runner, attempt = processes[0], processes[-1]
    family = [attempt, *attempt.children(recursive=True)]
    if len(family) == 1 and (resident := _resident(attempt)) > LARGEST_WALKED:
        return resident - (0 if attempt is runner else _resident(runner))
    private, proportional = _walk(runner)
    # Each process that shares the runner's pages is charged about the same part of them.
    inherited, held = proportional - private, 0
    for process in family:
        with suppress(OSError):
            private, proportional = _walk(process)
            held += max(private, proportional - inherited)
    return held


def _resident(process: psutil.Process) -> int:
    status = read_numbers(Path(f"/proc/{process.pid}/status"))
    return status.get("RssAnon", 0) + status.get("RssShmem", 0)


def _walk(process: psutil.Process) -> tuple[int, int]:
    """Measure a process's own pages, and those with its part of the shared ones. Mapped files count in neither."""
    try:
        pages = read_numbers(Path(f"/proc/{process.pid}/smaps_rollup"))
    except (FileNotFoundError, PermissionError):  # Some sandboxes lack the file.
        return (resident := process.memory_info().rss), resident
    proportional = pages.get("Pss", 0) - pages.get("Pss_File", 0)
    return min(pages.get("Private_Dirty", 0), proportional), proportional


def record_holding(folder: WorkerFolder, holding: Holding) -> None:
    """Save what an attempt holds for whoever finds it dead, since by then it cannot be measured."""
    draft = folder.holding.with_suffix(f".{os.getpid()}")
    draft.write_bytes(msgspec.msgpack.encode(holding))
    draft.replace(folder.holding)


def recorded_holding(folder: WorkerFolder, attempt_id: int) -> Holding | None:
    with suppress(FileNotFoundError):
        holding = msgspec.msgpack.decode(folder.holding.read_bytes(), type=Holding)
        return holding if holding.attempt_id == attempt_id else None
    return None


def suspicion_of(folder: WorkerFolder, attempt_id: int) -> DeathReason | None:
    """What to say of a running attempt if its worker's last sign of life turns out to be its whole node's.

    Where the kernel kills a container as one, nothing is left to tell that it was for lack of memory.
    """
    holding = recorded_holding(folder, attempt_id)
    if holding is None or holding.suspect_until < folder.last_sign_of_life():
        return None
    return DeathReason(
        Cause.OUT_OF_MEMORY,
        "The attempt's node was lost as its memory ran out, which is how the kernel ends a container. "
        f"The attempt last held {describe_memory(holding.held)}{' and was growing' if holding.growth else ''}, "
        f"and its share was {describe_memory(holding.share)}.",
    )
