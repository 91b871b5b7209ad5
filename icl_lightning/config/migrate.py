"""What earlier releases stored, in today's form. The rest of the code knows no other.

When a stored meaning changes, raise `FORMAT`, and add a step to the `migrate` functions that it concerns.
Format 1 is that of the releases 0.1 and 0.2, and format 2 that of 0.3.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import icl_lightning
from icl_lightning.config.merge import Config, arguments_of, as_list, merge
from icl_lightning.errors import UsageError

FORMAT = 3
"""The version of recipes, of `run.json` and of checkpoints."""

FORMER = "format-1/"
"""The shipped folder with the recipes that format 1 had and today's does not, or has with other evaluations."""

Source = Path | str
"""What names a stored thing in errors."""

_UNMIXED = {"cancel", "associate", "associate_paper"}
_HALTING_DEFAULTS_OF_1 = {
    "LearnedHalting": {"per": "example"},
    "PonderHalting": {"per": "example"},
    "ConvergenceHalting": {"per": "example", "watch": "all"},
}
_MASKS_OF_A_STATE = ("CausalMask", "FullMask", "PrefixMask")
_MIXERS = {"DeltaRule": "delta", "GatedRecurrence": "recurrent", "LSTMRecurrence": "lstm"}


def migrate_recipe(recipe: Config, source: Source = "The recipe") -> Config:
    """A copy of a whole recipe."""
    recipe = deepcopy(recipe)
    _apply([_recipe_1_to_2, _recipe_2_to_3], recipe, recipe.get("format", FORMAT), source)
    return {**recipe, "format": FORMAT}


def migrate_record(record: Config, source: Source) -> Config:
    """The content of a `run.json`. The dictionary that is given changes too."""
    _apply([_record_1_to_2], record, record["format"], source)
    return {**record, "format": FORMAT}


def migrate_checkpoint(checkpoint: Config, source: Source = "The checkpoint") -> None:
    """Change a checkpoint in place, as Lightning's `on_load_checkpoint` must. A second call changes nothing."""
    ours = checkpoint.setdefault("icl", {})  # In format 1, only `icl fit` wrote this.
    _apply([_checkpoint_1_to_2, _checkpoint_2_to_3], checkpoint, ours.get("format", 1), source)
    ours["format"] = FORMAT
    if "recipe" in ours:
        ours["recipe"] = migrate_recipe(ours["recipe"])


def _apply(steps: list[Callable[[Config], None]], stored: Config, version: Any, source: Source) -> None:
    if type(version) is not int or version < 1:
        raise UsageError(f"{source}: format must be a whole number, such as {FORMAT}, but is {version!r}.")
    if version > FORMAT:
        raise UsageError(f"{source} has format {version}, but this release reads 1 to {FORMAT}. Upgrade icl-lightning.")
    for step in steps[version - 1 :]:
        step(stored)


def _recipe_1_to_2(recipe: Config) -> None:
    before = deepcopy(recipe)
    _training_task_1_to_2(recipe.get("data"))
    for key, step in (("data", _task_1_to_2), ("model", _model_1_to_2)):
        step(recipe.get(key))
        # Each evaluation gets whatever further changes give it the task and the model that it had.
        for evaluation in _evaluations(recipe):
            changes = evaluation.get(key) or {}
            had = deepcopy(merge(before.get(key), changes))
            step(had)
            would_get = arguments_of(merge(recipe.get(key), changes))
            if lacking := {name: value for name, value in arguments_of(had).items() if value != would_get.get(name)}:
                for name in lacking:
                    arguments_of(changes).pop(name, None)
                evaluation[key] = merge(changes, lacking)


def _record_1_to_2(record: Config) -> None:
    if record.pop("out_of_memory", False):
        record["status"] = "out of memory"


def _checkpoint_1_to_2(checkpoint: Config) -> None:
    ours = checkpoint["icl"]
    checkpoint.setdefault("icl_model", deepcopy(ours.get("recipe", {}).get("model")))  # 0.1 stored only the recipe.
    checkpoint.setdefault("training_seconds", None)
    _model_1_to_2(checkpoint["icl_model"])
    if checkpoint.get("lr_schedulers") == []:  # The rate was set by hand, from the step.
        checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]


def _task_1_to_2(description: Any) -> None:
    """Undo the settings that were ignored and are now refused."""
    name, task = _class_name(description), arguments_of(description)
    if name == "AlgebraTask" and task.get("table") is not None:
        _reset(task, structures=None)
    functions = [task.get("functions"), *(_within(task, "functions").get("classes") or [])]
    if name == "FunctionTask" and "LinearClassifiers" in map(_class_name, functions):
        _reset(task, loss="squared_error")


