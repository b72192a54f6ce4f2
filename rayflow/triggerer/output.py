"""What triggers print and log: masked, and sent to the log of the task that waits for each."""

import io
import logging
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from rayflow.model.masking import Masker
from rayflow.triggerer.messages import Job, Logged
from rayflow.worker.reporting.output import CHUNK_BYTES, storable

# In characters. A trigger may log at every poll for weeks, and its lines go into the database.
LARGEST_LOG = 2**20
CUT = "The trigger has logged too much, and the rest is left out.\n"


@dataclass(slots=True)
class JobOutput:
    """A job's part of the output. Threads and tasks that the job starts inherit it."""

    job: Job | None
    unfinished_line: str = ""
    size: int = 0
    longest_block: float = 0


NO_JOB = JobOutput(None)
current_output: ContextVar[JobOutput] = ContextVar("speaking", default=NO_JOB)


class Output(io.TextIOWrapper):
    """Replaces both standard streams. What belongs to no task goes to the triggerer's own log."""

    def __init__(self, masker: Masker, send: Callable[[Logged], None]) -> None:
        super().__init__(io.FileIO(2, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        self._masker, self._send = masker, send
        handler = logging.StreamHandler(self)
        formatter = logging.Formatter("[%(asctime)s.%(msecs)03dZ] %(levelname)s - %(message)s", "%Y-%m-%dT%H:%M:%S")
        formatter.converter = time.gmtime
        handler.setFormatter(formatter)
        logging.basicConfig(handlers=[handler], level=logging.INFO, force=True)
        sys.stdout = sys.stderr = self

    def write(self, text: str) -> int:
        output = current_output.get()
        pending = output.unfinished_line + text
        # Whole lines only, so that no secret is split.
        end = len(pending) if len(pending) > CHUNK_BYTES else pending.rfind("\n") + 1
        output.unfinished_line = pending[end:]
        if end:
            self._emit(output, storable(self._masker.mask(pending[:end])))
        return len(text)

    def end_line(self) -> None:
        if current_output.get().unfinished_line:
            self.write("\n")

    def warn_in_own_log(self, message: str) -> None:
        super().write(f"{time.strftime('%F %T')} WARNING rayflow.triggerer: {message}\n")

    def _emit(self, output: JobOutput, text: str) -> None:
        if output.job is None or output.job.waiter is None:
            super().write(f"{output.job}: {text}" if output.job else text)
        elif (room := LARGEST_LOG - output.size) >= 0:
            output.size += len(text)
            self._send(Logged(output.job.key, text if len(text) <= room else f"{text[:room]}\n{CUT}"))
