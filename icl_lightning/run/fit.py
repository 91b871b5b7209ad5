"""`fit`: check everything, train, evaluate, draw."""

import logging
import os
import shlex
import shutil
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from icl_lightning.core.checkpoints import load_weights, read_checkpoint
from icl_lightning.core.errors import AllRanksFailed, RunFailed, UsageError
from icl_lightning.core.files import write_atomically
from icl_lightning.core.hardware import is_out_of_memory
from icl_lightning.core.model import Model
from icl_lightning.core.task import Task, check_batch_splits
from icl_lightning.run.callbacks import Monitor, RunLogger, Saver, Tracker, final_metrics, stop_signals
from icl_lightning.run.config import Overrides, flatten, pairs
from icl_lightning.run.cost import Stopwatch, training_record
from icl_lightning.run.evaluate import check_spec, dry_run_training, score
from icl_lightning.run.folder import RunFolder, versions
from icl_lightning.run.parser import Allow, Imports
from icl_lightning.run.pretrained import locate
from icl_lightning.run.processes import Job, portable, run_jobs
from icl_lightning.run.ranks import ending_together, starts_processes
from icl_lightning.run.recipe import Recipe, as_settings, recipe_source, stored_recipe
from icl_lightning.run.results import save_results
from icl_lightning.run.stored import Run, is_false_start, open_run, read_step
from icl_lightning.run.trainer import Compiler, announce, build_trainer, compiler_works, repays_compiling

# These say where and how long a run trains, not what it is. A key stands for all that start with it.
_RUNTIME_KEYS = ("trainer.", "checkpoints.", "compile", "description", "cost", "expect")
_CLIPPING_KEYS = "trainer.gradient_clip"
# These change the experiment, but the weights can follow them.
_ADJUSTABLE_KEYS = ("data.", "model.optimizer.", "model.schedule", "evaluate.", _CLIPPING_KEYS)


class _Progress(NamedTuple):
    """The latest checkpoint's step, if there is one, and whether nothing is left to do."""

    step: int | None = None
    finished: bool = False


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
    overrides = pairs(overrides)
    resolved = _resolve(recipe, overrides, resume, allow)
    named = resume or out
    folder = RunFolder(named) if named else RunFolder.next_numbered(Path("runs"), resolved.source.name)
    folder.require_own()

    def check_folder(is_first_rank: bool) -> _Progress:
        try:
            if resume and folder.holds_run:
                return _check_resume(folder, resolved, model, repeats_recipe=recipe is not None)
            if is_first_rank:  # The others need the folder only to read a checkpoint.
                folder.require_unused("Continue it with --resume, or choose another folder.")
        except UsageError:
            if recipe is None or not is_false_start(folder):
                raise
        return _Progress()

    def make_trainer() -> Trainer:
        callbacks = [Tracker(resolved), Saver(resolved, folder, progress.step), Monitor(resolved, task, final_names)]
        return build_trainer(resolved, folder.path, [Stopwatch(), *callbacks], [RunLogger(folder, progress.step)])

    with isolated(), ExitStack() as stack:
        with resolved.source.naming_origins():
            task = resolved.task()
            model = resolved.model(task.spec)
            if not model.training:  # Such as the model of another run, given live.
                model.train()
            final_names = list(final_metrics(dry_run_training(resolved, task, model)))
            progress = check_folder(is_first_rank=False)
            trainer = make_trainer()
            check_batch_splits(task.batch_size, trainer.world_size * trainer.accumulate_grad_batches)
        if progress.step is None and (source := resolved.config["init_from"]):
            path = locate(source)
            initial = read_step(RunFolder(path), None) if path.is_dir() else read_checkpoint(path)
            load_weights(model, initial, trains=True)

        if not progress.finished and trainer.is_global_zero:
            if delegates := not relaunch and starts_processes(trainer):
                portable(resolved.config)
            if not named:
                expected, folder = folder, RunFolder.create_numbered(Path("runs"), resolved.source.name)
                if folder.path != expected.path:  # Another process took that name during the checks.
                    trainer = make_trainer()
            elif not (resume and folder.holds_run):
                check_folder(is_first_rank=True)
            if delegates:
                _fit_in_command(resolved, folder, portable(overrides) if recipe is None else None)
                resolved.copies = folder.copies()
                return open_run(folder, resolved)
            stack.enter_context(folder.lock())
            if recipe is not None and progress.step is None and is_false_start(folder):
                folder.remove_false_start()
            if check_folder(is_first_rank=True) != progress:
                raise UsageError(f"Another process wrote {folder.path} just now. Try again.")
        if not progress.finished:
            _complete(resolved, task, model, trainer, folder, progress.step)
        if not trainer.is_global_zero:
            raise SystemExit(0)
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
    source = recipe_source(recipe).override(as_settings(overrides))
    # A run that has started goes on with its own copies of the user's modules and files.
    started = [RunFolder(resume).path] if resume and RunFolder(resume).holds_run else []
    return Recipe(source, Imports(allow, [*started, *source.folders]), RunFolder(*started).copies() if started else {})


