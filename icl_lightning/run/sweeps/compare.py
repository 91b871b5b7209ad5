"""`compare`: a sweep over variants of the model for each recipe of a suite, and one report card for all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.config.merge import arguments_of, flatten, merge
from icl_lightning.config.read import Config, Overrides, shipped_recipes
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import evaluate
from icl_lightning.core.rows import Row, Rows
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError, blaming, check_range, suggest
from icl_lightning.nn.mixers import MixerName, as_mixer
from icl_lightning.report.figures import draw_table, save_figure
from icl_lightning.report.summary import Summary
from icl_lightning.report.summary_rows import CHANCE, OK, Outcome
from icl_lightning.run.cost import training_flops
from icl_lightning.run.evaluations import shifted_tasks
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import Recipe, load_recipe, portable
from icl_lightning.run.sweeps.grids import MAX_MEMBERS, as_labels
from icl_lightning.run.sweeps.suite import Recipes, load_recipes, read_suite, sweep_seeds
from icl_lightning.run.sweeps.sweep import Progress, Sweep, chosen, folder_for_tables, run_sweeps

Variants = Sequence[str | Path] | Mapping[str, Overrides] | str
_MIXERS = get_args(MixerName)
# A variant may set only keys that start with one of these, so that all get the same problems, steps and tests.
_VARIANT_KEYS = ("model", "compile", "description", "trainer.gradient_clip", "trainer.precision")


def compare(
    variants: Variants = (),
    overrides: Overrides | None = None,
    *,
    suite: str | Path | None = None,
    recipes: Recipes = (),
    seeds: int = 1,
    lr: Sequence[float] = (),
    equal: Literal["steps", "flops"] = "steps",
    out: Path | str | None = None,
    index: int | None = None,
    jobs: int | None = None,
    allow: Sequence[str] = (),
    progress: Progress = print,
) -> Summary:
    """Train each variant on each recipe, and write a report card. The same call finishes an interrupted comparison.

    A run that diverges, leaks or fails raises nothing: it shows in the rows' `status`, and in `failed`.

    Args:
        variants: Mixers by short name or import path, and YAML files of settings. Or names, each with its settings.
        overrides: Settings for every run. A variant's own come after them.
        suite: A shipped suite's name, or a file. It gives the recipes, and variants that those above are added to.
            Naming some of its variants leaves out its others.
        recipes: Names or files. By default, the suite's, or else the shipped recipes that are named `*-card`.
        seeds: How many seeds to run, counted up from each recipe's own.
        lr: Learning rates to try. For each variant and recipe, the one with the lowest validation loss is shown.
        equal: With `flops`, each variant trains until it has spent what the costliest spends in the recipe's steps.
        out: The comparison's folder. By default, runs/card, or the suite's name under runs/.
        index: Do only this run, counted from 0, as in an array job.
        jobs: Runs at once. By default, one for each core or GPU.
        allow: Modules that the variants and the recipes may import.
        progress: Gets a line as each run ends.
    """
    cards = [name for name in shipped_recipes() if name.endswith("-card")]
    usual_recipes, usual_variants = read_suite(suite) if suite else (cards, {})
    named, settings = _named_variants(variants, usual_variants), portable(overrides)
    if equal not in ("steps", "flops"):
        raise UsageError(f"equal must be steps or flops, but is '{equal}'.")
    check_range("--seeds", seeds, 1, MAX_MEMBERS)
    loaded = load_recipes(recipes or usual_recipes, settings, allow)
    check_range("The number of runs", len(loaded) * len(_at_each_rate(named, lr)) * seeds, 1, MAX_MEMBERS)

    root, sweeps = RunFolder(out or Path("runs", Path(suite or "card").stem)), []
    for name, recipe in loaded.items():
        # By default only the published mixers have a convolution, which would be unfair to the others.
        same = [("model.convolution", 0)] if flatten(recipe.config).get("model.convolution", 0) is None else []
        _check_fairness(named, recipe.task())
        fitted = {key: _with_arguments(own, recipe, same) if suite else own for key, own in named.items()}
        if equal == "flops":
            fitted = _with_equal_flops(fitted, name, [*settings, *same], allow)
        sweeps.append(sweep_seeds(name, recipe, [*settings, *same], root, seeds, _at_each_rate(fitted, lr)))
    for member in chosen([member for whole in sweeps for member in whole.members], index)[::seeds]:
        with blaming(f"{member.labels['variant']} on {member.job.recipe}"):
            member.recipe().trainer_arguments()

    failed = run_sweeps(sweeps, index, jobs, progress, root)
    with root.lock(wait=True):  # The runs of an array job end at any time.
        outcomes = {whole: at_best_rates(whole.outcomes()) for whole in sweeps}
        tables = [whole.summarize(runs, _guesses(whole.recipe)) for whole, runs in outcomes.items()]
        folder = folder_for_tables(root, [run for runs in outcomes.values() for run in runs], bool(failed))
        summary = Summary(folder.path, pd.concat(tables, ignore_index=True), failed)
        save_figure(summary.plot(), folder.figures, "card")
        for (whole, runs), table in zip(outcomes.items(), tables, strict=True):
            _draw_lengths(whole, runs, table, folder)
        summary.save()
    return summary


def _named_variants(variants: Variants, of_suite: dict[str, Config]) -> dict[str, Config]:
    variants = [variants] if isinstance(variants, str | Path) else variants
    given = variants.items() if isinstance(variants, Mapping) else [_variant(text, of_suite) for text in variants]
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


def _check_fairness(named: Mapping[str, Config], task: Task) -> None:
    formats = [f"data.{argument}" for argument in task.format_arguments]
    for name, own in named.items():
        for key in flatten(own):
            if not key.startswith(_VARIANT_KEYS) and ".".join(key.split(".")[:2]) not in formats:
                raise UsageError(
                    f"The variant {name} sets '{key}'. All variants get the same examples and steps, so a variant "
                    f"holds keys under `model`, or {', '.join(formats)}. To change it for all, use --{key}=VALUE."
                )


def _with_arguments(own: Config, recipe: Recipe, changes: Overrides) -> Config:
    """A variant that keeps the model's arguments even if it names another class, which would otherwise drop them."""
    arguments = arguments_of(recipe.source.override(changes).config["model"])
    return merge({"model": {"init_args": arguments}}, own) if "model" in flatten(own) else own


