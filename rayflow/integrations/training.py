"""What the callbacks share: the task's checkpoint, which serves each training in the task in turn."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from rayflow.sdk.logs import attempt_log as log
from rayflow.sdk.ml.checkpoints import Checkpoint
from rayflow.sdk.ml.metrics import log_metrics
from rayflow.sdk.ml.params import log_params
from rayflow.sdk.runtime import RunningAttempt, running

# In a checkpoint's folder. It says which of the task's trainings that is of.
LABEL = "rayflow-training.json"


@dataclass(kw_only=True, eq=False)
class CallbackOptions:
    """The arguments that each library's callback takes."""

    every_n_steps: int | None = None
    every_seconds: float | None = 600
    checkpoints: bool = True
    # Goes before the name of each metric and param.
    prefix: str = ""

    def __post_init__(self) -> None:
        steps, seconds = self.every_n_steps, self.every_seconds
        if steps is not None and not (isinstance(steps, int) and steps > 0):
            raise ValueError(f"every_n_steps must be a whole number above 0, or None, not {steps!r}")
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ValueError(f"every_seconds must be a number above 0, or None, not {seconds!r}")


def own_attempt() -> RunningAttempt | None:
    """Return the running attempt, unless this is no task's process or only a fork of one."""
    return running[-1] if running and running[-1].pid == os.getpid() else None


def log_numbers(values: Mapping[str, Any], step: int, prefix: str) -> None:
    """Log those of a library's values that are single numbers."""
    numbers = {
        prefix + name: value
        for name, value in values.items()
        if isinstance(value, int | float)
        or (hasattr(value, "item") and all(n == 1 for n in getattr(value, "shape", ())))
    }
    log_metrics(numbers, step=max(step, 0))


def log_settings(settings: Mapping[str, Any], prefix: str) -> None:
    try:
        log_params({f"{prefix}{name}": value for name, value in settings.items()})
    except ValueError as error:  # Training is worth more than its params.
        log.warning("The hyperparameters were not logged. %s", error)


class _Trainings:
    """One attempt's trainings so far, and the checkpoint that it started from."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.count, self.folder = 0, checkpoint.load()
        self.label: dict[str, Any] = {"number": -1}
        if self.folder is None:
            return
        if not (isinstance(self.folder, Path) and (self.folder / LABEL).is_file()):
            raise ValueError(
                "The task's checkpoint was not saved by RayflowCallback, which needs it to itself. "
                "If the task saves its own, pass RayflowCallback(checkpoints=False)."
            )
        self.label = json.loads((self.folder / LABEL).read_text())


_trainings = WeakKeyDictionary[RunningAttempt, _Trainings]()


class Training:
    """One call of a trainer within a task, such as one fold of several."""

    def __init__(
        self, attempt: RunningAttempt, settings: Mapping[str, Any], shapes: Iterable[object], options: CallbackOptions
    ) -> None:
        """`settings` and the `shapes` of its weights tell it from another that a retry may start in its place."""
        self._attempt, self._every_n_steps, self._every_seconds = attempt, options.every_n_steps, options.every_seconds
        # Not through `get_current_context`, which would tie the task's result to its run.
        self._checkpoint: Checkpoint = attempt.context["checkpoint"]
        if attempt not in _trainings:
            _trainings[attempt] = _Trainings(self._checkpoint)
        trainings = _trainings[attempt]
        # Text is left out, since names and paths often have the time or the attempt in them.
        numbers = sorted((str(name), value) for name, value in settings.items() if isinstance(value, int | float))
        identity = hashlib.sha256(repr((numbers, list(shapes))).encode()).hexdigest()
        self._label, self._saved_at = {"number": trainings.count, "identity": identity}, time.monotonic()
        trainings.count += 1
        # An earlier training that is done again must not displace the checkpoint of a later one.
        self.may_save: bool = self._label["number"] >= trainings.label["number"]
        # The folder of the checkpoint to go on from.
        self.saved: Path | None = trainings.folder if trainings.label == self._label else None
        if self.saved is None and self._label["number"] == trainings.label["number"]:
            log.warning("Training starts clean, since its checkpoint is of other hyperparameters or another model")

    @property
    def is_draining(self) -> bool:
        return self._checkpoint.is_draining

    def is_step_due(self, step: int) -> bool:
        return bool(self.may_save and self._every_n_steps and not step % self._every_n_steps)

    @property
    def is_time_due(self) -> bool:
        return bool(self.may_save and self._every_seconds and time.monotonic() - self._saved_at >= self._every_seconds)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self._attempt.runtime.scratch_folder()))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def save(self, folder: Path) -> None:
        """Make a folder the task's checkpoint. Every rank calls this, and only rank 0's folder is kept."""
        (folder / LABEL).write_text(json.dumps(self._label))
        self._checkpoint.save(folder)
        self._saved_at = time.monotonic()
