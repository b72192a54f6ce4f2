"""How much memory the node's processes may use, and how much they do: the machine's, or a container's."""

import math
import os
import re
from collections.abc import Iterator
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
    limits: tuple[str, ...]
    usage: str
    # Begins the entries of memory.stat that take in the cgroups below.
    prefix: str
    events: str


V1 = CgroupFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_", "memory.oom_control")
# Past `memory.high` nothing is killed, but every process is slowed until it all but stops.
V2 = CgroupFiles(("memory.max", "memory.high"), "memory.current", "", "memory.events")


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
        return min(self._levels(), key=lambda level: level.room)

    def size(self) -> int:
        """The most that the node's processes could ever have."""
        return min(level.total for level in self._levels())

    def _levels(self) -> Iterator[Level]:
        machine = read_numbers(self._meminfo)
        yield Level(machine["MemTotal"], machine["MemTotal"] - machine["MemAvailable"])
        for cgroup in self._cgroups:
            with suppress(OSError, ValueError):
                if (total := min(self._limits_of(cgroup), default=math.inf)) < machine["MemTotal"]:
                    usage, parts = int((cgroup / self._files.usage).read_text()), read_numbers(cgroup / "memory.stat")
                    cache = sum(parts.get(self._files.prefix + kind, 0) for kind in RECLAIMABLE)
                    yield Level(int(total), max(usage - cache, 0))

    def _limits_of(self, cgroup: Path) -> Iterator[int]:
        for name in self._files.limits:
            # One with no limit has no such file, or says "max".
            with suppress(OSError, ValueError):
                yield int((cgroup / name).read_text())
        if self._files is V1 and cgroup == self._cgroups[-1]:
            # The tightest of the ancestors that a container is not shown, such as its pod.
            with suppress(OSError, KeyError):
                yield read_numbers(cgroup / "memory.stat")["hierarchical_memory_limit"]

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
        found = re.findall(rf"^\S+ \S+ \S+ (\S+) /(\S*) .*- {file_system}", mounts, re.MULTILINE)
        if own and found:
            # A container is often shown only its own part of the tree.
            path, shown = PurePosixPath(own[1]), [(_unescape(part), root / _unescape(top)) for part, top in found]
            around = ((path.relative_to(part), top) for part, top in shown if path.is_relative_to(part))
            inner, top = next(around, (PurePosixPath(), shown[0][1]))
            return files, [top / part for part in (inner, *inner.parents)]
    return V2, []


def _unescape(mount_path: str) -> str:
    """The kernel writes some characters in octal, among them the backslashes in the names of systemd's units."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), mount_path)
