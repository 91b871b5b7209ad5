"""A task's batches as Lightning's data loaders, and the settings of a trainer that an endless stream cannot honour."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch import callbacks

from icl_lightning.core.carried import filled
from icl_lightning.core.contracts import Batch
from icl_lightning.errors import UsageError

# Lightning's settings that count epochs, each with the values at which it does nothing.
_EPOCH_SETTINGS = {
    "max_epochs": (None, -1),
    "min_epochs": (None, 0),
    "check_val_every_n_epoch": (None, 1),
    "reload_dataloaders_every_n_epochs": (0,),
}
_EPOCH_CALLBACKS = {
    callbacks.StochasticWeightAveraging: "Use WeightAveraging or EMAWeightAveraging, which count steps.",
    callbacks.GradientAccumulationScheduler: "Accumulation only splits a batch here: set accumulate_grad_batches.",
    callbacks.BackboneFinetuning: "Train with the backbone frozen, then start a second run from those weights.",
}


def callbacks_of(trainer: Any, kind: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def starts_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether this part of a batch is the first of an optimiser step."""
    return batch_idx % trainer.accumulate_grad_batches == 0


def counts_epochs(trainer: Trainer) -> bool:
    return trainer.max_epochs not in (None, -1)


def check_trainer(trainer: Any, has_epochs: bool) -> None:
    """Refuse what counts epochs, unless the task has some and `max_epochs` counts them.

    Otherwise the whole run is one epoch to Lightning.
    """
    no_epochs = "this run counts steps" if has_epochs else "a task is an endless stream, which has no epochs"
    is_set = {
        "overfit_batches": trainer.overfit_batches,
        "limit_train_batches": not _is_all(trainer.limit_train_batches),
    }
    if not (has_epochs and counts_epochs(trainer)):
        if trainer.max_steps < 0:
            raise UsageError(f"Fit with Trainer(max_steps=...){' or max_epochs' if has_epochs else ': ' + no_epochs}.")
        _check_one_epoch(trainer, no_epochs)
        is_set |= {name: getattr(trainer, name) not in idle for name, idle in _EPOCH_SETTINGS.items()}
    for name, given in is_set.items():
        if given and not trainer.fast_dev_run:
            raise UsageError(f"trainer.{name} cannot act: {no_epochs}. Set the run's length in max_steps alone.")
    refuse_callbacks(trainer, _EPOCH_CALLBACKS, f"acts between epochs, but {no_epochs}")


def _check_one_epoch(trainer: Trainer, no_epochs: str) -> None:
    """Refuse what would wait for the end of an epoch that is the whole run."""
    if trainer.min_steps and trainer.min_epochs:  # Lightning sets min_epochs to 1.
        raise UsageError(f"Give min_epochs=0 beside min_steps: {no_epochs}.")
    if _is_all(trainer.val_check_interval):
        advice = {callbacks.EarlyStopping: "Set val_check_interval."}
        refuse_callbacks(trainer, advice, f"would look only after the last step: {no_epochs}")
    if any(saver.every_n_epochs > 1 for saver in callbacks_of(trainer, callbacks.ModelCheckpoint)):
        raise UsageError(f"ModelCheckpoint would never save: {no_epochs}. Use every_n_train_steps, not every_n_epochs.")


def _is_all(batches: object) -> bool:
    """To Lightning, 1.0 is all batches, and 1 is one."""
    return batches == 1 and isinstance(batches, float)


def refuse_callbacks(trainer: Trainer, advice_by_kind: dict[Any, str], problem: str) -> None:
    for kind, advice in advice_by_kind.items():
        for callback in callbacks_of(trainer, kind):
            raise UsageError(f"{type(callback).__name__} {problem}. {advice}")


def check_batch_splits(batch_size: int, parts: int) -> None:
    """Refuse a global batch that leaves a device or an accumulated part with nothing."""
    if parts > batch_size:
        raise UsageError(f"batch_size is {batch_size}, too few for {parts} parts (devices x accumulate_grad_batches).")


def check_epochs(model: Any) -> None:
    """Refuse to count epochs for a model that would miss most examples of each."""
    if getattr(model, "carries", False):
        raise UsageError(
            "max_epochs cannot act under carry: only a free slot takes a new example, so a pass over the data trains "
            "on few of its rows. Set max_steps in its place."
        )


def _part(batch: Batch, index: int, parts: int) -> Batch:
    """One of several disjoint parts. The mean of the parts' losses is the loss of the whole batch.

    Examples are dealt out in turn, so that the parts of a batch that is sorted by length cost the same.
    """
    part = batch.select(torch.arange(len(batch.inputs))[index::parts])
    if not len(part.inputs):  # Every rank must take part in every pass, so run one unscored example.
        part = batch.select(slice(1))._replace(scored=torch.zeros_like(batch.scored[:1]))
    return part._replace(divisor=batch.scored.sum().clamp(min=1) / parts)


class TrainingStream:
    """This rank's parts of each step's batch. Every rank draws the whole batch, so none has to ask the others."""

    def __init__(self, draw: Callable[[int], Batch], trainer: Trainer, steps_per_epoch: int | None = None) -> None:
        self.draw, self.trainer, self.accumulated = draw, trainer, trainer.accumulate_grad_batches
        self.epoch = steps_per_epoch if counts_epochs(trainer) else None
        if self.epoch:
            check_epochs(trainer.lightning_module)
        carries = steps_per_epoch and getattr(trainer.lightning_module, "carries", False)
        self.slots = len(draw(0).inputs) if carries else 0

    def __len__(self) -> int:
        return (self.epoch or self.trainer.max_steps) * self.accumulated

    def __iter__(self) -> Iterator[Batch]:
        first_part, start = self.trainer.global_rank * self.accumulated, self.trainer.global_step
        end = (start // self.epoch + 1) * self.epoch if self.epoch else self.trainer.max_steps
        for step in range(start, end):
            batch = filled(self.draw(step), self.slots)
            for index in range(first_part, first_part + self.accumulated):
                yield _part(batch, index, self.trainer.world_size * self.accumulated)

    # These two tell Lightning that the stream resumes. Its only state is the trainer's step.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class HeldOutSet:
    """This rank's part of each validation or test batch."""

    def __init__(self, draw: Callable[[], Iterable[Batch]], trainer: Trainer | None) -> None:
        self.draw, self.trainer = draw, trainer

    def __iter__(self) -> Iterator[Batch]:
        rank, ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return (_part(batch, rank, ranks) for batch in self.draw())
