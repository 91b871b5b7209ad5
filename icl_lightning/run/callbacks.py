"""The callbacks by which a run saves, stops, and resumes bit for bit."""

import io
import signal
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer, WeightAveraging
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device
from numpy.random import SeedSequence

from icl_lightning.config.merge import Config
from icl_lightning.config.migrate import FORMAT
from icl_lightning.core.checkpoints import Checkpoint
from icl_lightning.errors import AllRanksFailed, Diverged, RunFailed, UsageError, suggest
from icl_lightning.files import write_atomically
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.isolation import stop_signals
from icl_lightning.run.recipe import Recipe
from icl_lightning.run.trainer import callbacks_of


class Stopped(AllRanksFailed):
    """A signal or a time limit stopped the run, which can resume."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes one checkpoint, whole or not at all, and any copies. Lightning's own can swallow a failed rename.

    It runs on the first rank while the others wait, so it keeps a failure in `problem` for all ranks to raise.
    """

    def __init__(self, recipe: Config, parameters: Sequence[str], copies: Sequence[Path]) -> None:
        self.recipe, self.parameters, self.copies = recipe, parameters, copies
        self.problem: RunFailed | None = None

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        if not all(checkpoint["state_dict"][name].isfinite().all() for name in self.parameters):
            step = checkpoint["global_step"]
            self.problem = Diverged(f"Training diverged: the weights are not finite by step {step}. Lower lr.")
            return
        # The recipe replaces Lightning's hyperparameters, which may be pickled objects.
        kept = {key: each for key, each in checkpoint.items() if "hyper_parameters" not in key and "hparams" not in key}
        kept = move_data_to_device(kept, "cpu")  # So that a machine without a GPU opens it.
        content = io.BytesIO()  # torch reports a full disk as a bare assertion, so Python does the writing.
        torch.save({**kept, "icl": {"format": FORMAT, "recipe": self.recipe}}, content)
        try:
            for each in (*self.copies, Path(path)):
                write_atomically(each, [content.getbuffer()])
        except RunFailed as error:
            self.problem = AllRanksFailed(str(error))


class Saver(Callback):
    """Saves between steps, after the validation and the logs of the step before, so that a resume loses neither."""

    def __init__(self, recipe: Recipe, folder: RunFolder, saved_step: int | None) -> None:
        self.recipe, self.folder, self.saved_step = recipe, folder, saved_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        step, schedule = trainer.global_step, self.recipe.checkpoints
        if _starts_step(trainer, batch_idx) and ((step and step % schedule.every == 0) or schedule.keeps(step)):
            self.save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        step, strategy = trainer.global_step, trainer.strategy
        if step == self.saved_step and not trainer.should_stop:
            return
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.save()
        parameters = [name for name, _ in trainer.lightning_module.named_parameters()]
        kept = [self.folder.kept_checkpoint(step)] if self.recipe.checkpoints.keeps(step) else []
        ours, theirs = AtomicCheckpointIO(self.recipe.data, parameters, kept), strategy.checkpoint_io
        strategy.checkpoint_io = ours  # For this call only: a user's own callbacks save as they would anywhere.
        try:
            trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        finally:
            strategy.checkpoint_io = theirs
        if problem := strategy.broadcast(ours.problem):
            raise problem
        self.saved_step = step


class Stopper(Callback):
    """After a signal, or once the run is `out_of_time`, saves at the next step and stops."""

    def __init__(self, saver: Saver) -> None:
        self.saver, self.signal, self.out_of_time = saver, 0, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handlers exit with status 0, and can deadlock. `isolated` puts the earlier ones back.
        for number in stop_signals():
            signal.signal(number, self._note_signal)
        # Ranks agree on a signal through the CPU. Lightning's own check of its handler would wait for the GPU.
        self.ranks = dist.new_group(backend="gloo") if trainer.world_size > 1 else None
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.signal = number

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if _starts_step(trainer, batch_idx):
            self._stop_if_signalled(trainer)
            if self.out_of_time:
                self.saver.save(trainer)
                raise Stopped(f"The time limit stopped the run at step {trainer.global_step}, which is saved.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_signalled(trainer)

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        received = torch.tensor(self.signal, device="cpu")
        if self.ranks is not None:  # A signal may reach one rank only.
            dist.all_reduce(received, dist.ReduceOp.MAX, self.ranks)
        if number := int(received):
            self.saver.save(trainer)
            name = signal.Signals(number).name
            raise Stopped(f"Stopped by {name} at step {trainer.global_step}, and saved.", 128 + number)


class TimeLimit(Callback):
    """Runs after Lightning's `Timer`, and hands its stop to the `Stopper`. Any other `should_stop` ends a run."""

    def __init__(self, stopper: Stopper) -> None:
        self.stopper = stopper

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        for key in (timer.state_key for timer in callbacks_of(trainer, Timer)):
            checkpoint["callbacks"].pop(key, None)  # The limit is for each start, or a resume would stop at once.

    on_save_checkpoint = on_load_checkpoint

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        seconds_left = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
        if trainer.should_stop and trainer.strategy.broadcast(any(s is not None and s <= 0 for s in seconds_left)):
            trainer.should_stop, self.stopper.out_of_time = False, True

    on_fit_start = on_train_batch_end


class EarlyEnd(Callback):
    """Keeps in the checkpoint that a callback such as `EarlyStopping` ended the run, so that no resume trains on."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        if trainer.should_stop and trainer.global_step < trainer.max_steps:
            checkpoint["stop_at"] = max(trainer.global_step, trainer.min_steps or 0)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        trainer.should_stop = "stop_at" in checkpoint  # Only `min_steps` has put the end off.
        for each in callbacks_of(trainer, EarlyStopping):
            if state := checkpoint["callbacks"].get(each.state_key):
                state["patience"] = each.patience  # Lightning would let the stored one win.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for each in callbacks_of(trainer, EarlyStopping):
            if each.strict and each.monitor not in trainer.callback_metrics and not trainer.sanity_checking:
                advice = suggest(each.monitor, trainer.callback_metrics)
                raise AllRanksFailed(f"EarlyStopping watches '{each.monitor}', which is not logged. {advice}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        failures = (EarlyStoppingReason.DIVERGENCE_THRESHOLD, EarlyStoppingReason.NON_FINITE_METRIC)
        for each in callbacks_of(trainer, EarlyStopping):
            if each.stopping_reason in failures:
                raise Diverged(f"Training diverged by step {trainer.global_step}. {each.stopping_reason_message}")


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
        if _starts_step(trainer, batch_idx):
            seed = int(SeedSequence((self.seed, trainer.global_rank, trainer.global_step)).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if pl_module.device.type == "cuda":
                torch.cuda.manual_seed(seed)


def check_averaging(trainer: Trainer) -> None:
    """Refuse a weight average that would never begin."""
    for average in callbacks_of(trainer, WeightAveraging):
        if not any(average.should_update(step_idx=step) for step in range(trainer.max_steps)):
            name = type(average).__name__
            raise UsageError(f"trainer.callbacks: {name} would average none of the run's {trainer.max_steps} steps.")


def _starts_step(trainer: Trainer, batch_idx: int) -> bool:
    return batch_idx % trainer.accumulate_grad_batches == 0
