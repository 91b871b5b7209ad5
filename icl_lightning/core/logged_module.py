"""What a model logs under any trainer, and the check that its loss is still finite."""

import math
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from icl_lightning.core.contracts import Batch, Spec, call
from icl_lightning.core.evaluation import answer, predict
from icl_lightning.core.means import Means
from icl_lightning.core.randomness import seeded
from icl_lightning.core.rows import MODEL, Row
from icl_lightning.core.task import Task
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
        self._unreported_losses: list[Tensor] = []
        self._unreported: dict[str, float] = {}
        self._validation_means: Means | None = None

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def training_metrics(self, batch: Batch, step: int) -> dict[str, float]:
        """More to log about a training batch: for classes, the accuracy. It costs a forward pass of its own."""
        return accuracy(predict(self, batch), batch) if self.spec.classifies else {}

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        if is_logging_step(trainer, self.global_step + 1) and batch_idx % trainer.accumulate_grad_batches == 0:
            self._unreported = {"rate": trainer.optimizers[0].param_groups[0]["lr"]} if trainer.optimizers else {}
            if trainer.loggers and isinstance(task := trainer.datamodule, Task):  # type: ignore[attr-defined]
                # From the whole batch, so that the numbers do not depend on how it is split over devices.
                whole = task.batch("train", self.global_step, self.device)
                batch = whole.select(slice(None, None, math.ceil(len(whole.inputs) / _MEASURED_EXAMPLES)))
                # The extra pass must neither use up the step's random numbers nor be compiled.
                with seeded(0), torch.compiler.set_stance("force_eager"), trainer.precision_plugin.forward_context():
                    batch = trainer.precision_plugin.convert_input(batch)
                    self._unreported |= self.training_metrics(batch, self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        if outputs and "loss" in outputs:  # Lightning has divided it by the number of accumulated parts.
            self._unreported_losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        # Reading the loss waits for the device, so it is done only now and then.
        if (batch_idx + 1) % trainer.accumulate_grad_batches or not (is_logging_step(trainer) or trainer.is_last_batch):
            return
        if self._unreported_losses:
            loss = trainer.strategy.reduce(torch.stack(self._unreported_losses).mean())
            self._unreported_losses.clear()
            if not loss.isfinite() and not trainer.should_stop:  # `lr_find` raises the rate until this happens.
                raise Diverged(f"Training diverged: the loss is {float(loss)} by step {self.global_step}. Lower lr.")
            self.log("train/loss", loss, prog_bar=True, logger=False)
            self._unreported["loss"] = float(loss)
        log_at_step(trainer, {f"train/{name}": value for name, value in self._unreported.items()})
        self._unreported = {}

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        return self._log_loss("validation/loss", batch, logger=False)

    def test_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Log the loss, and each of the task's metrics as a mean over its whole axis."""
        predictions = self._log_loss("test/loss", batch, logger=None)
        task = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.spec.autoregressive:
            predictions = self.predict_step(batch)
        for name, score in task.score(predictions, batch).items() if isinstance(task, Task) else ():
            if name != "loss":
                mean = score.values.float().sum() / max(len(score.values), 1)
                self.log(f"test/{name}", mean, batch_size=len(score.values), sync_dist=True)
        return predictions

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Predictions as they are scored: decoded greedily, if the task is autoregressive."""
        return answer(self, batch, self.spec)

    def _log_loss(self, name: str, batch: Batch, logger: bool | None) -> Tensor:
        predictions = call(self, batch)
        # The divisor is the same on every rank, and weighs each batch by its scored positions.
        weight = 1 if batch.divisor is None else round(float(batch.divisor) * self.trainer.world_size)
        self.log(name, self.loss(predictions, batch), batch_size=weight, sync_dist=True, logger=logger)
        return predictions

    def on_validation_batch_end(self, outputs: Any, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        task = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(task, Task):
            return
        if getattr(outputs, "shape", None) != (*batch.scored.shape, self.spec.output_size):
            with self.trainer.precision_plugin.forward_context():  # A user's validation_step may return anything.
                outputs = predict(self, batch)
        if batch_idx == 0 or self._validation_means is None:
            self._validation_means = Means(self.device, across_ranks=True)
        self._validation_means.add_scores("validation", MODEL, task, outputs, batch, self.measurements)

    def on_validation_epoch_end(self) -> None:
        means, self._validation_means = self._validation_means, None
        self.validation_rows = [] if means is None else means.rows()
        rows = self.validation_rows + (self._pool_rows() if self.validation_rows else [])
        at_last_x = {f"{row.evaluation}/{row.metric}": row.value for row in rows if row.metric != "loss"}
        self.log_dict(at_last_x, logger=False, sync_dist=True)

    def _pool_rows(self) -> list[Row]:
        """Every rank scores every example, since a sharded model needs all ranks in each pass."""
        task, means, precision = self.trainer.datamodule, Means(self.device), self.trainer.precision_plugin  # type: ignore[attr-defined]
        for batch in task.held_out("pool", task.validation_examples) if task.has_pool else ():
            with seeded(0), precision.forward_context():
                predictions = predict(self, batch := precision.convert_input(batch.to(self.device)))
            means.add_scores("pool", MODEL, task, predictions, batch, self.measurements)
        return means.rows()

    def on_validation_end(self) -> None:
        metrics = [row.metric for row in self.validation_rows]
        names = {"validation/loss", *(f"{split}/{metric}" for split in ("validation", "pool") for metric in metrics)}
        values = {name: float(value) for name, value in self.trainer.callback_metrics.items() if name in names}
        if not self.trainer.sanity_checking:
            log_at_step(self.trainer, values)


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
