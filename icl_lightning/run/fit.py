"""`fit`: check everything, plan, train, evaluate and draw."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from icl_lightning.config.allow import Allow
from icl_lightning.config.read import Overrides, pairs
from icl_lightning.core.checkpoints import load_weights, read_checkpoint
from icl_lightning.core.hardware import is_out_of_memory
from icl_lightning.core.model import Model
from icl_lightning.core.stream import check_batch_splits
from icl_lightning.core.task import Task
from icl_lightning.errors import Diverged, Leak, RunFailed, UsageError, root_cause
from icl_lightning.files import write_atomically
from icl_lightning.run.callbacks import (
    EarlyEnd,
    Saver,
    Seeder,
    StepCounter,
    Stopped,
    Stopper,
    TimeLimit,
    check_averaging,
)
from icl_lightning.run.cost import Stopwatch, training_record
from icl_lightning.run.evaluations import check_unseen, dry_run_training, score
from icl_lightning.run.folder import RunFolder, State, versions
from icl_lightning.run.isolation import isolated
from icl_lightning.run.monitoring import Monitor, Plotter, RunLogger, StepProgress, Tracker, final_metrics, open_logger
from icl_lightning.run.processes import Job, run_jobs
from icl_lightning.run.provenance import behaviour, keep_modules, origin
from icl_lightning.run.ranks import ending_together, starts_processes
from icl_lightning.run.recipe import Recipe, load_recipe, portable
from icl_lightning.run.results import save_results
from icl_lightning.run.resume import Plan, plan_run, saved_no_step
from icl_lightning.run.stored_run import Run, earlier_training, final_step, open_run, read_step, stored_recipe
from icl_lightning.run.trainer import Compiler, announce, build_trainer, should_compile


def fit(
    recipe: str | Path | Mapping[str, Any] | None = None,
    overrides: Overrides | None = None,
    *,
    out: Path | str | None = None,
    resume: Path | str | None = None,
    allow: Allow = (),
    relaunch: bool = False,
) -> Run:
    """Train, evaluate and draw, and return the finished run.

    Args:
        recipe: A shipped recipe's name, a file, or a recipe's keys and values. With `resume`, it can be left out.
        overrides: Dotted keys and their values, such as `{"model.layers": 2}`. A value may be a class or an object.
        out: A new run folder. By default, under runs/.
        resume: A run to continue. With `recipe`, it is started if need be.
        allow: Modules that the recipe may import, and classes that it may name.
        relaunch: On several devices, start the other ranks by running this whole program again, as Lightning does.
            They exit when training ends. Otherwise the ranks are `icl fit` commands, which cannot see live objects.
    """
    if out and resume:
        raise UsageError("Give --out or --resume, not both. With --recipe, --resume DIR starts a run or continues it.")
    overrides, named, whole_recipe = pairs(overrides), resume or out, recipe is not None
    with _noting_refusal(resume), ExitStack() as stack:
        resolved = _resolve(recipe, overrides, resume, allow)
        folder = RunFolder(named) if named else RunFolder.next_numbered(Path("runs"), resolved.source.name)
        folder.require_own()
        stack.enter_context(isolated())
        with resolved.source.naming_origins():
            task, trainer = resolved.task(), build_trainer(resolved, folder.path)
            model = resolved.model(task.spec)
            check_averaging(trainer)
            check_batch_splits(task.batch_size, trainer.world_size * trainer.accumulate_grad_batches)
            final_names = list(final_metrics(dry_run_training(resolved, task, model, trainer.strategy.root_device)))
            stamp, first = folder.stamp(), trainer.is_global_zero
            options = {"resumes": bool(resume), "whole_recipe": whole_recipe, "first_rank": first}
            plan = plan_run(folder, resolved, model, **options) if named else Plan("new")
        if first and plan.action == "finished":
            return open_run(folder, resolved)
        if plan.step is None:
            model.check_settings()
        _start_weights(model, resolved, plan)
        check_unseen(resolved, task, model)
        if delegates := first and not relaunch and starts_processes(trainer):
            resolved.require_portable()
        if first and not named:
            expected, folder = folder, RunFolder.create_numbered(Path("runs"), resolved.source.name)
            if folder.path != expected.path:  # Another process took that name during the checks.
                trainer, stamp = build_trainer(resolved, folder.path), folder.stamp()
        if resolved.config["trainer"].get("logger") is not False:  # On every rank, so that all run the same passes.
            trainer.loggers = [RunLogger(folder, plan.step), *trainer.loggers]

        if not first:  # The other ranks only train.
            if plan.trains:
                _train(resolved, task, model, trainer, folder, plan, should_compile(resolved, model, task, trainer))
            raise SystemExit(0)
        if delegates:
            _fit_in_command(resolved, folder, None if whole_recipe else portable(overrides))
        else:
            stack.enter_context(folder.lock())
            if folder.stamp() != stamp:
                raise UsageError(f"Another process wrote {folder.path} just now. Try again.")
            _carry_out(resolved, task, model, trainer, folder, plan, final_names)
        return open_run(folder, resolved)


def resolve_recipe(
    recipe: str | Path | Mapping[str, Any] | None = None,
    overrides: Overrides | None = None,
    *,
    resume: Path | str | None = None,
    allow: Allow = (),
) -> dict[str, Any]:
    """The recipe that `fit` would run, with its types checked and every default filled in, as plain data."""
    resolved = _resolve(recipe, overrides, resume, allow)
    with resolved.source.naming_origins():
        resolved.trainer_arguments()
    return resolved.data


def _resolve(
    recipe: str | Path | Mapping[str, Any] | None, overrides: Overrides | None, resume: Path | str | None, allow: Allow
) -> Recipe:
    if recipe is None:
        if resume is None:
            raise UsageError("Give --recipe NAME to start a run, or --resume DIR to continue one. See: icl recipes")
        return stored_recipe(RunFolder(resume), overrides, allow)
    if not (resume and (folder := RunFolder(resume)).holds_run):
        return load_recipe(recipe, overrides, allow)
    # A run that has started goes on with its own copies of the user's modules and files.
    resolved = load_recipe(recipe, overrides, allow, folders=[folder.path])
    resolved.copies = folder.copies()
    return resolved


def _start_weights(model: Model, recipe: Recipe, plan: Plan) -> None:
    """Load the weights that training goes on from, if any, with what they have trained on."""
    if not (source := plan.checkpoint or recipe.config["init_from"]):
        return
    start = RunFolder(source)
    checkpoint = read_step(start) if start.path.is_dir() else read_checkpoint(start.path)
    load_weights(model, checkpoint, trains=True)
    if "trained_on" not in checkpoint:
        folder = start if start.path.is_dir() else RunFolder(start.path.parent.parent)
        with suppress(UsageError):  # It may be no run's, or need a module that this run does not allow.
            model.remember(earlier_training(stored_recipe(folder, allow=recipe.imports.names).task()))


def _fit_in_command(recipe: Recipe, folder: RunFolder, changes_on_resume: Overrides | None) -> None:
    """Train in an `icl fit` command, which Lightning can repeat for each rank without repeating the caller."""
    with TemporaryDirectory() as temporary:
        file = Path(temporary, "recipe.yaml")
        write_atomically(file, recipe.yaml())
        for module in recipe.imports.files.values():
            shutil.copy(module, temporary)
        source = str(file) if changes_on_resume is None else None
        job = Job("", source, folder.path, changes_on_resume or (), recipe.imports.names)
        ((_, status),) = run_jobs([job], slots=[{}])
    if status:
        raise RunFailed(f"Training in {folder.path} ended with status {status}. Its message is above.", status)
    recipe.copies = folder.copies()


def _carry_out(
    recipe: Recipe,
    task: Task,
    model: Model,
    trainer: Trainer,
    folder: RunFolder,
    plan: Plan,
    final_names: Sequence[str],
) -> None:
    """The first rank's work, in a folder that it has locked."""
    compiled = plan.trains and should_compile(recipe, model, task, trainer)
    _prepare_folder(recipe, task, trainer, folder, plan, compiled)
    announce(trainer, recipe, compiled)
    try:
        with ExitStack() as stack:
            for logger in reversed(trainer.loggers):  # W&B can follow TensorBoard only if it starts first.
                stack.enter_context(open_logger(logger, recipe, final_names))
            if plan.trains:
                _train(recipe, task, model, trainer, folder, plan, compiled)
            _finish(recipe, task, trainer, folder)
    except BaseException as error:
        _note_failure(folder, error)
        if isinstance(error, Stopped):
            error.args = (f"{error} {_resume_line(recipe, folder)}",)
        raise