def _training_task_1_to_2(description: Any) -> None:
    """Undo the settings that only an evaluation with another distribution used, and that training now refuses."""
    name, task = _class_name(description), arguments_of(description)
    distribution = task.get("distribution", "standard")
    if name == "BurstyTask" and distribution != "standard":
        _reset(task, bursty_share=1.0)
    if name == "BurstyTask" and distribution == "in_context":
        _reset(task, classes=1024, zipf=0.0, class_seed=0)
    if name == "AlgebraTask" and {distribution, *(task.get("mixture") or ())} <= _UNMIXED:
        _reset(task, mix=0.7)


def _model_1_to_2(description: Any) -> None:
    """Spell out the defaults that have changed, and undo the settings that were ignored and are now refused."""
    model = arguments_of(description)
    _halting_1_to_2(model)
    _mixers_1_to_2(model)
    if _class_name(description) in ("Transformer", "LoopedTransformer") and model.get("convolution") == 0:
        model["convolution"] = None  # Today's default means the same, and a requeued job compares the two.


def _halting_1_to_2(model: Config) -> None:
    rule = _class_name(model.get("halting"))
    if defaults := _HALTING_DEFAULTS_OF_1.get(rule):
        given = arguments_of(model["halting"])
        model["halting"] = merge(model["halting"], {name: given.get(name, old) for name, old in defaults.items()})
    if rule == "PonderHalting":
        _reset(model, loss_window=1)


def _mixers_1_to_2(model: Config) -> None:
    given = model.get("mixer", "softmax")
    mixers = as_list(given)
    kinds = [_MIXERS.get(name, name) for name in map(_class_name, mixers)]
    if "delta" in kinds and _class_name(model.get("mask", "CausalMask")) not in _MASKS_OF_A_STATE:
        # The delta rule masked its last product, but not its state.
        masked = {"class_path": "icl_lightning.DeltaRule", "init_args": {"product_mask": model["mask"]}}
        mixers = [deepcopy(masked) if kind == "delta" else mixer for kind, mixer in zip(kinds, mixers, strict=True)]
        model["mixer"] = mixers if isinstance(given, list) else mixers[0]
    if set(kinds) <= {"delta", "recurrent", "lstm"}:
        _reset(model, mask={"class_path": "icl_lightning.CausalMask"})
    if set(kinds) <= {"recurrent", "lstm"}:
        _reset(model, gated=False)
        if _class_name(model.get("positions")) == "RotaryPositions":
            model["positions"] = {"class_path": "icl_lightning.NoPositions"}
    if set(kinds) == {"lstm"}:
        _reset(model, heads=1)
    if model.get("mlp_ratio") == 0:
        _reset(model, gated_mlp=False)


def _recipe_2_to_3(recipe: Config) -> None:
    _model_2_to_3(recipe.get("model"))
    task = arguments_of(recipe.get("data"))
    # A run stored the default number of examples, or the shipped Sudoku recipe's, even where that cut a file short.
    never_typed = [1280, 1000] if task.get("test_puzzles") else []
    if _class_name(recipe.get("data")) == "DatasetTask":
        never_typed = [1280]
        # Only a run's own recipe spells out all three. Its model needs the targets that it had.
        if {"scored", "dataset", "causal"} <= task.keys():
            task["targets_as"] = "given"
    for evaluation in _evaluations(recipe):
        _model_2_to_3(evaluation.get("model"))
        if evaluation.get("split") != "pool" and evaluation.get("examples") in never_typed:
            evaluation["examples"] = None


def _checkpoint_2_to_3(checkpoint: Config) -> None:
    _model_2_to_3(checkpoint["icl_model"])


def _model_2_to_3(description: Any) -> None:
    """Undo the settings that were ignored and are now refused, and the defaults that are no longer spelled out."""
    model = arguments_of(description)
    _reset(model, mixer=_with_decay(model.get("mixer")))
    name = _class_name(model.get("halting"))
    rule, schedule = _within(description, "halting"), _within(description, "schedule")
    usual = 1.5 if name in ("ConfidenceHalting", "ConvergenceHalting") else 2
    if rule.get("cap") is not None or (hasattr(icl_lightning, name) and rule.get("cap_per_position") == usual):
        _reset(rule, cap_per_position=None)
    if schedule.get("decay") == "none":
        _reset(schedule, decay_share=1.0)


def _with_decay(mixer: Any) -> Any:
    """Format 2 gave the name DeltaProduct to the gated layer."""
    if isinstance(mixer, list):
        return [*map(_with_decay, mixer)]
    if _class_name(mixer) == "DeltaProduct":
        return {"class_path": "icl_lightning.GatedDeltaProduct", "init_args": arguments_of(mixer)}
    return "gated-deltaproduct" if mixer == "deltaproduct" else mixer


