"""`compare`: a sweep over variants of the model for each recipe of a suite, and one report card for all."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import torch
from einops import rearrange
from torch import Tensor

from icl_lightning.config.merge import merge
from icl_lightning.config.read import Config, Overrides, flatten, shipped_recipes
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.core.means import Means
from icl_lightning.core.rows import Row
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError, blaming, check_range, suggest
from icl_lightning.nn.mixers import MixerName, as_mixer
from icl_lightning.report.figures import save_figure
from icl_lightning.report.summary import Summary
from icl_lightning.report.summary_rows import CHANCE, OK, Outcome, SummaryRow, grouped
from icl_lightning.run.evaluations import shifted_tasks
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.recipe import portable
from icl_lightning.run.sweeps.grids import MAX_MEMBERS
from icl_lightning.run.sweeps.sweep import Progress, Sweep, chosen, folder_for_tables, load_recipes, run_sweeps

# A variant may set only keys that start with one of these, so that all get the same examples, steps and tests.
_VARIANT_KEYS = ("model", "compile", "description", "trainer.gradient_clip", "trainer.precision")


def compare(
    variants: Sequence[str | Path] | Mapping[str, Overrides] | str,
    overrides: Overrides | None = None,
    *,
    recipes: Sequence[str | Path] | str = (),
    seeds: int = 1,
    lr: Sequence[float] = (),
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
        recipes: Names or files. By default, the shipped recipes that are named `*-card`.
        seeds: How many seeds to run, counted up from each recipe's own.
        lr: Learning rates to try. For each variant and recipe, the one with the lowest validation loss is shown.
        out: The comparison's folder. By default, runs/card.
        index: Do only this run, counted from 0, as in an array job.
        jobs: Runs at once. By default, one for each core or GPU.
        allow: Modules that the variants and the recipes may import.
        progress: Gets a line as each run ends.
    """
    named, settings = _named_variants(variants), portable(overrides)
    rates = list(dict.fromkeys(map(float, lr)))
    for given in rates:
        check_range("--lr", given, 0)
    tried: list[float | None] = [*rates] or [None]
    check_range("--seeds", seeds, 1, MAX_MEMBERS)
    loaded = load_recipes(recipes or [name for name in shipped_recipes() if name.endswith("-card")], settings, allow)
    check_range("The number of runs", len(loaded) * len(named) * len(tried) * seeds, 1, MAX_MEMBERS)

    root, sweeps = RunFolder(out or Path("runs", "card")), []
    for name, recipe in loaded.items():
        # By default only the published mixers have a convolution, which would be unfair to the others.
        same = [("model.convolution", 0)] if flatten(recipe.config).get("model.convolution", 0) is None else []
        folder = RunFolder(root.inside(root.path / recipe.source.name))
        sweep = Sweep(name, recipe, [*settings, *same], folder, ["variant"])
        for variant, rate, seed in product(named, tried, range(recipe.seed, recipe.seed + seeds)):
            own = {**named[variant], **({} if rate is None else {"model.optimizer.lr": rate}), "seed": seed}
            labels = {"variant": variant, **({} if rate is None else {"lr": repr(rate)}), "seed": str(seed)}
            sweep.add(own, labels, prefix=f"{recipe.source.name}, ")
        sweeps.append(sweep)
    members = chosen([member for each in sweeps for member in each.members], index)
    for (name, variant), (*_, last) in grouped(members, lambda run: (run.job.recipe, run.labels["variant"])).items():
        with blaming(f"{variant} on {name}"):
            last.recipe().trainer_arguments()

    failed = run_sweeps(sweeps, index, jobs, progress, root)
    with root.lock(wait=True):  # The runs of an array job end at any time.
        outcomes = {each: [member.outcome() for member in each.members] for each in sweeps}
        rows = [row for each in sweeps for row in _rows(each, outcomes[each])]
        folder = folder_for_tables(root, [run for runs in outcomes.values() for run in runs], bool(failed))
        summary = Summary(folder.path, rows, failed)
        save_figure(summary.plot(), folder.figures, "card")
        summary.save()
    return summary