def _with_equal_flops(named: dict[str, Config], name: str, settings: list, allow: Sequence[str]) -> dict[str, Config]:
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
    if not all(map(str.isidentifier, text.split("."))) or (text.islower() and "." not in text):
        hint = suggest(text, [*_MIXERS, *of_suite])
        raise UsageError(f"'{text}' is not a mixer's short name or import path, nor a .yaml file. {hint}")
    return text, {"model.mixer": {"class_path": text}}


def _at_each_rate(named: Mapping[str, Config], rates: Sequence[float]) -> list[tuple[Config, dict[str, str]]]:
    """The settings and the labels of each variant, at each of the learning rates, if there are any."""
    for rate in rates:
        check_range("--lr", rate, 0)
    tried = [({"model.optimizer.lr": rate}, as_labels({"lr": rate})) for rate in dict.fromkeys(map(float, rates))]
    return [
        (own | rate, {"variant": name} | label) for name, own in named.items() for rate, label in tried or [({}, {})]
    ]


def at_best_rates(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Each variant's runs at the rate at which most seeds finish and, among those, with the lowest validation loss."""
    runs = pd.DataFrame([run.labels for run in outcomes]).reindex(columns=["variant", "lr"], fill_value="")
    runs["unfinished"] = [run.status != OK for run in outcomes]
    runs["loss"] = pd.to_numeric([run.record.get("validation_loss") for run in outcomes])
    ranked = runs.groupby(["variant", "lr"], sort=False, as_index=False).mean().sort_values(["unfinished", "loss"])
    best = dict(ranked.drop_duplicates("variant")[["variant", "lr"]].values)
    return [run for run in outcomes if run.labels.get("lr", "") == best[run.labels["variant"]]]


def _draw_lengths(whole: Sweep, runs: Sequence[Outcome], table: pd.DataFrame, folder: RunFolder) -> None:
    """For a task with a training range: what the card shows, along the whole axis, with a line for each variant."""
    unlearned = set(table.query("unlearned > 0").variant)
    names = [name + " (not learned)" * (name in unlearned) for name in (run.labels["variant"] for run in runs)]
    rows = Rows(row.at(variant=name) for name, run in zip(names, runs, strict=True) for row in run.rows)
    if rows and whole.trained_to:
        shown = rows.table().merge(table[["evaluation", "metric"]].drop_duplicates())
        figure = draw_table(shown, whole.task.axis, columns=3, trained_to=whole.trained_to)
        save_figure(figure, folder.figures, whole.source.name)


def _guesses(recipe: Recipe) -> list[Row]:
    """The scores of chance on each evaluation that has no solver of that name."""
    # Chance leaves out the examples that the variants have trained on, so that all are scored on the same.
    rows, trained = list[Row](), recipe.task()
    variant = SimpleNamespace(trained_on=trained.training_fingerprints(), spec=trained.spec)
    for key, evaluation in recipe.evaluations.items():
        for name, task in () if CHANCE in evaluation["solvers"] else shifted_tasks(recipe, key):
            unseen, examples, split = task.for_model(variant), evaluation["examples"], evaluation["split"]
            rows += evaluate(unseen, {CHANCE: Chance(unseen, examples)}, examples=examples, name=name, split=split)
    return rows


class Chance:
    """A predictor that ignores the inputs: each position's mean target on validation, or its classes' frequencies."""

    def __init__(self, task: Task, examples: int | None) -> None:
        self.task, self.spec = task, (spec := task.spec)
        # By the layout of a batch, since what a position holds can depend on it: each position's total, and its count.
        self.sums: dict[Any, Tensor] = defaultdict(lambda: torch.zeros(spec.max_length, spec.output_size + 1))
        for batch in task.held_out("validation", examples):
            targets = batch.targets[batch.scored]
            values = F.one_hot(targets, spec.output_size) if spec.classifies else targets
            positions = batch.scored.nonzero()[:, 1]
            self.sums[self._layout(batch)].index_add_(0, positions, F.pad(values.float(), (0, 1), value=1))

    def __call__(self, batch: Batch) -> Tensor:
        examples, length = batch.scored.shape
        totals, counts = self.sums[self._layout(batch)][:length].tensor_split([-1], dim=1)
        guess = (totals + 0.5).log() if self.spec.classifies else totals / counts.clamp(min=1)
        return guess.expand(examples, -1, -1)

    def _layout(self, batch: Batch) -> Any:
        """Its length or, as that grows while an answer is written, where the answer starts and the problem's size."""
        if self.spec.autoregressive:
            x = self.task.example_x(batch)
            return int(self.spec.regions(batch.inputs)[1].any(dim=0).int().argmax()), x is None or int(x.max())
        return batch.scored.shape[1]
