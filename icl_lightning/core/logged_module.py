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
from icl_lightning.core.task import Task, no_fingerprints
from icl_lightning.errors import Diverged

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
        self._unreported: dict[str, float] = {}

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def training_metrics(self, batch: Batch, step: int) -> dict[str, float]:
        """More to log about a training batch: for classes, the accuracy. It costs a forward pass of its own."""
        return accuracy(teacher_forced(self, batch), batch) if self.spec.classifies else {}

    def on_fit_start(self) -> None:
        if isinstance(task := self.trainer.datamodule, Task):  # type: ignore[attr-defined]
            self.remember(task.training_fingerprints())

    def remember(self, fingerprints: Tensor) -> None:
        """Add to `trained_on`."""
        self.trained_on = torch.cat([self.trained_on, fingerprints.cpu()]).unique()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        if is_logging_step(trainer, self.global_step + 1) and batch_idx % trainer.accumulate_grad_batches == 0:
            self._unreported = {"rate": trainer.optimizers[0].param_groups[0]["lr"]} if trainer.optimizers else {}
            if trainer.loggers and isinstance(task := trainer.datamodule, Task):  # type: ignore[attr-defined]
                # From the whole batch, so that the numbers do not depend on how it is split over devices.
                whole = task.batch("train", self.global_step, self.device)
                batch = whole.select(slice(None, None, math.ceil(len(whole.inputs) / _MEASURED_EXAMPLES)))
                # The extra pass must neither use up the step's random numbers nor be compiled.
                with torch.compiler.set_stance("force_eager"), trainer.precision_plugin.forward_context():
                    batch = trainer.precision_plugin.convert_input(batch)
                    self._unreported |= self.training_metrics(batch, self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        catch_up_averages(trainer)
        if outputs and "loss" in outputs:  # Lightning has divided it by the number of accumulated parts.
            self._unreported_losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        # Reading the loss waits for the device, so it is done only now and then.
        if (batch_idx + 1) % trainer.accumulate_grad_batches or not (is_logging_step(trainer) or trainer.is_last_batch):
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
        stage, predictions = self._stage, self.predict_step(batch)
        with full_precision(batch.inputs):  # A loss is that of training, where the true answer is read.
            loss = self.loss(teacher_forced(self, batch) if self.spec.autoregressive else predictions, batch)
        # The divisor is the same on every rank, and weighs each batch by its scored positions.
        weight = 1 if batch.divisor is None else round(float(batch.divisor) * self.trainer.world_size)
        self.log(f"{stage}/loss", loss, batch_size=weight, sync_dist=True, logger=None if stage == "test" else False)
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
        # NCCL adds up only on a GPU. Any other device's predictions are scored on the CPU, since Apple's lack float64.
        device = self.device if self.device.type == "cuda" else "cpu"
        if batch_idx == 0:
            self._means = Means(device, across_ranks=True)
        if isinstance(task := self.trainer.datamodule, Task):  # type: ignore[attr-defined]
            if getattr(type(self), f"{self._stage}_step") is not LoggedModule.validation_step:
                outputs = predict(self, batch)  # A user's step may return anything.
            self._means.add_scores(self._stage, MODEL, task, outputs.to(device), batch.to(device), self.measurements)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self) -> None:
        task = self.trainer.datamodule  # type: ignore[attr-defined]
        rows = self.validation_rows = vars(self).pop("_means", Means()).rows()
        if rows and task.has_pool:  # Every rank scores every example: a sharded model needs all ranks in each pass.
            rows = rows + evaluate(task, {MODEL: self}, examples=task.validation_examples, name="pool", split="pool")
        self.log_dict(headlines(row for row in rows if row.metric != "loss"), logger=False, sync_dist=True)

    def on_test_epoch_end(self) -> None:
        rows = vars(self).pop("_means", Means()).rows()
        self.log_dict(headlines(row for row in rows if row.metric != "loss"), sync_dist=True)

    def on_validation_end(self) -> None:
        metrics = [row.metric for row in self.validation_rows]
        names = {"validation/loss", *(f"{split}/{metric}" for split in ("validation", "pool") for metric in metrics)}
        values = {name: float(value) for name, value in self.trainer.callback_metrics.items() if name in names}
        if not self.trainer.sanity_checking:
            log_at_step(self.trainer, values)


def catch_up_averages(trainer: Trainer) -> None:
    """Until a weight average begins, it is the current weights. Lightning would keep the first ones in it."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging) and not callback.state_dict()["latest_update_step"]:
            weights = trainer.lightning_module.state_dict()
            saved: dict[str, Any] = {"state_dict": weights}
            callback.on_save_checkpoint(trainer, trainer.lightning_module, saved)  # It hands over its own tensors.
            if not saved["averaging_state"]["n_averaged"]:
                for name, average in saved["state_dict"].items():
                    average.copy_(weights[name])


def accuracy(logits: Tensor, batch: Batch) -> dict[str, float]:
    """The share of the scored positions that are right, under its name in the logs."""
    return {"accuracy": float((logits.argmax(dim=-1) == batch.targets)[batch.scored].float().mean())}


def is_logging_step(trainer: Trainer, done: int | None = None) -> bool:
    """Whether so many steps, by default those done, are a multiple of `log_every_n_steps`, or all."""
    done = trainer.global_step if done is None else done
    interval = trainer.log_every_n_steps or 50  # type: ignore[attr-defined]  # A barebones trainer has 0.
    return done % interval == 0 or done == trainer.max_steps


def log_at_step(trainer: Trainer, values: dict[str, float]) -> None:
    """Send values to every logger at the number of steps done. Lightning's own `log` counts one fewer."""
    for logger in trainer.loggers if values else ():
        logger.log_metrics(values, step=trainer.global_step)
