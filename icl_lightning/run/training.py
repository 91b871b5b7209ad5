"""Carrying out a plan for a run's folder: record the start, train, evaluate, and record how it ended."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lightning import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from icl_lightning.core.checkpoints import load_weights
from icl_lightning.core.hardware import fast_float32, is_out_of_memory
from icl_lightning.core.model import Model
from icl_lightning.core.task import Task
from icl_lightning.errors import Diverged, Leak, RunFailed, UsageError, root_cause
from icl_lightning.files import write_atomically
from icl_lightning.run.callbacks import EarlyEnd, Saver, Seeder, StepCounter, Stopped, TimeLimit
from icl_lightning.run.cost import Stopwatch, training_record
from icl_lightning.run.evaluations import score
from icl_lightning.run.folder import RunFolder, versions
from icl_lightning.run.monitoring import Monitor, Plotter, StepProgress, Tracker, final_metrics, open_logger
from icl_lightning.run.provenance import behaviour, keep_modules, origin
from icl_lightning.run.ranks import ending_together
from icl_lightning.run.recipe import Recipe
from icl_lightning.run.results import save_results
from icl_lightning.run.resume import Plan, saved_no_step
from icl_lightning.run.stored_run import final_step, read_step
from icl_lightning.run.trainer import Compiler, announce

_STATES = {Stopped: "stopped", KeyboardInterrupt: "stopped", Diverged: "diverged", Leak: "leaks"}


class Training(NamedTuple):
    """A run that has passed its checks."""

    recipe: Recipe
    task: Task
    model: Model
    trainer: Trainer
    folder: RunFolder
    plan: Plan
    compiled: bool


def carry_out(training: Training, final_names: Sequence[str]) -> None:
    """The first rank's work, in a folder that it has locked. `final_names` are the results that loggers will get."""
    recipe, _, _, trainer, folder, plan, compiled = training
    _record_start(training)
    announce(trainer, recipe, compiled)
    try:
        with ExitStack() as stack:
            for logger in reversed(trainer.loggers):  # W&B can follow TensorBoard only if it starts first.
                stack.enter_context(open_logger(logger, recipe, final_names))
            if plan.trains:
                train(training)
            _finish(recipe, training.task, trainer, folder)
    except BaseException as error:
        note_failure(folder, error)
        if isinstance(error, Stopped):
            error.args = (f"{error} {_resume_line(recipe, folder)}",)
        raise


def _record_start(training: Training) -> None:
    """Write what describes the run. The recipe comes last, since it marks the folder as a run."""
    recipe, task, _, trainer, folder, plan, compiled = training
    if plan.action == "replace":
        folder.remove_false_start()
    keep_modules(folder, recipe)
    recipe.copies |= {path: folder.add_copy(Path(path).expanduser()) for path in recipe.files_to_copy()}
    if (ended_at := final_step(folder)) is not None:
        folder.archive_results(ended_at, with_weights=ended_at == plan.step)
    stretch = {
        "from_step": plan.step or 0,
        "max_steps": recipe.max_steps,
        "device": trainer.strategy.root_device.type,
        "processes": trainer.world_size,
        "precision": trainer.precision,
        "compiled": compiled,
        "versions": versions(),
        **origin(),
    }
    earlier = folder.read_record().get("training", []) if folder.holds_run else []
    folder.write_record(
        task.axis,
        status="running",
        trained_to=task.trained_to,
        training=[*earlier, stretch],
        inputs={path: copy.name for path, copy in recipe.copies.items()},
    )
    write_atomically(folder.recipe, recipe.yaml())


