"""What `fit` has to do in a folder: start a run, resume one, or nothing. Planning writes nothing."""

from pathlib import Path
from typing import Literal, NamedTuple

from icl_lightning.core.checkpoints import read_checkpoint
from icl_lightning.core.model import Model
from icl_lightning.errors import UsageError
from icl_lightning.run.changes import changed_settings, changes_experiment
from icl_lightning.run.evaluations import check_spec
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import Recipe
from icl_lightning.run.stored_run import final_step


class Plan(NamedTuple):
    """A run that resumes has a checkpoint and its step. If it no longer `trains`, only the evaluation is left."""

    action: Literal["new", "replace", "resume", "finished"]
    checkpoint: Path | None = None
    step: int | None = None
    trains: bool = True


def plan_run(
    folder: RunFolder, recipe: Recipe, model: Model, resumes: bool, whole_recipe: bool, first_rank: bool
) -> Plan:
    """Refuse a folder that the run cannot use. `whole_recipe` says that the user gave one, and not only overrides."""
    if whole_recipe and is_false_start(folder):
        return Plan("replace")
    if resumes and folder.holds_run:
        return _plan_resume(folder, recipe, model, whole_recipe)
    if first_rank:  # The other ranks may find the first one's files.
        folder.require_unused("Continue it with --resume, or choose another folder.")
    return Plan("new")


def _plan_resume(folder: RunFolder, recipe: Recipe, model: Model, whole_recipe: bool) -> Plan:
    stored = recipe.reread(folder.recipe, folder.copies())
    changed = list(filter(changes_experiment, changed_settings(folder, stored, recipe, whole_recipe)))
    check_spec(stored.task().spec, model.spec, "The task")
    if (latest := folder.latest_checkpoint()) is None:
        if folder.results.exists():
            raise UsageError(f"{folder.path} has results but no checkpoint. To train it again, move results.csv away.")
        return Plan("new")

    checkpoint = read_checkpoint(latest)
    step = checkpoint["global_step"]
    is_longer = recipe.max_steps > stored.max_steps
    if recipe.max_steps < step:
        raise UsageError(f"{folder.path} is at step {step} already, past trainer.max_steps={recipe.max_steps}.")
    ended_early = checkpoint.get("stop_at") == step
    if ended_early and is_longer:
        raise UsageError(f"A callback ended {folder.path} at step {step}. To train on, start a run with --init_from.")
    finished = final_step(folder) == step and not is_longer
    trains = not (finished or ended_early or step == recipe.max_steps)
    if changed and not trains:
        raise UsageError(
            f"{folder.path} has finished training, so {changed[0]} cannot change. "
            "Use icl eval, or raise trainer.max_steps."
        )
    return Plan("finished" if finished else "resume", latest, step, trains)


def is_false_start(folder: RunFolder) -> bool:
    """Whether a run has saved no step, and ran out of memory or logged nothing. A new run may take its place."""
    return saved_no_step(folder) and (folder.state() == "out of memory" or not folder.scalars())


def saved_no_step(folder: RunFolder) -> bool:
    """Whether the folder holds a run with no results, and with no weights but perhaps its first."""
    if not folder.holds_run or any(path.exists() for path in (folder.results, folder.figures, folder.evaluations)):
        return False
    saved, of_step_0 = set(folder.checkpoints.glob("*")), {folder.last_checkpoint, folder.kept_checkpoint(0)}
    return not saved or (saved == of_step_0 and read_checkpoint(folder.last_checkpoint)["global_step"] == 0)
