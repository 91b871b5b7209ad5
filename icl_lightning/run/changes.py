"""Has this run changed? The one comparison of a stored run with a recipe, for resuming it and for reusing it."""

from importlib.metadata import version

from icl_lightning.config.merge import flatten
from icl_lightning.errors import UsageError
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import Recipe

# Three groups of settings. An entry stands for every key that starts with it.
# The harmless ones cannot change a result.
_HARMLESS = (
    "checkpoints.",
    "description",
    "cost",
    "expect",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.log_every_n_steps",
    "trainer.logger",
    "trainer.profiler",
    "trainer.max_time",
)
# The conditions can change a result, but they say where and how long a run trains, and not what the experiment is.
_CONDITIONS = ("trainer.", "compile")
_CLIPPING = "trainer.gradient_clip"
# The adjustable ones change the experiment, but the weights can follow them.
_ADJUSTABLE = ("data.", "model.optimizer.", "model.schedule", "evaluate.", _CLIPPING)


def changes_experiment(key: str) -> bool:
    return key.startswith(_CLIPPING) or not key.startswith(_CONDITIONS)


def changed_settings(folder: RunFolder, stored: Recipe, recipe: Recipe, repeats_recipe: bool) -> dict[str, str]:
    """The settings in which `recipe` could give other results than the stored one, each with a phrase that says how.

    A change that the weights cannot follow is refused. With `repeats_recipe`, the user gave a whole recipe, as a
    requeued job or a sweep does, and then it must be the same experiment.
    """
    before, after = flatten(stored.data), flatten(recipe.data)
    changed = {
        key: f"{key} is {before.get(key)} there, and {after.get(key)} here"
        for key in before | after
        if before.get(key) != after.get(key) and not key.startswith(_HARMLESS)
    }
    for key in filter(changes_experiment, changed):
        if repeats_recipe:
            raise UsageError(f"{folder.path} holds another experiment: {changed[key]}. Choose another folder.")
        if not key.startswith(_ADJUSTABLE):
            raise UsageError(f"{folder.path} cannot continue with this change: {changed[key]}. Start a new run.")
    return changed


def changed_history(folder: RunFolder) -> str | None:
    """Why a run is not what its own recipe would give today, if it is not."""
    stretches = folder.read_record()["training"]
    if len({(stretch["max_steps"], stretch["precision"]) for stretch in stretches}) > 1:
        return "it was continued with other steps or in another precision"
    if any(stretch["versions"]["icl-lightning"] != version("icl-lightning") for stretch in stretches):
        return "another release of icl-lightning trained it"
    return None


def changed_condition(folder: RunFolder, recipe: Recipe, precision: str) -> str | None:
    """Why a fresh run of the same experiment, in this precision, could differ from the stored one, if it could."""
    changed = changed_settings(folder, recipe.reread(folder.recipe), recipe, repeats_recipe=True)
    # A precision has several spellings, and a recipe may leave it to the machine. What counts is the one that ran.
    was_asked = changed.pop("trainer.precision", None)
    ran_in = folder.read_record()["training"][-1]["precision"]
    if ran_in == precision:
        return next(iter(changed.values()), None)
    if was_asked or "precision" in recipe.data["trainer"]:
        return f"it ran in {ran_in}, and not in {precision}"
    raise UsageError(
        f"{folder.path} ran in {ran_in}, but this machine would choose {precision}. "
        f"To keep that run, add --trainer.precision={ran_in}."
    )
