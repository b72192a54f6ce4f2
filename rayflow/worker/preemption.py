"""The files through which a node's agent tells an attempt that it is preempted, and hears of its checkpoints."""

import time
from contextlib import suppress

from rayflow.model.protocol.cluster import Notice, Saves
from rayflow.worker.folders import WorkerFolder


def give_notice(folder: WorkerFolder, text: str) -> None:
    """Only the first notice counts, so that no change of leader lengthens the grace period."""
    if not folder.notice.exists():
        draft = folder.notice.with_suffix(".new")
        draft.write_text(text, "utf-8")
        draft.replace(folder.notice)


def read_notice(folder: WorkerFolder) -> Notice | None:
    with suppress(FileNotFoundError):
        return Notice(folder.notice.read_text("utf-8"), time.time() - folder.notice.stat().st_mtime)
    return None


def note_checkpoint(folder: WorkerFolder, interval: float | None) -> None:
    folder.scratch.mkdir(exist_ok=True)
    folder.saves.write_text("" if interval is None else repr(interval))


def read_saves(folder: WorkerFolder) -> Saves | None:
    with suppress(FileNotFoundError):
        interval = folder.saves.read_text()
        return Saves(time.time() - folder.saves.stat().st_mtime, float(interval) if interval else None)
    return None