@contextmanager
def isolated() -> Iterator[None]:
    """Silence Lightning's notes on settings that a recipe makes on purpose, and undo its changes to the process."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")
        warnings.filterwarnings("ignore", message="GPU available but not used|The number of training batches")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.getsignal(number))
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(_restore, dict(os.environ), torch.get_num_threads(), torch.get_deterministic_debug_mode())
        yield


def _restore(environment: dict[str, str], threads: int, deterministic: int) -> None:
    for key in os.environ.keys() - environment.keys():
        del os.environ[key]
    os.environ.update({key: value for key, value in environment.items() if os.environ.get(key) != value})
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    torch.set_deterministic_debug_mode(deterministic)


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


def check_changes(folder: RunFolder, stored: Recipe, recipe: Recipe, repeats_recipe: bool) -> list[str]:
    """The keys in which `recipe` changes the stored experiment, if it may.

    With `repeats_recipe`, the user gave a whole recipe, as a requeued job does: it must be the same experiment.
    """
    before, after = flatten(stored.data), flatten(recipe.data)
    changed = [
        key
        for key in {**before, **after}
        if before.get(key) != after.get(key) and (key.startswith(_CLIPPING_KEYS) or not key.startswith(_RUNTIME_KEYS))
    ]
    for key in changed:
        change = f"{key} is {before.get(key)} there, and {after.get(key)} here"
        if repeats_recipe:
            raise UsageError(f"{folder.path} holds another experiment: {change}. Choose another folder.")
        if not key.startswith(_ADJUSTABLE_KEYS):
            raise UsageError(f"{folder.path} cannot continue with this change: {change}. Start a new run.")
    return changed


def _check_resume(folder: RunFolder, recipe: Recipe, model: Model, repeats_recipe: bool) -> _Progress:
    """Refuse to continue the run in `folder` under a recipe that it cannot follow. Nothing is written."""
    stored = recipe.stored_in(folder)
    changed = check_changes(folder, stored, recipe, repeats_recipe)
    check_spec(stored.task().spec, model.spec, "The task")

    latest = folder.latest_checkpoint()
    if latest is None:
        if folder.results.exists():
            raise UsageError(f"{folder.path} has results but no checkpoint to continue from.")
        return _Progress()
    checkpoint = read_checkpoint(latest)
    load_weights(model, checkpoint)
    step = checkpoint["global_step"]
    if recipe.max_steps < step:
        raise UsageError(f"{folder.path} is at step {step} already, past trainer.max_steps={recipe.max_steps}.")
    finished = folder.results.exists() and recipe.max_steps <= stored.max_steps
    if changed and (finished or step == recipe.max_steps):
        raise UsageError(
            f"{folder.path} has finished training, so {changed[0]} cannot change. "
            "Use icl eval, or raise trainer.max_steps."
        )
    return _Progress(step, finished)


def _complete(recipe: Recipe, task: Task, model: Model, trainer: Trainer, folder: RunFolder, step: int | None) -> None:
    """Train from the checkpoint at `step`, if there is one. Then the first rank evaluates."""
    device, compiled = trainer.strategy.root_device, recipe.config["compile"]
    if compiled == "auto":
        compiled = repays_compiling(model, task, recipe.max_steps, device)
    if compiled := compiled and compiler_works(device):
        trainer.callbacks.append(Compiler(task))  # type: ignore[attr-defined]
    if trainer.is_global_zero:
        _prepare_folder(folder, recipe, task, step, trainer, compiled)
        announce(trainer, recipe, compiled)
    logs = [logger for logger in trainer.loggers if isinstance(logger, RunLogger) and trainer.is_global_zero]
    try:
        if step != recipe.max_steps:
            _train(recipe, task, model, trainer, folder, resumes=step is not None)
        if trainer.is_global_zero:
            checkpoint = read_step(folder, None)  # From the file, so that the results are those of what was saved.
            rows = score(recipe, task.spec, checkpoint, device)
            for log in logs:
                log.log_metrics(final_metrics(rows), checkpoint["global_step"])
                log.save()
            folder.record_log_sizes()
            spare = recipe.model(task.spec)
            load_weights(spare, checkpoint)
            folder.update_record(**training_record(spare.to(device), task, checkpoint))
            save_results([({}, row) for row in rows], task.axis, folder)
    finally:
        for log in logs:
            with suppress(OSError):  # A full disk has been reported already.
                log.experiment.close()


def _prepare_folder(
    folder: RunFolder, recipe: Recipe, task: Task, step: int | None, trainer: Trainer, compiled: bool
) -> None:
    """Write what describes the run. The recipe comes last, since it marks the folder as a run."""
    for file in recipe.imports.files.values():
        copy = folder.path / file.name
        if not copy.exists():
            write_atomically(copy, [file.read_bytes()])
        elif copy.read_bytes() != file.read_bytes():
            raise UsageError(f"{folder.path} already holds another {file.name}. Choose another folder.")
    recipe.copies |= {path: folder.add_copy(Path(path).expanduser()) for path in recipe.files_to_copy()}
    if step is not None and folder.results.exists():
        _archive_results(folder, step, task)
    stretch = {
        "from_step": step or 0,
        "max_steps": recipe.max_steps,
        "device": trainer.strategy.root_device.type,
        "processes": trainer.world_size,
        "precision": trainer.precision,
        "compiled": compiled,
        "versions": versions(),
    }
    earlier = folder.read_record().get("training", []) if folder.holds_run else []
    inputs = {path: copy.name for path, copy in recipe.copies.items()}
    folder.write_record(task.axis, trained_to=task.trained_to, training=[*earlier, stretch], inputs=inputs)
    write_atomically(folder.recipe, recipe.yaml())


def _archive_results(folder: RunFolder, step: int, task: Task) -> None:
    """Before a finished run is extended: keep its weights and results, which must not pass for the new ones."""
    if folder.last_checkpoint.exists():
        write_atomically(folder.kept_checkpoint(step), [folder.last_checkpoint.read_bytes()])
    aside = RunFolder.create_numbered(folder.evaluations, f"step-{step}")
    aside.write_record(**folder.read_record())
    aside.update_record(step=step)
    write_atomically(aside.recipe, [folder.recipe.read_bytes()])
    if folder.figures.exists():
        folder.figures.rename(aside.figures)
    folder.results.rename(aside.results)


def _train(recipe: Recipe, task: Task, model: Model, trainer: Trainer, folder: RunFolder, resumes: bool) -> None:
    resume_line = f"Continue with: icl fit --resume {shlex.quote(str(folder.path))}"
    resume_line += "".join(f" --allow {module}" for module in recipe.imports.names)
    with ending_together(trainer):
        try:
            checkpoint = folder.latest_checkpoint() if resumes else None
            trainer.fit(model, datamodule=task, ckpt_path=checkpoint, weights_only=True)
        except SIGTERMException as error:  # The signal came before our handler was in place. Its status is 0.
            raise RunFailed(f"Stopped by SIGTERM. {resume_line}", 143) from error
        except RunFailed as error:
            if error.status > 128:
                error.args = (f"{error} {resume_line}",)
            raise
        except Exception as error:
            # Lightning's TensorBoard logger turns a failed write into a ValueError.
            if isinstance(cause := error.__cause__ if type(error) is ValueError else error, OSError):
                kept = "The last checkpoint is unchanged."
                raise RunFailed(f"Could not write in {folder.path}: {cause}. {kept}") from error
            if not is_out_of_memory(error):
                raise
            raise _out_of_memory(task, trainer, folder, resume_line) from error

        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]  # type: ignore[attr-defined]
        out_of_time = any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)
        # A callback such as EarlyStopping may end a run for good. Any other limit leaves it unfinished.
        if trainer.global_step < recipe.max_steps and (out_of_time or not trainer.should_stop):
            raise AllRanksFailed(f"A limit of the trainer stopped the run at step {trainer.global_step}. {resume_line}")


def _out_of_memory(task: Task, trainer: Trainer, folder: RunFolder, resume_line: str) -> RunFailed:
    """Note it in the record, so that the corrected command may replace a run that has saved nothing."""
    if trainer.is_global_zero:
        folder.update_record(out_of_memory=True)
    parts = trainer.accumulate_grad_batches
    flag = f"--trainer.accumulate_grad_batches={2 * parts}"
    advice = "Then repeat the command." if is_false_start(folder) else f"{resume_line} {flag}"
    return RunFailed(
        f"Out of memory at step {trainer.global_step}. Lower data.batch_size, now {task.batch_size}, or train the same "
        f"model on smaller parts of the batch, with {flag}. {advice}"
    )
