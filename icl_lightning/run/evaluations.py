"""Running a recipe's evaluations: on two examples as a dry run, and in full on a checkpoint."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from icl_lightning.core.checkpoints import Checkpoint, as_checkpoint, load_weights
from icl_lightning.core.contracts import Spec
from icl_lightning.core.hardware import default_accelerator, is_out_of_memory
from icl_lightning.core.model import Model
from icl_lightning.core.rows import MODEL, Row, Rows
from icl_lightning.core.setup import Setup
from icl_lightning.core.task import Task
from icl_lightning.errors import Diverged, UsageError, blaming, check_choice, root_cause
from icl_lightning.nn.leaks import check_no_leak
from icl_lightning.nn.loop.learned_halting import TrainableHalting
from icl_lightning.run.recipe import Recipe
from icl_lightning.run.results import check_names

_LEAK_POSITIONS = 16
_DRY_RUN_LOOPS = 4


def setups(
    recipe: Recipe, name: str, built_for: Spec, checkpoint: Checkpoint, device: torch.device | str
) -> Iterator[Setup]:
    """An evaluation and then its shifts, with the checkpoint's model."""
    evaluation = recipe.evaluations[name]
    model = recipe.model(built_for, evaluation["model"])
    load_weights(model, checkpoint)
    model, solvers = model.to(device).eval(), recipe.solvers(name)
    for shifted_name, task in shifted_tasks(recipe, name):
        task = task.for_model(model)
        model, solvers = adapted(model, task), {key: adapted(solver, task) for key, solver in solvers.items()}
        check_spec(model.spec, task.spec, f"The task of the evaluation '{shifted_name}'")
        options = {key: evaluation[key] for key in ("examples", "split", "samples", "temperature")}
        yield Setup(task, model, solvers, name=shifted_name, **options)


def adapted(predictor: Any, task: Task) -> Any:
    """A predictor that was trained on none of our tasks, such as a language model, is told of each."""
    return predictor.for_task(task) if hasattr(predictor, "for_task") else predictor


def shifted_tasks(recipe: Recipe, name: str) -> Iterator[tuple[str, Task]]:
    """An evaluation's task and then those of its shifts, each with its name."""
    changes, wanted = (recipe.evaluations[name][key] for key in ("data", "shifts"))
    task = recipe.task(changes)
    yield name, task
    if wanted and not task.shifts:
        raise UsageError(f"evaluate.{name}.shifts: {type(task).__name__} has no named shifts.")
    for shift in task.shifts if wanted == "all" else dict.fromkeys(wanted):
        with blaming(f"evaluate.{name}.shifts"):
            check_choice("shift", shift, task.shifts)
        shifted_name = shift if name == "standard" else f"{name}-{shift}"
        if shifted_name in recipe.evaluations:
            raise UsageError(f"evaluate.{name}.shifts: there is an evaluation named '{shifted_name}' too. Rename it.")
        yield shifted_name, recipe.task(changes, task.shifts[shift])


def check_spec(built_for: Spec, spec: Spec, subject: str) -> None:
    """Refuse a task whose inputs or outputs are not those of the model. Its length may differ."""
    for key, value in vars(replace(spec, max_length=built_for.max_length, causal=built_for.causal)).items():
        if value != getattr(built_for, key):
            raise UsageError(f"{subject} has {key} {value}, but the model is built for {getattr(built_for, key)}.")


def dry_run(recipe: Recipe, built_for: Spec, checkpoint: Checkpoint, device: torch.device | str) -> list[Row]:
    """Run everything on two examples, so that what cannot work fails before any time is spent or file written."""
    rows: list[Row] = []
    checked = []
    for name in recipe.evaluations:
        with _short_errors(f"evaluate.{name}" if name != "standard" else ""):
            ready = list(setups(recipe, name, built_for, checkpoint, device))
            model = ready[0].model.with_loops(_DRY_RUN_LOOPS, at_most=True)  # An untrained rule may never stop.
            for each in ready:
                # For a large model each check takes a while, so tasks of one layout share it.
                whole = each.task.for_model()  # The check may use examples that were trained on.
                scored = whole.batch("validation", 0).scored.any(dim=0).tolist()
                if (layout := (recipe.evaluations[name]["model"], each.task.spec, scored)) not in checked:
                    check_no_leak(model, whole, max_positions=_LEAK_POSITIONS)
                    checked.append(layout)
                rows += each.evaluate({MODEL: model}, examples=2)
        for each in ready:
            for key, solver in each.solvers.items():
                with _short_errors(f"evaluate.{name}.solvers.{key}", "solver"):
                    rows += each.evaluate({key: solver}, examples=2)
    return rows


