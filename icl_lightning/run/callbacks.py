"""The callbacks by which a run saves, stops, and resumes bit for bit."""

import io
import signal
import weakref
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.utilities import move_data_to_device
from numpy.random import SeedSequence

from icl_lightning.config.migrate import FORMAT
from icl_lightning.core.checkpoints import Checkpoint
from icl_lightning.core.stream import callbacks_of, starts_step
from icl_lightning.errors import AllRanksFailed, Diverged, RunFailed, suggest
from icl_lightning.files import write_atomically
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.isolation import stop_signals
from icl_lightning.run.recipe import Recipe


class Stopped(AllRanksFailed):
    """A signal or a time limit stopped the run, which can resume."""


class Saver(Callback):
    """Saves between steps, after the validation and the logs of the step before, so that a resume loses neither.

    After a signal, or once the run is `out_of_time`, it saves at the next step and stops.
    """

    received = 0
    out_of_time = False

    def __init__(self, recipe: Recipe, folder: RunFolder, saved_step: int | None) -> None:
        self.recipe, self.folder, self.saved_step = recipe, folder, saved_step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handlers exit with status 0, and can deadlock. `isolated` puts the earlier ones back.
        for number in stop_signals():
            signal.signal(number, lambda number, _: setattr(self, "received", number))
        # Ranks agree on a signal through the CPU. Lightning's own check of its handler would wait for the GPU.
        # The reference is weak, so that the group's threads end when the ranks leave it. A thread that is still freeing
        # a tensor when Python shuts down aborts the process.
        self.ranks = weakref.ref(dist.new_group(backend="gloo")) if trainer.world_size > 1 else None
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not starts_step(trainer, batch_idx):
            return
        step, schedule = trainer.global_step, self.recipe.checkpoints
        if (step and step % schedule.every == 0) or schedule.keeps(step) or self.out_of_time:
            self._save(trainer)
        self._stop_if_signalled(trainer)
        if self.out_of_time:
            raise Stopped(f"The time limit stopped the run at step {step}, which is saved.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._stop_if_signalled(trainer)

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        received = torch.tensor(self.received, device="cpu")
        if self.ranks is not None:  # A signal may reach one rank only.
            dist.all_reduce(received, dist.ReduceOp.MAX, self.ranks())
        if number := int(received):
            self._save(trainer)
            name = signal.Signals(number).name
            raise Stopped(f"Stopped by {name} at step {trainer.global_step}, and saved.", 128 + number)

    def _save(self, trainer: Trainer) -> None:
        """Every rank helps to gather the checkpoint. The first writes it, and all raise its failure."""
        if trainer.global_step == self.saved_step and not trainer.should_stop:
            return
        # Lightning's own writing can swallow a failed rename, so the checkpoint is taken from it just before that.
        checkpoint: Checkpoint = {}
        with patch.object(trainer.strategy, "save_checkpoint", lambda made, *_, **__: checkpoint.update(made)):
            trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        if failure := trainer.strategy.broadcast(trainer.is_global_zero and self._write(trainer, checkpoint)):
            raise failure
        self.saved_step = trainer.global_step

    def _write(self, trainer: Trainer, checkpoint: Checkpoint) -> Any:
        """Write `last.ckpt` and any kept copy, each whole or not at all. A failure is returned, and not raised."""
        for logger in trainer.loggers:
            logger.save()
        step, weights = trainer.global_step, checkpoint["state_dict"]
        if not all(weights[name].isfinite().all() for name, _ in trainer.lightning_module.named_parameters()):
            return Diverged(f"Training diverged: the weights are not finite by step {step}. Lower lr.")

        # The recipe replaces Lightning's hyperparameters, which may be pickled objects.
        kept = {key: part for key, part in checkpoint.items() if "hyper_parameters" not in key and "hparams" not in key}
        kept["icl"] = {"format": FORMAT, "recipe": self.recipe.data}
        content = io.BytesIO()  # torch reports a full disk as a bare assertion, so Python does the writing.
        torch.save(move_data_to_device(kept, "cpu"), content)  # So that a machine without a GPU opens it.
        try:
            if self.recipe.checkpoints.keeps(step):
                write_atomically(self.folder.kept_checkpoint(step), [content.getbuffer()])
            write_atomically(self.folder.last_checkpoint, [content.getbuffer()])
        except RunFailed as error:
            return AllRanksFailed(str(error))


class TimeLimit(Callback):
    """Runs after Lightning's `Timer`, and hands its stop to the `Saver`. Any other `should_stop` ends a run."""

    def __init__(self, saver: Saver) -> None:
        self.saver = saver

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        for timer in callbacks_of(trainer, Timer):  # The limit is for each start, or a resume would stop at once.
            checkpoint["callbacks"].pop(timer.state_key, None)

    on_save_checkpoint = on_load_checkpoint

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        seconds_left = (timer.time_remaining() for timer in callbacks_of(trainer, Timer))
        is_up = any(seconds is not None and seconds <= 0 for seconds in seconds_left)
        if trainer.should_stop and trainer.strategy.broadcast(is_up):
            trainer.should_stop, self.saver.out_of_time = False, True

    on_fit_start = on_train_batch_end


class EarlyEnd(Callback):
    """Keeps in the checkpoint that a callback such as `EarlyStopping` ended the run, so that no resume trains on."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        if trainer.should_stop and trainer.global_step < trainer.max_steps:
            checkpoint["stop_at"] = max(trainer.global_step, trainer.min_steps or 0)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        trainer.should_stop = "stop_at" in checkpoint  # Only `min_steps` has put the end off.
        for stopping in callbacks_of(trainer, EarlyStopping):
            if state := checkpoint["callbacks"].get(stopping.state_key):
                state["patience"] = stopping.patience  # Lightning would let the stored one win.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for stopping in callbacks_of(trainer, EarlyStopping):
            if stopping.strict and stopping.monitor not in trainer.callback_metrics and not trainer.sanity_checking:
                advice = suggest(stopping.monitor, trainer.callback_metrics)
                raise AllRanksFailed(f"EarlyStopping watches '{stopping.monitor}', which is not logged. {advice}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        failures = (EarlyStoppingReason.DIVERGENCE_THRESHOLD, EarlyStoppingReason.NON_FINITE_METRIC)
        for stopping in callbacks_of(trainer, EarlyStopping):
            if stopping.stopping_reason in failures:
                raise Diverged(f"Training diverged by step {trainer.global_step}. {stopping.stopping_reason_message}")


class StepCounter(Callback):
    """Lightning counts parts of a batch, whose number may change on a resume. This derives them from the step."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        del checkpoint["loops"]
        step, loop = checkpoint["global_step"], trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.manual_optimization.optim_step_progress.total.completed = step
        loop.batch_progress.increment_by(step * trainer.accumulate_grad_batches)
        loop._batches_that_stepped = step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.val_check_batch = 1  # The last step is validated, whatever the interval.


class Seeder(Callback):
    """Makes dropout and other noise a function of the seed, the rank and the step."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if starts_step(trainer, batch_idx):
            seed = int(SeedSequence((self.seed, trainer.global_rank, trainer.global_step)).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if pl_module.device.type == "cuda":
                torch.cuda.manual_seed(seed)
