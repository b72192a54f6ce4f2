"""`RayflowCallback`, for the `Trainer` of Hugging Face's Transformers."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from rayflow.integrations.training import CallbackOptions, Training, log_numbers, log_settings, own_attempt
from rayflow.sdk.exceptions import Preempted
from rayflow.sdk.logs import attempt_log as log

LATEST, BEST, STATE_FILE = "latest", "best", "trainer_state.json"
# These are logged even at their defaults, and a checkpoint holds only for the values that it was saved with.
MAIN_SETTINGS = (
    *("learning_rate", "weight_decay", "num_train_epochs", "max_steps", "warmup_steps", "seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)
PLACES = ("output_dir", "logging_dir", "run_name", "local_rank")


class RayflowCallback(CallbackOptions, TrainerCallback):  # type: ignore[misc]
    """Logs a Trainer's metrics and hyperparameters, and saves and restores the task's checkpoint.

    It saves whenever the Trainer does, every so many steps or seconds, and when its node drains. Outside a task it does
    nothing.
    """

    _training: Training | None = None
    _is_due = _is_leaving = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _choose_checkpoint_in_train()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        if own_attempt() and state.is_world_process_zero:
            config = getattr(model, "config", None)
            of_model = _plain(config.to_diff_dict()) if config is not None and hasattr(config, "to_diff_dict") else {}
            log_settings(_chosen_settings(args) | ({"model": of_model} if of_model else {}), self.prefix)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **others: Any) -> None:
        if own_attempt() and state.is_world_process_zero:
            log_numbers(logs or {}, state.global_step, self.prefix)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if (training := self._training) is None:
            return
        is_draining, is_late = _on_any_rank(args, training.is_draining, training.is_time_due)
        self._is_leaving |= is_draining
        self._is_due |= is_draining or is_late or training.is_step_due(state.global_step)
        # A checkpoint of an epoch's last step would lack the evaluation that ends the epoch.
        if self._is_due and not float(state.epoch).is_integer():
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_due and not control.should_training_stop:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if (training := self._training) is None:
            return
        self._is_due = False
        # From its last checkpoint the Trainer would go on for one step too many, or forget that it had stopped early.
        if control.should_training_stop:
            return
        if training.may_save:
            _save(training, args, state)
        if self._is_leaving:
            # The first rank to leave has the others stopped, so rank 0 must have saved by then.
            _wait_for_all(args)
            raise Preempted

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._training, self._is_due, self._is_leaving = None, False, False

    def _begin(self, trainer: Any) -> str | None:
        """Begin a training, and return the folder of the checkpoint that it is to go on from."""
        args, self._training = trainer.args, None
        if (attempt := own_attempt()) is None or not self.checkpoints:
            return None
        if args.save_only_model:
            log.warning("No checkpoint is kept for a retry, since save_only_model leaves out the optimizer")
            return None
        shapes = [(name, tuple(one.shape)) for name, one in trainer.model.named_parameters()]
        settings = {name: getattr(args, name, None) for name in MAIN_SETTINGS}
        self._training = Training(attempt, settings, shapes, self)
        if (saved := self._training.saved) is None:
            return None
        # Such as how long early stopping has waited.
        args.restore_callback_states_from_checkpoint = True
        _put_back_best(saved, args)
        return str(saved / LATEST)


@cache
def _choose_checkpoint_in_train() -> None:
    """Have `Trainer.train` ask the callback for a checkpoint, since every event comes after that is loaded."""
    train: Callable[..., Any] = Trainer.train

    @wraps(train)
    def train_from_checkpoint(
        trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **options: Any
    ) -> Any:
        callback = next((one for one in trainer.callback_handler.callbacks if isinstance(one, RayflowCallback)), None)
        # A search's trial has its hyperparameters only once it has begun.
        saved = callback._begin(trainer) if callback and trial is None else None
        return train(trainer, saved or resume_from_checkpoint, trial, *args, **options)

    Trainer.train = train_from_checkpoint


def _save(training: Training, args: Any, state: Any) -> None:
    written = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
    if args.world_size > 1:
        _gather_random_states(written, args)
    with training.new_folder() as folder:
        (folder / LATEST).symlink_to(written)
        best = Path(state.best_model_checkpoint).absolute() if state.best_model_checkpoint else written
        if best != written and best.is_dir():
            (folder / BEST).symlink_to(best)
        training.save(folder)


def _gather_random_states(written: Path, args: Any) -> None:
    """Bring the file that each rank has written to rank 0's node. That also waits until all have written theirs."""
    own = written / f"rng_state_{args.process_index}.pth"
    files: list[Any] = [None] * args.world_size
    torch.distributed.all_gather_object(files, (own.name, own.read_bytes()))
    for name, content in files if args.process_index == 0 else ():
        (written / name).write_bytes(content)


def _put_back_best(saved: Path, args: Any) -> None:
    """Copy the best checkpoint so far into this attempt's output folder, where the Trainer looks for it."""
    state = json.loads((file := saved / LATEST / STATE_FILE).read_text())
    if not state.get("best_model_checkpoint"):
        return
    target = Path(args.output_dir, Path(state["best_model_checkpoint"]).name)
    file.write_text(json.dumps(state | {"best_model_checkpoint": str(target)}))
    if args.local_process_index == 0:
        shutil.copytree(saved / (BEST if (saved / BEST).exists() else LATEST), target, dirs_exist_ok=True)
    _wait_for_all(args)


def _on_any_rank(args: Any, *flags: bool) -> list[bool]:
    if args.world_size == 1:
        return list(flags)
    torch.distributed.all_reduce(own := torch.tensor(flags, dtype=torch.int32, device=args.device))
    return list(map(bool, own.tolist()))


def _wait_for_all(args: Any) -> None:
    if args.world_size > 1:
        torch.distributed.barrier()


def _chosen_settings(args: Any) -> dict[str, Any]:
    """Return the main arguments and those that are not at their defaults, of the hundred or so that there are."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    given = _plain(args.to_dict())
    return {
        name: value
        for name, value in given.items()
        if name in MAIN_SETTINGS or not (name in PLACES or name.endswith("_token") or value == defaults.get(name))
    }


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if isinstance(value, str | int | float)}
