"""Removing the log files that Ray keeps of each ended worker, for as long as its node lives."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

KEPT_WORKERS = 200
# With the id that Ray gave the process, and its pid.
_NAME = re.compile(r"(?:python-core-)?worker-(\w{56})(?:-\w+-|_)(\d+)\.")
# Ray writes an actor's class at the top of its output.
_OURS = b":actor_name:Rayflow"


def remove_old_logs(folder: Path) -> None:
    """Remove the logs of Rayflow's own ended actors. Others may use the cluster too."""
    files: dict[tuple[str, int], list[Path]] = defaultdict(list)
    for file in folder.iterdir():
        if match := _NAME.match(file.name):
            files[match[1], int(match[2])].append(file)
    live, ended = set(psutil.pids()), []
    for (_, pid), group in files.items():
        output = next((file for file in group if file.suffix == ".out"), None)
        if output and pid not in live:
            with suppress(FileNotFoundError), output.open("rb") as opened:
                if _OURS in opened.read(200):
                    ended.append((output.stat().st_mtime, [*group, folder / f"events/event_CORE_WORKER_{pid}.log"]))
    for _, group in sorted(ended)[:-KEPT_WORKERS]:
        for file in group:
            file.unlink(missing_ok=True)
