"""What a run adds to the model's own logs: settings, norms, speed, figures, tracked metrics and final results."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from torch.utils.tensorboard.summary import hparams
from tqdm import tqdm

from icl_lightning.config.merge import Config, flatten
from icl_lightning.core.evaluation import headlines
from icl_lightning.core.hardware import gathered
from icl_lightning.core.logged_module import Metrics, catch_up_averages, is_logging_step, log_at_step, validate
from icl_lightning.core.rows import MODEL, Row, Rows
from icl_lightning.core.stream import callbacks_of
from icl_lightning.core.task import Split, Task
from icl_lightning.errors import blaming
from icl_lightning.report.figures import draw_table, missing_glyphs_ignored
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import CheckpointSchedule, Recipe

# Skills can appear within the first hundred steps, long before the first validation.
_EARLY_STEPS = CheckpointSchedule(keep_per_decade=10)
_STEPS_BETWEEN_FIGURES = 500  # Drawing one takes longer than a validation.


class RunLogger(TensorBoardLogger):
    """A run's TensorBoard log. It stays open after training, for the final metrics."""

    def __init__(self, folder: RunFolder, saved_step: int | None) -> None:
        # TensorBoard forgets what a killed run logged after its last checkpoint.
        purge_step = 0 if saved_step is None else saved_step + 1
        super().__init__(folder.tensorboard, name="", version="", default_hp_metric=False, purge_step=purge_step)

    def save(self) -> None:
        self.experiment.flush()

    def finalize(self, status: str) -> None:
        pass


def final_metrics(rows: Sequence[Row]) -> Metrics:
    """The model's headlines, by their names in the logs."""
    return {f"final/{name}": value for name, value in headlines(row for row in rows if row.predictor == MODEL).items()}


@contextmanager
def open_logger(logger: Logger, recipe: Recipe, final_names: Sequence[str]) -> Iterator[None]:
    """Give a logger the run's settings, and afterwards tell it how the run ended."""
    settings = {
        key: value if isinstance(value, int | float) else str(value)
        for key, value in flatten(recipe.data).items()
        if key.startswith(("seed", "data", "model", "trainer"))
    }
    users_wandb_run = getattr(sys.modules.get("wandb"), "run", None)
    # A package may not be installed, or a login may be missing.
    with blaming(f"trainer.logger: {type(logger).__name__} cannot start", Exception):
        if isinstance(logger, TensorBoardLogger):  # `log_hyperparams` would add a made-up point to each curve.
            for summary in hparams(settings, dict.fromkeys([*final_names, "train/loss", "validation/loss"], 0)):
                logger.experiment.file_writer.add_summary(summary)
        else:
            logger.log_hyperparams(settings)
    status = "failed"
    try:
        yield
        status = "success"
    finally:
        logger.finalize(status)
        if isinstance(logger, RunLogger):
            with suppress(OSError):  # A full disk has been reported already.
                logger.experiment.close()
        elif isinstance(logger, WandbLogger) and users_wandb_run is None:
            logger.experiment.finish(exit_code=int(status == "failed"))  # Or the next logger would join this run.


