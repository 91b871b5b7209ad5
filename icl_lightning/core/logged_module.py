"""What a model logs under any trainer, and the check that its loss is still finite."""

import math
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.evaluation import evaluate, headlines, predict
from icl_lightning.core.hardware import full_precision
from icl_lightning.core.means import Means
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.rows import MODEL, Row
from icl_lightning.core.stream import callbacks_of, starts_step
from icl_lightning.core.task import Split, Task, no_fingerprints
from icl_lightning.errors import Diverged

Metrics = dict[str, float]
_MEASURED_EXAMPLES = 32


class LoggedModule(LightningModule):
    """The logging hooks of `Model`. They watch the steps from outside, so they also serve a subclass's own steps."""

    spec: Spec

    def __init__(self) -> None:
        super().__init__()
        self.measurements: dict[str, Tensor] = {}
        """Numbers (example,) about the last prediction, such as loops used. Evaluation reports their means."""
        self.validation_rows: list[Row] = []
        """The task's metrics in the last validation."""
        self.trained_on = no_fingerprints()
        """The fingerprints of the examples that these weights have trained on, which no test may hold."""
        self._unreported_losses: list[Tensor] = []
        self._unreported: Metrics = {}

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def training_metrics(self, batch: Batch, step: int) -> Metrics:
        """More to log about a training batch: for classes, the accuracy. It costs a forward pass of its own."""
        return accuracy(teacher_forced(self, batch), batch) if self.spec.classifies else {}

    def on_fit_start(self) -> None:
        if task := _task_of(self.trainer):
            self.remember(task.training_fingerprints())

    def remember(self, fingerprints: Tensor) -> None:
        """Add to `trained_on`."""
        self.trained_on = torch.cat([self.trained_on, fingerprints.cpu()]).unique()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        trainer, step = self.trainer, self.global_step
        if not (is_logging_step(trainer, step + 1) and starts_step(trainer, batch_idx)):
            return
        self._unreported = {"rate": trainer.optimizers[0].param_groups[0]["lr"]} if trainer.optimizers else {}
        if trainer.loggers and (task := _task_of(trainer)):
            # From the whole batch, so that the numbers do not depend on how it is split over devices.
            whole = task.batch("train", step, self.device)
            stride = math.ceil(len(whole.inputs) / _MEASURED_EXAMPLES)
            sample = trainer.precision_plugin.convert_input(whole.select(slice(None, None, stride)))
            # The extra pass must neither use up the step's random numbers nor be compiled.
            with torch.compiler.set_stance("force_eager"), trainer.precision_plugin.forward_context():
                self._unreported |= self.training_metrics(sample, step)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        catch_up_averages(trainer)
        if outputs and "loss" in outputs:  # Lightning has divided it by the number of accumulated parts.
            self._unreported_losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        # Reading the loss waits for the device, so it is done only now and then.
        if not (starts_step(trainer, batch_idx + 1) and (is_logging_step(trainer) or trainer.is_last_batch)):
            return
        if self._unreported_losses:
            loss = float(trainer.strategy.reduce(torch.stack(self._unreported_losses).mean()))
            self._unreported_losses.clear()
            if not math.isfinite(loss) and not trainer.should_stop:  # `lr_find` raises the rate until this happens.
                raise Diverged(f"Training diverged: the loss is {loss} by step {self.global_step}. Lower lr.")
            self.log("train/loss", loss, logger=False)  # With `prog_bar`, Lightning would read it in every step.
            self._unreported["loss"] = trainer.progress_bar_metrics["train/loss"] = loss
        log_at_step(trainer, {f"train/{name}": value for name, value in self._unreported.items()})
        self._unreported = {}

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Log the loss, and return the predictions."""
        predictions = self.predict_step(batch)
        with full_precision(batch.inputs):  # A loss is that of training, where the true answer is read.
            loss = self.loss(teacher_forced(self, batch) if self.spec.autoregressive else predictions, batch)
        # The divisor is the same on every rank, and weighs each batch by its scored positions.
        weight = 1 if batch.divisor is None else round(float(batch.divisor) * self.trainer.world_size)
        self._log_held_out({f"{self._stage}/loss": loss}, batch_size=weight)
        return predictions

    test_step = validation_step

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Predictions as `evaluate` scores them."""
        with full_precision(batch.inputs):
            return predict(self, batch)

    @property
    def _stage(self) -> str:
        return "test" if self.trainer.testing else "validation"

    def on_validation_batch_end(self, outputs: Any, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0:
            self._means = Means()
        if task := _task_of(self.trainer):
            if getattr(type(self), f"{self._stage}_step") is not LoggedModule.validation_step:
                outputs = predict(self, batch)  # A user's step may return anything.
            # Scores may need float64, which Apple's GPUs lack.
            self._means.add_scores(self._stage, MODEL, task, outputs.cpu(), batch.to("cpu"), self.measurements)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self) -> None:
        task, rows = _task_of(self.trainer), vars(self).pop("_means", Means()).of_all_ranks(self.trainer).rows()
        if not self.trainer.testing:
            self.validation_rows = rows
            if rows and task.has_pool:  # Every rank scores every example: a sharded model needs all ranks in each pass.
                rows = rows + validate(task, {MODEL: self}, "pool", "pool")
        self._log_held_out(headlines(row for row in rows if row.metric != "loss"))

    on_test_epoch_end = on_validation_epoch_end

    def _log_held_out(self, values: Any, **options: Any) -> None:
        """A validation's values reach the loggers only in `on_validation_end`, at the number of steps done."""
        self.log_dict(values, sync_dist=True, logger=None if self.trainer.testing else False, **options)

    def on_validation_end(self) -> None:
        names = {f"{split}/{row.metric}" for split in ("validation", "pool") for row in self.validation_rows}
        names.add("validation/loss")
        values = {name: float(value) for name, value in self.trainer.callback_metrics.items() if name in names}
        if not self.trainer.sanity_checking:
            log_at_step(self.trainer, values)


