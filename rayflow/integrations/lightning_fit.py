"""Saving one call of Lightning's `fit`, and going on with it so that it ends as if it had never stopped.

Lightning restores the weights, the optimizers and its counters. It restores neither the random generators nor, within
an epoch, the place in the data, and it forgets its best models once their folder has moved.
"""

import pickle
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from rayflow.integrations import random_states
from rayflow.integrations.training import Training
from rayflow.sdk.exceptions import Preempted

TRAINER_FILE, PLACES_FILE, BEST_FOLDER = "trainer.ckpt", "places.pickle", "best"
PATHS_OF_BEST = ("best_model_path", "kth_best_model_path", "last_model_path")

States = dict[str, Any]
Moment = Literal["epoch start", "within an epoch", "end"]


@dataclass
class Place:
    """Where one rank had got to."""

    moment: Moment
    random: States
    # As they were when the epoch's iterator was made, and when its first batch was asked for.
    before_iterator: States | None
    before_batches: States | None
    metrics: dict[str, torch.Tensor]


class Fit:
    def __init__(self, trainer: Any, callback: object, training: Training) -> None:
        self._trainer, self._callback, self._training = trainer, callback, training
        self._to_load = self._to_put_back = training.saved
        # Until training has been taken up from there.
        self._place: Place | None = None
        if training.saved:
            places = pickle.loads((training.saved / PLACES_FILE).read_bytes())
            self._place = Place(**places[trainer.global_rank % len(places)])
        self._before_iterator: States | None = None
        self._before_batches: States | None = None
        self._has_trained = False

    def take_file_to_load(self) -> str | None:
        folder, self._to_load = self._to_load, None
        return str(folder / TRAINER_FILE) if folder else None

    def put_back_best_models(self, checkpoint: dict[str, Any]) -> None:
        """Copy each ModelCheckpoint's files into its present folder, and point its saved state there."""
        saved, self._to_put_back = self._to_put_back, None
        for number, callback in enumerate(self._model_checkpoints() if saved else ()):
            state = checkpoint.get("callbacks", {}).get(callback.state_key)
            if not (saved and state and (files := saved / BEST_FOLDER / str(number)).is_dir()):
                continue
            if self._trainer.local_rank == 0:
                shutil.copytree(files, callback.dirpath, dirs_exist_ok=True)
            then, now = state["dirpath"], callback.dirpath
            state["best_k_models"] = {path.replace(then, now): score for path, score in state["best_k_models"].items()}
            state |= {name: state[name].replace(then, now) for name in (*PATHS_OF_BEST, "dirpath")}

    def begin(self) -> None:
        self._before_iterator = self._capture()
        if self._place:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        if self._place and self._place.moment == "end":
            # It may have stopped early, which Lightning does not save.
            self._trainer.should_stop = True

    def end(self) -> None:
        """Leave the Trainer as an earlier attempt's training did, if that was all there was to do."""
        if self._place:
            self._trainer._logger_connector._callback_metrics.update(self._place.metrics)
            random_states.restore(self._place.random)

    def start_epoch(self) -> None:
        if self._place:
            place = self._take_up(self._place)
            random_states.restore(place.random, self._generators())
        elif self._has_trained:
            (is_draining,) = self._on_any_rank(self._training.is_draining)
            self._save("epoch start", then_leave=is_draining)

    def start_batches(self, start: Callable[[Any], None], fetcher: Any) -> None:
        # The first epoch's iterator was made before training began.
        if self._trainer.current_epoch > 0:
            self._before_iterator = self._capture()
        start(fetcher)
        if self._place and self._place.moment == "within an epoch":
            place = self._take_up(self._place)
            self._skip_batches(place, fetcher)
        else:
            self._before_batches = self._capture()

    def next_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        is_ours = self._callback in trainer.callbacks  # The tuner runs batches without the callbacks.
        is_between_steps = (
            trainer.fit_loop.epoch_loop.batch_progress.current.ready and not trainer.fit_loop._should_accumulate()
        )
        if is_ours and self._has_trained and is_between_steps:
            is_draining, is_late = self._on_any_rank(self._training.is_draining, self._training.is_time_due)
            if is_draining or is_late or self._training.is_step_due(trainer.global_step):
                self._save("within an epoch", then_leave=is_draining)
        advance(fetcher)
        self._has_trained = is_ours

    def save_result(self) -> None:
        self._save("end", then_leave=False)

    def _skip_batches(self, place: Place, fetcher: Any) -> None:
        """Shuffle the epoch as it was, and pass over the batches that were done. A stateful loader does that itself."""
        generators, loaders = self._generators(), self._trainer.fit_loop._combined_loader.flattened
        self._before_iterator, self._before_batches = place.before_iterator, place.before_batches
        if (
            place.before_iterator
            and place.before_batches
            and not all(hasattr(one, "load_state_dict") for one in loaders)
        ):
            random_states.restore(place.before_iterator, generators)
            iter(fetcher)
            random_states.restore(place.before_batches, generators)
            for _ in range(self._trainer.fit_loop.epoch_loop.batch_progress.current.ready):
                next(fetcher)
        random_states.restore(place.random, generators)

    def _take_up(self, place: Place) -> Place:
        """Have the loops go on as they would have. Restarting ones skip or repeat a validation or a scheduler step."""
        fit_loop, self._place = self._trainer.fit_loop, None
        self._trainer._logger_connector._callback_metrics.update(place.metrics)
        fit_loop.restarting = False
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        return place

    def _save(self, moment: Moment, *, then_leave: bool) -> None:
        trainer = self._trainer
        if self._training.may_save:
            metrics = {name: one.detach().cpu() for name, one in trainer._logger_connector._callback_metrics.items()}
            place = Place(moment, self._capture(), self._before_iterator, self._before_batches, metrics)
            with self._training.new_folder() as folder:
                # A sharded strategy has each rank write into rank 0's.
                trainer.save_checkpoint(trainer.strategy.broadcast(str(folder / TRAINER_FILE)), weights_only=False)
                (folder / PLACES_FILE).write_bytes(pickle.dumps(self._of_all_ranks(vars(place))))
                self._link_best_models(folder / BEST_FOLDER)
                self._training.save(folder)
        if then_leave:
            # The first rank to leave has the others stopped, so rank 0 must have saved by then.
            trainer.strategy.barrier()
            raise Preempted

    def _link_best_models(self, target: Path) -> None:
        for number, callback in enumerate(self._model_checkpoints()):
            paths = {*callback.best_k_models, *(getattr(callback, name) for name in PATHS_OF_BEST)}
            for path in map(Path, filter(None, paths)):
                if path.exists() and path.is_relative_to(callback.dirpath):
                    (link := target / str(number) / path.relative_to(callback.dirpath)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    link.symlink_to(path)

    def _model_checkpoints(self) -> list[Any]:
        return [one for one in self._trainer.checkpoint_callbacks if hasattr(one, "best_k_models") and one.dirpath]

    def _capture(self) -> States:
        return random_states.capture(self._generators())

    def _generators(self) -> list[torch.Generator]:
        """Return the generators that the training loaders have of their own."""
        fit_loop = self._trainer.fit_loop
        loaders = fit_loop._combined_loader.flattened if fit_loop._combined_loader else [fit_loop._data_source.instance]
        holders = (one for loader in loaders for one in (loader, getattr(loader, "sampler", None)))
        found = (getattr(holder, "generator", None) for holder in holders)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        if self._trainer.world_size == 1:
            return list(flags)
        own = torch.tensor(flags, dtype=torch.int32, device=self._trainer.strategy.root_device)
        return list(map(bool, self._trainer.strategy.reduce(own, reduce_op="sum").tolist()))

    def _of_all_ranks(self, own: object) -> list[object]:
        gathered = [own] * self._trainer.world_size
        if len(gathered) > 1:
            torch.distributed.all_gather_object(gathered, own)
        return gathered