def _prepare_folder(
    recipe: Recipe, task: Task, trainer: Trainer, folder: RunFolder, plan: Plan, compiled: bool
) -> None:
    """Write what describes the run. The recipe comes last, since it marks the folder as a run."""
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
    training = [*(folder.read_record().get("training", []) if folder.holds_run else []), stretch]
    inputs = {path: copy.name for path, copy in recipe.copies.items()}
    folder.write_record(task.axis, status="running", trained_to=task.trained_to, training=training, inputs=inputs)
    write_atomically(folder.recipe, recipe.yaml())


def _train(
    recipe: Recipe, task: Task, model: Model, trainer: Trainer, folder: RunFolder, plan: Plan, compiled: bool
) -> None:
    step, saver = plan.step or 0, Saver(recipe, folder, plan.step)
    stopper = Stopper(saver)
    # A step is logged before it is saved, and saved before a user's callback starts the next.
    first: list[Callback] = [StepCounter(), Stopwatch(), Monitor(task), Plotter(recipe, task, step), EarlyEnd()]
    first += [saver, stopper, Seeder(recipe.seed), *([Compiler(task)] if compiled else [])]
    wants_bar = recipe.config["trainer"].get("enable_progress_bar") is not False and not trainer.progress_bar_callback
    first += [StepProgress(step, recipe.max_steps)] if wants_bar and trainer.is_global_zero else []
    last = [Tracker(recipe, step), TimeLimit(stopper)]  # These read what the user's callbacks have done in a step.
    trainer.callbacks = [*first, *trainer.callbacks, *last]  # type: ignore[attr-defined]
    if not model.training:  # Such as the model of another run, given live.
        model.train()
    with ending_together(trainer):
        try:
            trainer.fit(model, datamodule=task, ckpt_path=plan.checkpoint, weights_only=True)
        except SIGTERMException as error:  # The signal came before our handler was in place. Its status is 0.
            raise Stopped("Stopped by SIGTERM.", 143) from error
        except MisconfigurationException as error:
            raise UsageError(f"trainer: {error}") from error
        except Exception as error:
            # Lightning's TensorBoard logger turns a failed write into a ValueError.
            if isinstance(cause := error.__cause__ if type(error) is ValueError else error, OSError):
                kept = "The last checkpoint is unchanged."
                raise RunFailed(f"Could not write in {folder.path}: {cause}. {kept}") from error
            if is_out_of_memory(error):
                raise _out_of_memory(recipe, task, trainer, folder) from error
            raise
        if trainer.global_step < recipe.max_steps and not trainer.should_stop:
            raise Stopped(f"A limit of the trainer stopped the run at step {trainer.global_step}.")