def _named_variants(variants: Sequence[str | Path] | Mapping[str, Overrides] | str) -> dict[str, Config]:
    if isinstance(variants, Mapping):
        given = [(str(name), settings) for name, settings in variants.items()]
    else:
        given = [_variant(each) for each in ([variants] if isinstance(variants, str | Path) else variants)]
    if not given:
        raise UsageError(f"Name a variant to compare: {', '.join(get_args(MixerName))}, an import path or a YAML file.")
    named: dict[str, Config] = {}
    for name, settings in given:
        if name in named:
            raise UsageError(f"Two variants are named '{name}'. Rename one.")
        named[name] = {}
        for key, value in portable(settings):
            named[name] = merge(named[name], {key: value})
        mixer = flatten(named[name]).get("model.mixer")
        if mixer in get_args(MixerName) and "heads" not in as_mixer(str(mixer)).supports:
            named[name] = merge({"model": {"heads": 1}}, named[name])  # It would refuse the recipe's heads.
        if unfair := [key for key in flatten(named[name]) if not key.startswith(_VARIANT_KEYS)]:
            raise UsageError(
                f"The variant {name} sets '{unfair[0]}'. All variants get the same examples and steps, so a variant "
                f"holds keys under `model`. To change it for all, use --{unfair[0]}=VALUE."
            )
    return named


def _variant(given: Any) -> tuple[str, Overrides]:
    if not isinstance(given, str | Path):
        raise UsageError(
            f"Runs have processes of their own, so give the import path of {given!r}, and allow its module."
        )
    text, path = str(given), Path(given).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return path.stem, read_mapping(path)
    if text.lower() in get_args(MixerName):
        return text.lower(), {"model.mixer": text.lower()}
    if not all(part.isidentifier() for part in text.split(".")) or (text.islower() and "." not in text):
        hint = suggest(text, get_args(MixerName))
        raise UsageError(f"'{text}' is not a mixer's short name or import path, nor a .yaml file. {hint}")
    return text, {"model.mixer": {"class_path": text}}


def _rows(sweep: Sweep, outcomes: Sequence[Outcome]) -> list[SummaryRow]:
    """The recipe's part of the card, with each variant at its best learning rate."""
    recipe, best = sweep.recipe, []
    for runs in grouped(outcomes, lambda run: run.labels["variant"]).values():
        best += min(grouped(runs, lambda run: run.labels.get("lr")).values(), key=_validation_rank)
    guesses = [
        row
        for evaluation, settings in recipe.evaluations.items()
        for name, task in shifted_tasks(recipe, evaluation)
        for row in chance(task, settings["examples"], name)
    ]
    return sweep.summarize(best, guesses)


def _validation_rank(runs: Sequence[Outcome]) -> tuple[int, float]:
    """A rate at which more seeds finish comes first, and then one with a lower validation loss."""
    losses = [run.record.get("validation_loss") for run in runs if run.status == OK]
    return -len(losses), fmean([math.inf if loss is None else loss for loss in losses] or [math.inf])


def chance(task: Task, examples: int, name: str) -> list[Row]:
    """The test scores of a guess that ignores the inputs: each position's mean target, or its classes' frequencies."""
    spec, means = task.spec, Means()
    # By the length of a sequence, since what a position holds can depend on it.
    totals: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
    counts: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
    for batch in task.held_out("validation", examples):
        scored, length = rearrange(batch.scored, "example position -> position example"), batch.scored.shape[1]
        if spec.classifies:
            classes = batch.targets.T.where(scored, 0)
            total = torch.zeros(length, spec.output_size).scatter_add(1, classes, scored.float())
        else:
            total = batch.targets.where(batch.scored.unsqueeze(-1), 0).sum(dim=0)
        totals[length], counts[length] = totals[length] + total, counts[length] + scored.sum(dim=1, keepdim=True)
    for batch in task.held_out("test", examples):
        total, count = totals[batch.scored.shape[1]], counts[batch.scored.shape[1]]
        guess = (total + 0.5).log() if spec.classifies else total / count.clamp(min=1)
        means.add_scores(name, CHANCE, task, guess.expand(*batch.scored.shape, spec.output_size), batch)
    return means.rows()