def _reset(arguments: Config, **values: Any) -> None:
    """Only those that were given, since a user's class may not take the others."""
    arguments |= {name: value for name, value in values.items() if name in arguments}


def _within(node: Any, *names: str) -> Config:
    """The arguments of the part that these names lead to. They are empty if it is missing or malformed."""
    for name in names:
        node = arguments_of(node).get(name)
    return arguments_of(node)


def _evaluations(recipe: Config) -> Iterable[Config]:
    return map(arguments_of, _within(recipe, "evaluate").values())


def _class_name(node: Any) -> str:
    """The name of the class of ours that a description, or a name alone, stands for."""
    path = str(node.get("class_path") if isinstance(node, dict) else node)
    return path.rpartition(".")[2] if path.startswith("icl_lightning.") else path


# A recipe that was written by hand is one layer over others, and seldom states its format. In format 1, the length
# recipes scored the model's own halting rule as `learned`, and the oracle as `standard`.
_OLD_NAMES = {"standard": "learned", "oracle": "standard"}


def written_format(layer: Config, parents: list[str], shipped: Collection[str], is_shipped: bool) -> Any:
    """The format that a recipe states, or that its names give away, or else None."""
    if "format" in layer or is_shipped:
        stated = layer.get("format", FORMAT)
        return int(stated) if str(stated).strip().isdecimal() else stated  # It may be in quotes.
    extends_removed = any(name not in shipped and FORMER + name in shipped for name in parents)
    extends_length = any(name in shipped and name.startswith("length/") for name in parents)
    return 1 if extends_removed or (extends_length and "learned" in _evaluations_named(layer)) else None


def lay_recipe(inherited: Config, layer: Config, version: Any, source: str) -> Config:
    """A layer in the format `version` over what it inherits, in today's form. Evaluations keep the layer's names."""
    evaluations, named = _within(inherited, "evaluate"), _evaluations_named(layer)
    inherits_new_names = _rule(evaluations.get("oracle")) == "OracleHalting" and "learned" not in evaluations
    if inherits_new_names and (version == 1 or (version is None and "learned" in named)):
        version, inherited = 1, _with_old_names(inherited)
    merged, own = merge(inherited, layer), merge({}, layer)

    keeps_rule = _rule(merged) == _rule(inherited)
    standard, own_standard = _within(merged, "evaluate", "standard"), _within(own, "evaluate", "standard")
    inherits_oracle = _rule(standard) == "OracleHalting" and not _rule(own_standard)
    if inherits_oracle and not keeps_rule and layer.get("format") in (None, 1):
        del _within(standard, "model")["halting"]  # A newly chosen rule took the oracle's place.
    if version is not None:
        return migrate_recipe(merged | {"format": version}, source)

    if inherits_new_names and keeps_rule and "standard" in named:
        _note(source, "`standard` scores the model's own halting rule, not the oracle")
    if _rule(own) == "ConvergenceHalting" and "watch" not in _within(merged, "model", "halting"):
        _note(source, "ConvergenceHalting watches the answer, not all tokens")
    if (mixer := _within(own, "model").get("mixer")) != _with_decay(mixer):
        _note(source, "DeltaProduct is the layer without decay", earlier=2)
    return merged


def _evaluations_named(layer: Config) -> list[Any]:
    """Those that a layer changes, and those that its claims are about."""
    own = merge({}, layer)
    claims = own["expect"] if isinstance(own.get("expect"), list) else []
    return [*_within(own, "evaluate"), *(arguments_of(claim).get("evaluation", "standard") for claim in claims)]


def _with_old_names(recipe: Config) -> Config:
    evaluate = {_OLD_NAMES.get(name, name): evaluation for name, evaluation in recipe["evaluate"].items()}
    expect = []
    for claim in map(arguments_of, recipe.get("expect") or []):
        name = claim.get("evaluation", "standard")
        expect.append(claim | {"evaluation": _OLD_NAMES.get(name, name)})
    return recipe | {"evaluate": evaluate, "expect": expect}


def _rule(holder: Any) -> str:
    """The halting rule that a recipe or an evaluation names, if any."""
    rule = _within(holder, "model").get("halting")
    return "" if rule is None else _class_name(rule)


@cache  # A sweep reads its recipe many times.
def _note(source: str, meaning: str, earlier: int = 1) -> None:
    advice = (
        f"Add `format: {FORMAT}` to confirm that, or `format: {earlier}` if it was written for release 0.{earlier + 1}."
    )
    print(f"{source} states no format, so {meaning}. {advice}", file=sys.stderr)
