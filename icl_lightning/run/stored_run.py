"""A stored run: opening it, and evaluating it again."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from icl_lightning.config.allow import Allow, adapter_of
from icl_lightning.config.merge import as_list
from icl_lightning.config.read import Overrides, pairs
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.core.checkpoints import Checkpoint, as_checkpoint, load_weights, read_checkpoint
from icl_lightning.core.dataset import DatasetTask
from icl_lightning.core.model import Model
from icl_lightning.core.rows import MODEL, Count, Row, Rows
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError, suggest
from icl_lightning.report.panels import UsersAxes
from icl_lightning.run.evaluations import Setup, adapted, default_device, dry_run, score, setups
from icl_lightning.run.folder import RunFolder, Scalar
from icl_lightning.run.monitoring import tracked_split
from icl_lightning.run.pretrained import PREFIX, pretrained_name
from icl_lightning.run.provenance import check_behaviour
from icl_lightning.run.recipe import Recipe, load_recipe
from icl_lightning.run.results import Results, Verdict, html_table, judge, record


@dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """A stored run, as `fit` and `load_run` return it. It can stand for its folder wherever a path is taken.

    Attributes:
        path: The run folder.
        model: The trained model, on the CPU, in evaluation mode.
        task: The task that it was trained on.
        step: The optimiser steps behind these weights.
        recipe: The resolved recipe, as plain data.
        results: The rows of `results.csv`. Empty unless these are the final weights of a finished run.
    """

    path: Path
    model: Model
    task: Task
    step: int
    recipe: dict[str, Any]
    results: Rows
    _recipe: Recipe
    _is_pinned: bool  # Whether the user named the step, which then wins over an evaluation's own.
    _folder: RunFolder  # Absolute, so that the run outlives a change of the current folder.

    @property
    def _location(self) -> Path:
        """The path as it was given, while that still leads to the run."""
        return self.path if self.path.absolute() == self._folder.path else self._folder.path

    @property
    def verdicts(self) -> list[Verdict]:
        """The recipe's claims, each beside its value in `results`, if it has one."""
        return judge(self._recipe.expectations, self.results)

    @property
    def steps(self) -> list[int]:
        """The steps whose weights are kept, in order."""
        last = [read_checkpoint(path)["global_step"] for path in [self._folder.last_checkpoint] if path.exists()]
        return sorted({*self._folder.kept_steps(), *last})

    def at(self, step: int) -> "Run":
        """The same run, with the weights of one of its `steps`."""
        return replace(open_run(self._folder, self._recipe, step), path=self.path)

    def curves(self) -> list[Scalar]:
        """Every scalar in TensorBoard, as (name, step, value)."""
        return self._folder.scalars()

    def tracked(self) -> Rows:
        """The metrics that the recipe's evaluations `track`, so far, with the step as x."""
        points: list[Any] = [
            (*name.split("/", 2), step, value) for name, step, value in self.curves() if name.startswith("tracked/")
        ]
        if not points:
            raise UsageError(f"{self.path} has tracked nothing. Train with, say, --evaluate.standard.track=[accuracy].")
        counts = {}
        for name, evaluation in self._recipe.evaluations.items():
            if evaluation["track"]:
                task, split = self.build_task(evaluation["data"]), tracked_split(evaluation)
                examples = sum(task.held_out_counts(min(task.validation_examples, task.available(split))))
                counts[name] = Count(examples, task.left_out(split))
        return Rows(
            (Row(name, MODEL, metric, step, value, value, value) for _, name, metric, step, value in points), counts
        )

    def build_task(self, *changes: Overrides) -> Task:
        """The task with changes to its arguments, such as `{"points": 21}` or one of its `shifts`."""
        return self._recipe.task(*changes).for_model(self.model)

    def setup(self, evaluation: str | None = None) -> Setup:
        """The task, model, solvers and examples of an evaluation or a shift. By default `standard`, or the first."""
        keys, known = list(self._recipe.evaluations), []
        name = evaluation or ("standard" if "standard" in keys else keys[0])
        for key in [name] if name in keys else keys:
            step = None if self._is_pinned else self._recipe.evaluations[key]["step"]
            checkpoint = as_checkpoint(self.model) if step is None else self._checkpoint(step)
            for each in setups(self._recipe, key, self.task.spec, checkpoint, "cpu"):
                if each.name == name:
                    return each
                known.append(each.name)
        raise UsageError(f"The run has no evaluation '{name}'. {suggest(name, known)}")

    def evaluate(self, overrides: Overrides | None = None, *, out: Path | str | None = None) -> Results:
        """Run the recipe's evaluations, as `overrides` change them, into `out` or a new folder inside the run."""
        stored = self._recipe
        pinned = [(f"evaluate.{name}.step", None) for name in stored.evaluations if self._is_pinned]
        recipe = stored.for_evaluation([*pinned, *pairs(overrides)])
        for key in recipe.config.keys() - {"data", "model", "evaluate", "expect", "description"}:
            if recipe.config[key] != stored.config[key]:
                raise UsageError(f"'{key}' does not affect an evaluation. For other examples, set data.eval_seed.")
        if out:
            RunFolder(out).require_unused()
        checkpoint, device = self._checkpoint(self.step), default_device(recipe)
        with recipe.source.naming_origins():
            dry_run(recipe, self.task.spec, checkpoint, device)
        rows = score(recipe, self.task.spec, checkpoint, self._checkpoint, device)
        entries: dict[str, Any] = {"recipe": recipe.data, "trained_to": self.task.trained_to, "step": self.step}
        results = record(rows, self.task.axis, out=out, run=self._location, name=f"step-{self.step}", **entries)
        # The recipe's claims are about its own task and model.
        unchanged = all(recipe.config[key] == stored.config[key] for key in ("data", "model"))
        return replace(results, verdicts=judge(recipe.expectations, rows) if unchanged else [])

    def _checkpoint(self, step: int) -> Checkpoint:
        return {"trained_on": self.model.trained_on, **_weights(self.model, self._folder, step)}

    def plot(self, metric: str | None = None, evaluation: str | None = None, *, ax: UsersAxes = None) -> Figure:
        """A figure of a metric, by default the first, with a panel for each evaluation unless one is named.

        `ax` is your own axes to draw in, one for each panel.
        """
        if not self.results:
            raise UsageError(f"{self.path} has no results for step {self.step}. Use run.evaluate().plot().")
        return Results(self._folder.path, self.results).plot(metric, evaluation, ax=ax)

    def table(self) -> pd.DataFrame:
        """`results` as a pandas table."""
        return self.results.table()

    def __fspath__(self) -> str:
        return str(self._folder.path)

    def __repr__(self) -> str:
        place = PREFIX + name if (name := pretrained_name(self._folder.path)) else self.path
        return f"Run('{place}', {type(self.model).__name__} on {type(self.task).__name__}, step {self.step})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.table())


