"""How much memory the node's processes may use, and how much they do: the machine's, or a container's."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rayflow.worker.reporting.usage import KIB

# Where Ray's monitor acts by default. Its variable is honoured on both executors.
RAYS_THRESHOLD = 0.95
# Of the memory: how far below that threshold the node counts as full.
MARGIN = 0.02
# Only cgroup v2 tells the last, which are the caches of folders and inodes.
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


class Level(NamedTuple):
    total: int
    # Without the page cache, which the kernel takes back when it has to.
    used: int

    @property
    def limit(self) -> int:
        threshold = float(os.environ.get("RAY_memory_usage_threshold", RAYS_THRESHOLD))  # noqa: SIM112
        return int((min(threshold, 1) - MARGIN) * self.total)

    @property
    def room(self) -> int:
        return self.limit - self.used


class CgroupFiles(NamedTuple):
    limit: str
    usage: str
    # Begins the entries of memory.stat that take in the cgroups below.
    prefix: str
    events: str


V1 = CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "memory.oom_control")
V2 = CgroupFiles("memory.max", "memory.current", "", "memory.events")


def read_numbers(file: Path) -> dict[str, int]:
    """The lines of a kernel's file that have a name and a number. Those in kB are given in bytes."""
    found = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", file.read_text(), re.MULTILINE)
    return {name: int(number) * (KIB if unit else 1) for name, number, unit in found}


class NodeMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        """`root` has /proc and the cgroups' mount."""
        self._meminfo, self._vmstat = root / "proc/meminfo", root / "proc/vmstat"
        self._files, self._cgroups = _find_cgroups(root)

    def level(self) -> Level:
        """The memory in use of whichever has the least room: the machine, this process's cgroup or one above it."""
        machine = read_numbers(self._meminfo)
        levels = [Level(machine["MemTotal"], machine["MemTotal"] - machine["MemAvailable"])]
        for cgroup in self._cgroups:
            # One with no limit has no such file, or says "max".
            with suppress(OSError, ValueError):
                if (total := int((cgroup / self._files.limit).read_text())) < machine["MemTotal"]:
                    usage, parts = int((cgroup / self._files.usage).read_text()), read_numbers(cgroup / "memory.stat")
                    cache = sum(parts.get(self._files.prefix + kind, 0) for kind in RECLAIMABLE)
                    levels.append(Level(total, usage - cache))
        return min(levels, key=lambda level: level.room)

    def count_kills(self) -> int | None:
        """Count the kernel's out-of-memory kills. A cgroup's own count is best: it leaves out other containers."""
        for file in (*(cgroup / self._files.events for cgroup in self._cgroups), self._vmstat):
            with suppress(OSError, KeyError):
                return read_numbers(file)["oom_kill"]
        return None


def _find_cgroups(root: Path) -> tuple[CgroupFiles, list[Path]]:
    """This process's memory cgroup and then its ancestors, as far as they are mounted."""
    try:
        memberships, mounts = (root / "proc/self/cgroup").read_text(), (root / "proc/self/mountinfo").read_text()
    except OSError:
        return V2, []
    # Where both versions are mounted, memory belongs to the first.
    for files, membership, file_system in (
        (V1, r"\d+:[^:]*\bmemory\b[^:]*", r"cgroup \S+ \S*\bmemory\b"),
        (V2, "0:", "cgroup2 "),
    ):
        own = re.search(f"^{membership}:(.*)$", memberships, re.MULTILINE)
        mount = re.search(rf"^\S+ \S+ \S+ (\S+) /(\S*) .*- {file_system}", mounts, re.MULTILINE)
        if own and mount:
            path, top = PurePosixPath(own[1]), root / mount[2]
            # A container is often shown only its own part of the tree.
            inner = path.relative_to(mount[1]) if path.is_relative_to(mount[1]) else PurePosixPath()
            return files, [top / part for part in (inner, *inner.parents)]
    return V2, []