def train(training: Training) -> None:
    """What every rank does."""
    recipe, task, model, trainer, folder, plan, compiled = training
    step, saver = plan.step or 0, Saver(recipe, folder, plan.step)
    # A step is logged before it is saved, and saved before a user's callback starts the next.
    first = [StepCounter(), Stopwatch(), Monitor(task), Plotter(recipe, task, step), EarlyEnd(), saver]
    first.append(Seeder(recipe.seed))
    if compiled:
        first.append(Compiler(task))
    wants_bar = recipe.config["trainer"].get("enable_progress_bar") is not False
    if wants_bar and trainer.is_global_zero and not trainer.progress_bar_callback:
        first.append(StepProgress())
    last = [Tracker(recipe, step), TimeLimit(saver)]  # These read what the user's callbacks have done in a step.
    trainer.callbacks = first + trainer.callbacks + last  # type: ignore[attr-defined]

    if not model.training:  # Such as the model of another run, given live.
        model.train()
    with ending_together(trainer), fast_float32():
        try:
            trainer.fit(model, datamodule=task, ckpt_path=plan.checkpoint, weights_only=True)
        except SIGTERMException as error:  # The signal came before our handler was in place. Its status is 0.
            raise Stopped("Stopped by SIGTERM.", 143) from error
        except MisconfigurationException as error:
            raise UsageError(f"trainer: {error}") from error
        except Exception as error:
            # Lightning's TensorBoard logger turns a failed write into a ValueError.
            cause = error.__cause__ if type(error) is ValueError else error
            if isinstance(cause, OSError):
                raise RunFailed(
                    f"Could not write in {folder.path}: {cause}. The last checkpoint is unchanged."
                ) from error
            if is_out_of_memory(error):
                raise _out_of_memory(recipe, task, trainer, folder) from error
            raise
        if trainer.global_step < recipe.max_steps and not trainer.should_stop:
            raise Stopped(f"A limit of the trainer stopped the run at step {trainer.global_step}.")


def _finish(recipe: Recipe, task: Task, trainer: Trainer, folder: RunFolder) -> None:
    """Evaluate the checkpoint, and not the model in memory, so that the results are those of what was saved."""
    checkpoint, device = read_step(folder), trainer.strategy.root_device
    rows = score(recipe, task.spec, checkpoint, partial(read_step, folder), device)
    step = checkpoint["global_step"]
    for logger in trainer.loggers:
        logger.log_metrics(final_metrics(rows), step)
        logger.save()
    folder.record_log_sizes()
    spare = recipe.model(task.spec)
    load_weights(spare, checkpoint)
    folder.update_record(
        behaviour=behaviour(recipe, task, spare),
        step=step,
        **training_record(spare.to(device), task, checkpoint),
    )
    save_results(rows, task.axis, folder)
    reason = f"A callback ended training at step {step}." if step < recipe.max_steps else ""
    folder.update_record(status="finished", reason=reason)


def _resume_line(recipe: Recipe, folder: RunFolder) -> str:
    allowed = "".join(f" --allow {module}" for module in recipe.imports.names)
    return f"Continue with: icl fit --resume {shlex.quote(str(folder.path))}{allowed}"


def _out_of_memory(recipe: Recipe, task: Task, trainer: Trainer, folder: RunFolder) -> RunFailed:
    flag = f"--trainer.accumulate_grad_batches={2 * trainer.accumulate_grad_batches}"
    advice = "Then repeat the command." if saved_no_step(folder) else f"{_resume_line(recipe, folder)} {flag}"
    return RunFailed(
        f"Out of memory at step {trainer.global_step}. Lower data.batch_size, now {task.batch_size}, or train the same "
        f"model on smaller parts of the batch, with {flag}. {advice}"
    )


def note_failure(folder: RunFolder, error: BaseException) -> None:
    """Record how a run has ended."""
    otherwise = "out of memory" if is_out_of_memory(error.__cause__ or error) else "failed"
    state = _STATES.get(type(error), otherwise)
    with suppress(RunFailed, UsageError):  # The disk may be full, and the first error is the one to report.
        folder.update_record(status=state, reason=str(error) if isinstance(error, RunFailed) else root_cause(error))