def load_run(
    path: Path | str,
    *,
    step: int | None = None,
    allow: Allow = (),
    overrides: Overrides | None = None,
    recipe: Any = None,
) -> Run:
    """Open a run folder, or `pretrained:NAME`, at its latest checkpoint or at a kept `step`.

    It imports no module of the run's own unless `allow` names it. `overrides` give back what has no plain form.
    `hf:NAME` opens as a run of the `recipe`, in which that language model stands for the trained one.
    """
    if adapter := adapter_of(name := Path(path).as_posix()):
        allow = [name, *as_list(allow)]
        recipe, changes = adapter.in_recipe(name, recipe, allow)
        folder = RunFolder(Path("runs", re.sub(r"\W+", "-", name)))
        return open_run(folder, load_recipe(recipe, [*changes, *pairs(overrides)], allow), step)
    if recipe:
        raise UsageError(f"{path} has a recipe of its own. Only hf:NAME takes one.")
    folder = RunFolder(path)
    run = open_run(folder, stored_recipe(folder, overrides, allow), step)
    if run.results and not overrides:
        check_behaviour(folder, run._recipe, run.task, run.model)
    return run


def stored_recipe(folder: RunFolder, overrides: Overrides | None = None, allow: Allow = ()) -> Recipe:
    """A run's recipe, with overrides laid over it."""
    folder.require_run()
    return load_recipe(folder.recipe.absolute(), overrides, allow, copies=folder.copies())


