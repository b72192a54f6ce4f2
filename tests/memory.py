"""Making a node run out of memory without filling the machine."""

import os

from rayflow.worker.agent.memory.limits import MARGIN, NodeMemory


def threshold_leaving(room):
    """The variable by which a node is full once `room` more bytes are in use than now."""
    assert "PYTEST_XDIST_WORKER" not in os.environ, "Other tests would take up the room. Mark this one `alone`."
    level = NodeMemory().level()
    return {"RAY_memory_usage_threshold": str((level.used + room) / level.total + MARGIN)}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).with_suffix(".new").write_text(text)
        (root / name).with_suffix(".new").replace(root / name)


class Container:
    """A stand-in for the kernel's files, as they are in a container on a large and idle machine."""

    def __init__(self, root, size):
        self.root, self._size = root, size
        files = {
            "proc/meminfo": f"MemTotal: {2**29} kB\nMemAvailable: {2**29} kB\n",
            "proc/self/cgroup": "0::/\n",
            "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup2 rw\n",
            "sys/fs/cgroup/memory.max": f"{size}\n",
            "sys/fs/cgroup/memory.stat": "inactive_file 0\n",
        }
        write_files(root, files)
        self.fill_to(0.1)

    def fill_to(self, part):
        write_files(self.root, {"sys/fs/cgroup/memory.current": f"{int(part * self._size)}\n"})

    def variables(self):
        """With these, every Python process takes itself to be in it."""
        program = (
            "from pathlib import Path\n"
            "from rayflow.worker.agent.memory.limits import NodeMemory\n"
            f"NodeMemory.__init__.__defaults__ = (Path({str(self.root)!r}),)\n"
        )
        write_files(self.root, {"site/sitecustomize.py": program})
        return {"PYTHONPATH": str(self.root / "site")}