def dry_run_training(recipe: Recipe, task: Task, model: Model, device: torch.device | str = "cpu") -> list[Row]:
    """Also try the training loss, and check that the recipe's claims and tracked metrics are ones that it measures."""
    with _short_errors("", memory=f"A batch does not fit in memory. Lower data.batch_size, now {task.batch_size}."):
        batch = task.batch("train", 0).select(slice(2))
    with _short_errors(""):
        spare, standard = recipe.model(task.spec).to(device), recipe.evaluations.get("standard")
        if standard is None or standard["data"] or standard["model"]:  # Otherwise the dry run checks this very pair.
            check_no_leak(spare, task, max_positions=_LEAK_POSITIONS)
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # `self.log` warns without a trainer.
                spare.train().carried_loss(batch.to(device), 0)
        except Exception as error:  # A user's loss may need its trainer. Any other fault returns at the first step.
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
    del spare
    rows = dry_run(recipe, task.spec, as_checkpoint(model), device)
    check_names(recipe.expectations, rows)
    for name, evaluation in recipe.evaluations.items():
        step = evaluation["step"]
        if step is not None and not (0 <= step <= recipe.max_steps and recipe.checkpoints.keeps(step)):
            raise UsageError(f"evaluate.{name}.step: this run keeps no step {step}. Set checkpoints.keep_every.")
        if evaluation["track"] and evaluation["model"]:
            rule = getattr(recipe.model(task.spec, evaluation["model"]), "halting", None)
            if evaluation["model"].keys() != {"halting"} or isinstance(rule, TrainableHalting):
                allowed = "It may only swap in a halting rule without parameters."
                raise UsageError(f"evaluate.{name}.track: it changes the model, so it cannot be tracked. {allowed}")
        measured = {row.metric for row in rows if row.evaluation == name}
        for metric in evaluation["track"]:
            with blaming(f"evaluate.{name}.track"):
                check_choice("metric", metric, measured)
    return rows


def check_unseen(recipe: Recipe, task: Task, model: Model) -> None:
    """Refuse a run that would have nothing left to validate or test on, once its model has trained on the task."""
    model.remember(task.training_fingerprints())
    task.for_model(model).available("validation")
    for evaluation in recipe.evaluations.values():
        recipe.task(evaluation["data"]).for_model(model).available(evaluation["split"])


@contextmanager
def _short_errors(key: str, predictor: str = "model", memory: str = "") -> Iterator[None]:
    prefix = f"{key}: " if key else ""
    try:
        yield
    except UsageError as error:
        raise type(error)(str(error) if str(error).startswith("evaluate.") else f"{prefix}{error}") from error
    except Exception as error:
        problem = f"The task and the {predictor} do not work together. {root_cause(error)}"
        if is_out_of_memory(error):
            problem = memory or f"Out of memory on two examples. Make the {predictor} smaller, or the examples shorter."
        raise UsageError(prefix + problem) from error


def score(
    recipe: Recipe, built_for: Spec, usual: Checkpoint, read: Callable[[int], Checkpoint], device: torch.device | str
) -> Rows:
    """The rows of every evaluation. One that names a step has the checkpoint that `read` gives for it."""
    rows = Rows()
    for name, evaluation in recipe.evaluations.items():
        checkpoint = usual if evaluation["step"] is None else read(evaluation["step"])
        for setup in setups(recipe, name, built_for, checkpoint, device):
            rows += setup.evaluate(setup.predictors)

    standard = [row for row in rows if (row.evaluation, row.predictor) == ("standard", MODEL)]
    if not all(math.isfinite(row.value) for row in standard):
        raise Diverged("The model diverged: its predictions on the standard evaluation are not finite.")
    return rows


def default_device(recipe: Recipe) -> str:
    """A GPU if there is one, unless the recipe asks for the CPU."""
    return "cpu" if recipe.config["trainer"].get("accelerator") == "cpu" else default_accelerator()
