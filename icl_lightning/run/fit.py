"""`fit`: check everything, plan, train, evaluate and draw."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from icl_lightning.config.allow import Allow
from icl_lightning.config.merge import Config
from icl_lightning.config.read import Overrides, pairs
from icl_lightning.core.checkpoints import load_weights, read_checkpoint
from icl_lightning.core.model import Model
from icl_lightning.core.stream import check_batch_splits
from icl_lightning.errors import RunFailed, UsageError
from icl_lightning.files import write_atomically
from icl_lightning.run.evaluations import check_unseen, dry_run_training
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.isolation import isolated
from icl_lightning.run.monitoring import RunLogger, final_metrics
from icl_lightning.run.processes import Job, run_jobs
from icl_lightning.run.ranks import starts_processes
from icl_lightning.run.recipe import Recipe, RecipeLike, load_recipe, portable
from icl_lightning.run.resume import Plan, plan_run
from icl_lightning.run.stored_run import Run, earlier_training, open_run, read_step, stored_recipe
from icl_lightning.run.trainer import build_trainer, check_averaging, should_compile
from icl_lightning.run.training import Training, carry_out, note_failure, train


def fit(
    recipe: RecipeLike | None = None,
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
    overrides = pairs(overrides)
    named, has_recipe = resume or out, recipe is not None
    with _noting_refusal(resume), ExitStack() as stack:
        resolved = _resolve(recipe, overrides, resume, allow)
        folder = RunFolder(named) if named else RunFolder.next_numbered(Path("runs"), resolved.source.name)
        folder.require_own()
        stack.enter_context(isolated())

        # Check everything, and write nothing.
        with resolved.source.naming_origins():
            task, trainer = resolved.task(), build_trainer(resolved, folder.path)
            model = resolved.model(task.spec)
            check_averaging(trainer)
            check_batch_splits(task.batch_size, trainer.world_size * trainer.accumulate_grad_batches)
            final_names = list(final_metrics(dry_run_training(resolved, task, model, trainer.strategy.root_device)))
            stamp, is_first_rank = folder.stamp(), trainer.is_global_zero
            plan = Plan("new")
            if named:
                plan = plan_run(folder, resolved, model, bool(resume), has_recipe, is_first_rank)
        if is_first_rank and plan.action == "finished":
            return open_run(folder, resolved)
        _start_weights(model, resolved, plan)
        check_unseen(resolved, task, model)
        delegates = is_first_rank and not relaunch and starts_processes(trainer)
        if delegates:
            resolved.require_portable()

        # Take the folder.
        if is_first_rank and not named:
            expected, folder = folder, RunFolder.create_numbered(Path("runs"), resolved.source.name)
            if folder.path != expected.path:  # Another process took that name during the checks.
                trainer, stamp = build_trainer(resolved, folder.path), folder.stamp()
        if delegates:
            _fit_in_command(resolved, folder, None if has_recipe else portable(overrides))
            return open_run(folder, resolved)

        # Train.
        if resolved.config["trainer"].get("logger") is not False:  # On every rank, so that all run the same passes.
            trainer.loggers = [RunLogger(folder, plan.step), *trainer.loggers]
        compiled = plan.trains and should_compile(resolved, model, task, trainer)
        training = Training(resolved, task, model, trainer, folder, plan, compiled)
        if not is_first_rank:
            if plan.trains:
                train(training)
            raise SystemExit(0)
        with folder.lock():
            if folder.stamp() != stamp:
                raise UsageError(f"Another process wrote {folder.path} just now. Try again.")
            carry_out(training, final_names)
            return open_run(folder, resolved)


def resolve_recipe(
    recipe: RecipeLike | None = None,
    overrides: Overrides | None = None,
    *,
    resume: Path | str | None = None,
    allow: Allow = (),
) -> Config:
    """The recipe that `fit` would run, with its types checked and every default filled in, as plain data."""
    resolved = _resolve(recipe, overrides, resume, allow)
    with resolved.source.naming_origins():
        resolved.trainer_arguments()
    return resolved.data


def _resolve(recipe: RecipeLike | None, overrides: Overrides | None, resume: Path | str | None, allow: Allow) -> Recipe:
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
    if plan.step is None:  # A run that has started goes on, even with a setting that does nothing.
        model.check_settings()
    if not (source := plan.checkpoint or recipe.config["init_from"]):
        return
    folder = RunFolder(source)
    if folder.path.is_dir():
        checkpoint = read_step(folder)
    else:
        checkpoint = read_checkpoint(folder.path)
        folder = RunFolder(folder.path.parent.parent)
    load_weights(model, checkpoint, trains=True)
    if "trained_on" not in checkpoint:  # Before format 3, only the run's recipe says what the weights have trained on.
        with suppress(UsageError):  # The checkpoint may be no run's, or the run may need a module that is not allowed.
            model.remember(earlier_training(stored_recipe(folder, allow=recipe.imports.names).task()))


def _fit_in_command(recipe: Recipe, folder: RunFolder, changes_on_resume: Overrides | None) -> None:
    """Train in an `icl fit` command, which Lightning can repeat for each rank without repeating the caller."""
    with TemporaryDirectory() as temporary:
        file = Path(temporary, "recipe.yaml")
        write_atomically(file, recipe.yaml())
        for module in recipe.imports.files.values():
            shutil.copy(module, temporary)
        source = str(file) if changes_on_resume is None else None  # A resume reads the run's own recipe.
        job = Job("", source, folder.path, changes_on_resume or (), recipe.imports.names)
        ((_, status),) = run_jobs([job], slots=[{}])
    if status:
        raise RunFailed(f"Training in {folder.path} ended with status {status}. Its message is above.", status)
    recipe.copies = folder.copies()


@contextmanager
def _noting_refusal(path: Path | str | None) -> Iterator[None]:
    """Record why a sweep's member was refused. Its folder is `waiting`; any other refused run writes nothing."""
    try:
        yield
    except Exception as error:
        with suppress(UsageError):
            if path and not (folder := RunFolder(path)).holds_run and folder.read_record().get("status") == "waiting":
                note_failure(folder, error)
        raise