def open_run(folder: RunFolder, recipe: Recipe, step: int | None = None) -> Run:
    task = recipe.task()
    model = adapted(recipe.model(task.spec), task)
    checkpoint = _weights(model, folder, step)
    load_weights(model, checkpoint)
    if "trained_on" not in checkpoint:
        model.remember(earlier_training(task))
    return Run(
        path=folder.path,
        model=model.eval(),
        task=task.for_model(model),
        step=checkpoint["global_step"],
        recipe=recipe.data,
        results=folder.rows() if checkpoint["global_step"] == final_step(folder) else Rows(),
        _recipe=recipe,
        _is_pinned=step is not None,
        _folder=RunFolder(folder.path.absolute()),
    )


def _weights(model: Model, folder: RunFolder, step: int | None) -> Checkpoint:
    """An adapter brings weights of its own."""
    return {"state_dict": {}, "global_step": 0} if hasattr(model, "for_task") and not step else read_step(folder, step)


def earlier_training(task: Task) -> Tensor:
    """What a run has trained on, if its checkpoint is from before format 3. Data sets were then split by row."""
    if isinstance(task, DatasetTask):
        return task.fingerprints[task.split(torch.arange(len(task.fingerprints)))["train"]]
    return task.training_fingerprints()


def read_step(folder: RunFolder, step: int | None = None) -> Checkpoint:
    """A run's checkpoint at a step. By default, that of its results or, if it has none yet, its latest."""
    kept = folder.kept_steps()
    if step is not None and step in kept:
        return read_checkpoint(folder.kept_checkpoint(step))
    if (latest := folder.latest_checkpoint()) is None:
        raise UsageError(f"{folder.path} has no checkpoint.")
    checkpoint, wanted = read_checkpoint(latest), final_step(folder) if step is None else step
    if wanted not in (None, checkpoint["global_step"]):
        steps = ", ".join(map(str, sorted({*kept, checkpoint["global_step"]})))
        advice = " Name one of those, or train to the end again with icl fit --resume." if step is None else ""
        raise UsageError(f"{folder.path} has no checkpoint at step {wanted}. It has: {steps}.{advice}")
    return checkpoint


def final_step(folder: RunFolder) -> int | None:
    """The step of the weights behind `results.csv`, if there is one."""
    if not folder.results.exists():
        return None
    record = folder.read_record()
    if record.get("step") is None and folder.last_checkpoint.exists():  # Format 1 left it to the checkpoint.
        return int(read_checkpoint(folder.last_checkpoint)["global_step"])
    return int(record.get("step") or read_mapping(folder.recipe)["trainer"]["max_steps"])


def evaluate_run(
    run: Run | Path | str,
    overrides: Overrides | None = None,
    *,
    step: int | None = None,
    out: Path | str | None = None,
    allow: Allow = (),
) -> Results:
    """Evaluate a run again, at its latest checkpoint or at a kept `step`. Its own results stay as they are."""
    return opened(run, step, allow).evaluate(overrides, out=out)


def opened(run: Run | Path | str, step: int | None, allow: Allow) -> Run:
    """A run or its folder, as a run at the step."""
    if not isinstance(run, Run):
        return load_run(run, step=step, allow=allow)
    return run if step is None else run.at(step)