class Monitor(Callback):
    """Logs the norms of the gradient and the weights, the speed, and the curriculum's stage."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.norms: Metrics = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.last_step, self.last_time = trainer.global_step, perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if is_logging_step(trainer, trainer.global_step + 1):
            weights = [weight for weight in pl_module.parameters() if weight.requires_grad]
            gradients = [weight.grad for weight in weights if weight.grad is not None]  # Before they are clipped.
            self.norms = {"train/gradient_norm": _norm(gradients), "train/weight_norm": _norm(weights)}

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        if step != self.last_step and is_logging_step(trainer):
            speed = (step - self.last_step) * self.task.batch_size / (perf_counter() - self.last_time)
            stage = {f"curriculum/{key}": value for key, value in self.task.stage(step - 1).items()}
            self.last_step, self.last_time = step, perf_counter()
            log_at_step(trainer, {"train/examples_per_second": speed, **self.norms, **stage})


@torch.no_grad()
def _norm(tensors: Sequence[torch.Tensor]) -> float:
    """The Euclidean norm of all the values. Of sharded tensors, every rank must ask for it."""
    return float(gathered(torch.nn.utils.get_total_norm(tensors)))


class Plotter(Callback):
    """Draws each validation metric along the task's axis, beside the solvers, in TensorBoard."""

    def __init__(self, recipe: Recipe, task: Task, step: int) -> None:
        self.task, self.solvers, self.drawn_at = task, recipe.solvers("standard"), step
        self.solver_rows: list[Row] = []  # The validation set is fixed, so they are scored once.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step >= self.drawn_at + _STEPS_BETWEEN_FIGURES:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        step, rows = trainer.global_step, pl_module.validation_rows
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if not (boards and rows and trainer.is_global_zero and step > self.drawn_at):
            return
        self.drawn_at = step
        self.solver_rows = self.solver_rows or validate(self.task.for_model(pl_module), self.solvers, "validation")
        table = Rows(rows + self.solver_rows).table().assign(evaluation=f"step {step}")
        for metric in dict.fromkeys(row.metric for row in rows):
            figure = draw_table(table[table.metric == metric], self.task.axis)
            with missing_glyphs_ignored():
                for board in boards:
                    board.experiment.add_figure(f"curves/{metric}", figure, step, close=False)


def tracked_split(evaluation: Config) -> Split:
    """Tracking never looks at the test examples."""
    return "pool" if evaluation["split"] == "pool" else "validation"


class Tracker(Callback):
    """Logs the headline as `tracked/EVALUATION/METRIC`: at ten steps a decade, at each validation, and at the end."""

    def __init__(self, recipe: Recipe, step: int) -> None:
        self.done, self.tracked = step, []
        for name, evaluation in recipe.evaluations.items():
            if evaluation["track"]:
                rule = recipe.model(recipe.task().spec, evaluation["model"]).halting if evaluation["model"] else None
                self.tracked.append((f"tracked/{name}", evaluation, recipe.task(evaluation["data"]), rule))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if _EARLY_STEPS.keeps(trainer.global_step) or trainer.global_step == trainer.max_steps:
            self.on_validation_end(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == self.done:
            return
        self.done = trainer.global_step
        for name, evaluation, task, rule in self.tracked:
            # Every rank scores every example, since a sharded model needs all ranks in each pass.
            with _as_evaluated(trainer, pl_module, rule):
                rows = validate(task, {MODEL: pl_module}, name, tracked_split(evaluation))
            log_at_step(trainer, headlines(row for row in rows if row.metric in evaluation["track"]))


@contextmanager
def _as_evaluated(trainer: Trainer, model: Any, rule: object | None) -> Iterator[None]:
    """The model in training, uncompiled, with an evaluation's halting rule and any averaged weights."""
    catch_up_averages(trainer)
    with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        if rule is not None:
            stack.callback(setattr, model, "halting", model.halting)
            model.halting = rule
        for averaging in callbacks_of(trainer, WeightAveraging):
            averaging.on_validation_epoch_start(trainer, model)
            stack.callback(averaging.on_validation_epoch_end, trainer, model)
        yield


class StepProgress(Callback):
    """A bar of optimiser steps in a terminal. In a log file, a line for each tenth of the run.

    Lightning's own bars count parts of batches in an epoch, and fill a log file with every frame or with none.
    """

    def __init__(self) -> None:
        self.bar = tqdm(disable=True)  # A run may fail before it trains.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
        self.bar = tqdm(desc="Training", initial=self.step, total=trainer.max_steps, unit="step", disable=None)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step, total = trainer.global_step, trainer.max_steps
        loss = trainer.progress_bar_metrics.get("train/loss")
        note = "" if loss is None else f"loss {loss:.4g}"
        self.bar.set_postfix_str(note, refresh=False)
        self.bar.update(step - self.step)
        if self.bar.disable and 10 * step // total > 10 * self.step // total:
            print(f"step {step}/{total} {note}", file=sys.stderr)
        self.step = step

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    on_exception = on_train_end
