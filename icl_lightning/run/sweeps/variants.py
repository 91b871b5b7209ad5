"""The variants of a comparison: how they are named, what they may set, and how long each trains."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from icl_lightning.config.allow import Allow, is_import_path
from icl_lightning.config.merge import arguments_of, as_list, flatten, merge
from icl_lightning.config.read import Config, Overrides
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.nn.mixers import MixerName, as_mixer
from icl_lightning.run.cost import training_flops
from icl_lightning.run.recipe import Recipe, load_recipe, portable
from icl_lightning.run.sweeps.grids import as_labels

Variants = Sequence[str | Path] | Mapping[str, Overrides] | str
_MIXERS = get_args(MixerName)
# Beside the task's format, a variant may set only keys that start with one of these.
_VARIANT_KEYS = ("model", "compile", "description", "trainer.gradient_clip", "trainer.precision")


def named_variants(variants: Variants, of_suite: dict[str, Config]) -> dict[str, Config]:
    """Each variant's settings by its name. A suite's come first, unless some of them are named."""
    if isinstance(variants, Mapping):
        given = list(variants.items())
    else:
        given = [_variant(text, of_suite) for text in as_list(variants)]
    if of_suite.keys().isdisjoint(dict(given)):
        given = [*of_suite.items(), *given]
    if not given:
        raise UsageError(
            f"Name a variant to compare: {', '.join(_MIXERS)}, an import path or a YAML file. Or a --suite."
        )
    named: dict[str, Config] = {}
    for name, settings in given:
        if str(name) in named:
            raise UsageError(f"Two variants are named '{name}'. Rename one.")
        own: Config = {}
        for key, value in portable(settings):
            own = merge(own, {key: value})
        if (mixer := flatten(own).get("model.mixer")) in _MIXERS and "heads" not in as_mixer(str(mixer)).supports:
            own = merge({"model": {"heads": 1}}, own)  # It would refuse the recipe's heads.
        named[str(name)] = own
    return named


def check_fairness(named: Mapping[str, Config], task: Task) -> None:
    """Refuse a variant that would get other problems, steps or tests than the rest."""
    formats = [f"data.{argument}" for argument in task.format_arguments]
    for name, own in named.items():
        for key in flatten(own):
            if not key.startswith(_VARIANT_KEYS) and key not in formats:
                raise UsageError(
                    f"The variant {name} sets '{key}'. All variants get the same examples and steps, so a variant "
                    f"holds keys under `model`, or {', '.join(formats)}. To change it for all, use --{key}=VALUE."
                )


def with_arguments(own: Config, recipe: Recipe, changes: Overrides) -> Config:
    """A variant that keeps the model's arguments even if it names another class, which would otherwise drop them."""
    arguments = arguments_of(recipe.source.override(changes).config["model"])
    return merge({"model": {"init_args": arguments}}, own) if "model" in flatten(own) else own


def with_equal_flops(named: dict[str, Config], name: str, settings: list, allow: Allow) -> dict[str, Config]:
    """No variant gets fewer steps than the recipe has, so each reaches the end of a curriculum."""
    recipes = {key: load_recipe(name, [*settings, *own.items()], allow) for key, own in named.items()}

    def flops(recipe: Recipe, steps: int) -> int:
        task = recipe.task()
        return training_flops(recipe.model(task.spec), task, steps)

    budget, longer = max(flops(recipe, recipe.max_steps) for recipe in recipes.values()), {}
    for key, recipe in recipes.items():
        steps = recipe.max_steps
        for _ in range(3):  # The mean cost of a step changes with their number.
            steps = round(steps * budget / flops(recipe, steps))
        longer[key] = named[key] | {"trainer.max_steps": steps, "trainer.max_epochs": None}
    return longer


def _variant(given: Any, of_suite: dict[str, Config]) -> tuple[str, Overrides]:
    if not isinstance(given, str | Path):
        raise UsageError(
            f"Runs have processes of their own, so give the import path of {given!r}, and allow its module."
        )
    text, path = str(given), Path(given).expanduser()
    if text in of_suite:
        return text, of_suite[text]
    if path.suffix.lower() in (".yaml", ".yml"):
        return path.stem, read_mapping(path)
    if text.lower() in _MIXERS:
        return text.lower(), {"model.mixer": text.lower()}
    if not is_import_path(text) or (text.islower() and "." not in text):
        hint = suggest(text, [*_MIXERS, *of_suite])
        raise UsageError(f"'{text}' is not a mixer's short name or import path, nor a .yaml file. {hint}")
    return text, {"model.mixer": {"class_path": text}}


def at_each_rate(named: Mapping[str, Config], rates: Sequence[float]) -> list[tuple[Config, dict[str, str]]]:
    """The settings and the labels of each variant, at each of the learning rates, if there are any."""
    for rate in rates:
        check_range("--lr", rate, 0)
    tried = [({"model.optimizer.lr": rate}, as_labels({"lr": rate})) for rate in dict.fromkeys(map(float, rates))]
    return [
        (own | rate, {"variant": name} | label) for name, own in named.items() for rate, label in tried or [({}, {})]
    ]