def _finish(recipe: Recipe, task: Task, trainer: Trainer, folder: RunFolder) -> None:
    """Evaluate the checkpoint, and not the model in memory, so that the results are those of what was saved."""
    checkpoint, device = read_step(folder), trainer.strategy.root_device
    rows = score(recipe, task.spec, lambda step: checkpoint if step is None else read_step(folder, step), device)
    step = checkpoint["global_step"]
    for logger in trainer.loggers:
        logger.log_metrics(final_metrics(rows), step)
        logger.save()
    folder.record_log_sizes()
    spare = recipe.model(task.spec)
    load_weights(spare, checkpoint)
    folder.update_record(behaviour=behaviour(recipe, task, spare))
    folder.update_record(step=step, **training_record(spare.to(device), task, checkpoint))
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


@contextmanager
def _noting_refusal(path: Path | str | None) -> Iterator[None]:
    """A run that is refused writes nothing, unless a sweep has left a status in its folder for it to fill in."""
    try:
        yield
    except Exception as error:
        with suppress(UsageError):
            if path and not (folder := RunFolder(path)).holds_run and folder.read_record().get("status") == "waiting":
                _note_failure(folder, error)
        raise


def _note_failure(folder: RunFolder, error: BaseException) -> None:
    kinds: dict[Any, State] = {Stopped | KeyboardInterrupt: "stopped", Diverged: "diverged", Leak: "leaks"}
    other = "out of memory" if is_out_of_memory(error.__cause__ or error) else "failed"
    state = next((state for kind, state in kinds.items() if isinstance(error, kind)), other)
    with suppress(RunFailed, UsageError):  # The disk may be full, and the first error is the one to report.
        folder.update_record(status=state, reason=str(error) if isinstance(error, RunFailed) else root_cause(error))
