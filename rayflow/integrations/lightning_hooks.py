"""The hooks of the Lightning callback, which are the same under both of the library's names."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from rayflow.integrations.lightning_fit import Fit
from rayflow.integrations.training import CallbackOptions, Training, log_numbers, log_settings, own_attempt

TRAINER_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


class LightningHooks(CallbackOptions):
    """Logs a Trainer's metrics and hyperparameters, and saves and restores the task's checkpoint.

    It saves after each epoch, every so many steps or seconds, and when its node drains. Outside a task it does nothing.
    """

    _fit: Fit | None = None
    _patches: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_patches": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end()
        if (attempt := own_attempt()) is None:
            return
        self._patches = ExitStack()
        # A logger of its own would change `trainer.logger`, and with it where the Trainer writes its files.
        self._wrap(trainer._logger_connector, "log_metrics", lambda log, *a, **k: self._log(trainer, log, *a, **k))
        if stage != "fit":
            return
        settings = {**getattr(trainer.datamodule, "hparams", {}), **pl_module.hparams}
        if trainer.is_global_zero:
            log_settings(
                {"trainer": {name: getattr(trainer, name) for name in TRAINER_SETTINGS}} | settings, self.prefix
            )
        if not self.checkpoints or trainer.fast_dev_run:
            return
        # A lazy module's weights have no shape yet.
        shapes = [(name, tuple(one.data.shape)) for name, one in pl_module.named_parameters()]
        self._fit = fit = Fit(trainer, self, Training(attempt, settings, shapes, self))
        # Lightning has no hook that can choose the checkpoint to load, and none between two batches.
        self._wrap(trainer._checkpoint_connector, "resume_start", self._resume_start)
        self._wrap(trainer.fit_loop.epoch_loop, "on_run_start", fit.start_batches)
        self._wrap(trainer.fit_loop.epoch_loop, "advance", fit.next_batch)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.put_back_best_models(checkpoint)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.begin()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.save_result()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        if self._patches:
            self._patches.close()
        self._fit = self._patches = None

    def _wrap(self, holder: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Have calls of a method go to a wrapper, which is given the method first."""
        assert self._patches is not None
        self._patches.enter_context(patch.object(holder, name, partial(wrapper, getattr(holder, name))))

    def _log(self, trainer: Any, log: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
        if metrics and trainer.is_global_zero and self in trainer.callbacks:
            values = dict(metrics)
            at = values.pop("step", trainer.fit_loop.epoch_loop._batches_that_stepped) if step is None else step
            log_numbers(values, int(at), self.prefix)
        log(metrics, step)

    def _resume_start(self, resume: Callable[..., None], *args: Any, **options: Any) -> None:
        if self._fit is None or (file := self._fit.take_file_to_load()) is None:
            resume(*args, **options)
        elif "weights_only" in inspect.signature(resume).parameters:
            resume(file, weights_only=False)  # The task wrote it, and its hyperparameters may be any objects.
        else:
            resume(file)
