"""`compare`: a sweep over variants of the model for each recipe of a suite, and one report card for all."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.config.allow import Allow
from icl_lightning.config.merge import flatten
from icl_lightning.config.read import Overrides, shipped_recipes
from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import evaluate
from icl_lightning.core.rows import Row, Rows
from icl_lightning.core.task import Task
from icl_lightning.errors import blaming, check_choice, check_range
from icl_lightning.report.figures import draw_table, save_figure
from icl_lightning.report.summary import Summary
from icl_lightning.report.summary_rows import CHANCE, OK, Outcome
from icl_lightning.run.evaluations import shifted_tasks
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import Recipe, portable
from icl_lightning.run.sweeps.grids import MAX_MEMBERS
from icl_lightning.run.sweeps.suite import Recipes, load_recipes, read_suite, sweep_seeds
from icl_lightning.run.sweeps.sweep import Progress, Sweep, chosen, folder_for_tables, run_sweeps
from icl_lightning.run.sweeps.variants import (
    Variants,
    at_each_rate,
    check_fairness,
    named_variants,
    with_arguments,
    with_equal_flops,
)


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
    allow: Allow = (),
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
    named, settings = named_variants(variants, usual_variants), portable(overrides)
    check_choice("equal", equal, ("steps", "flops"))
    check_range("--seeds", seeds, 1, MAX_MEMBERS)
    loaded = load_recipes(recipes or usual_recipes, settings, allow)
    check_range("The number of runs", len(loaded) * len(at_each_rate(named, lr)) * seeds, 1, MAX_MEMBERS)

    root, sweeps = RunFolder(out or Path("runs", Path(suite or "card").stem)), []
    for name, recipe in loaded.items():
        # By default only the published mixers have a convolution, which would be unfair to the others.
        same = [("model.convolution", 0)] if flatten(recipe.config).get("model.convolution", 0) is None else []
        check_fairness(named, recipe.task())
        fitted = {key: with_arguments(own, recipe, same) if suite else own for key, own in named.items()}
        if equal == "flops":
            fitted = with_equal_flops(fitted, name, [*settings, *same], allow)
        sweeps.append(sweep_seeds(name, recipe, [*settings, *same], root, seeds, at_each_rate(fitted, lr)))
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
        self.sums: dict[Any, Tensor] = defaultdict(lambda: torch.zeros(spec.max_length, spec.target_size + 1))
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