def _task_of(trainer: Any) -> Any:
    """The task, or None under a data loader of the user's own."""
    return trainer.datamodule if isinstance(trainer.datamodule, Task) else None


def validate(task: Task, predictors: Any, name: str, split: Split = "validation") -> list[Row]:
    """An evaluation of the size of a validation."""
    return evaluate(task, predictors, examples=task.validation_examples, name=name, split=split)


def catch_up_averages(trainer: Trainer) -> None:
    """Until a weight average begins, it is the current weights. Lightning would keep the first ones in it."""
    for averaging in callbacks_of(trainer, WeightAveraging):
        if not averaging.state_dict()["latest_update_step"]:
            weights = trainer.lightning_module.state_dict()
            saved = {"state_dict": weights}
            averaging.on_save_checkpoint(trainer, trainer.lightning_module, saved)  # It hands over its own tensors.
            if not saved["averaging_state"]["n_averaged"]:
                for name, average in saved["state_dict"].items():
                    average.copy_(weights[name])


def accuracy(logits: Tensor, batch: Batch) -> Metrics:
    """The share of the scored positions that are right, under its name in the logs."""
    return {"accuracy": float((logits.argmax(dim=-1) == batch.targets)[batch.scored].float().mean())}


def is_logging_step(trainer: Trainer, done: int | None = None) -> bool:
    """Whether so many steps, by default those done, are a multiple of `log_every_n_steps`, or all."""
    done = trainer.global_step if done is None else done
    interval = trainer.log_every_n_steps or 50  # type: ignore[attr-defined]  # A barebones trainer has 0.
    return done % interval == 0 or done == trainer.max_steps


def log_at_step(trainer: Trainer, values: Metrics) -> None:
    """Send values to every logger at the number of steps done. Lightning's own `log` counts one fewer."""
    for logger in trainer.loggers if values else ():
        logger.log_metrics(values, step=trainer.global_step)
