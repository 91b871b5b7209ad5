"""Every task trains and is scored with every architecture, or the pair is refused with the reason."""

import math

import pytest
import torch
from helpers import public_subclasses

import icl_lightning as icl
from icl_lightning.config.read import shipped_recipes
from icl_lightning.run.evaluations import shifted_tasks
from icl_lightning.run.recipe import load_recipe

SMALL = {
    "FunctionTask": {"dims": 2, "points": 4},
    "CompletionTask": {"rows": 3, "columns": 3, "rank": 2},
    "AlgebraTask": {"facts": 4},
    "BurstyTask": {"classes": 4, "labels": 2, "dims": 2, "items": 2},
    "MultiQueryRecallTask": {"pairs": [1, 2], "keys": 3, "values": 2},
    "DatasetTask": {"inputs": torch.arange(60).view(20, 3) % 7, "targets": torch.arange(20) % 2},
    "ModularAdditionTask": {"modulus": 5},
    "SudokuTask": {"pool": 2},
    "MazeTask": {"size": 4, "pool": 2},
}
BLOCK = {"layers": 1, "width": 8, "heads": 2}
ARCHITECTURES = {
    "Transformer": lambda: BLOCK,
    "LoopedTransformer": lambda: {**BLOCK, "loops": icl.FixedLoops(2), "halting": icl.FixedHalting(2)},
    "SequenceModel": lambda: {"width": 8, "backbone": torch.nn.GRU(8, 8, batch_first=True)},
    "LoopedModel": lambda: {
        **ARCHITECTURES["SequenceModel"](),
        "loops": icl.FixedLoops(2),
        "halting": icl.FixedHalting(2),
    },
    "LatentTransformer": lambda: BLOCK,
    "FeatureTransformer": lambda: BLOCK,
    "CompletionTransformer": lambda: {"layers": 1},
}
ONLY_FOR = {
    "LatentTransformer": (icl.LengthTask, "needs a task with pause tokens"),
    "FeatureTransformer": (icl.FunctionTask, "needs a task of points"),
    "CompletionTransformer": (icl.CompletionTask, "CompletionTransformer needs"),
}


def public(base):
    return [kind.__name__ for kind in public_subclasses(base)]


@pytest.mark.parametrize("architecture", public(icl.Model))
@pytest.mark.parametrize("name", public(icl.Task))
def test_a_pair_runs_or_says_why_not(name, architecture):
    task = getattr(icl, name)(batch_size=2, **SMALL.get(name, {"length": 3}))
    fitting_task, reason = ONLY_FOR.get(architecture, (icl.Task, ""))
    if not isinstance(task, fitting_task):
        with pytest.raises(icl.UsageError, match=reason):
            getattr(icl, architecture)(task.spec, **ARCHITECTURES[architecture]())
        return
    model = getattr(icl, architecture)(task.spec, **ARCHITECTURES[architecture]())
    icl.check_no_leak(model, task)
    model.training_step(task.batch("train", 0)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert any(parameter.grad.any() for parameter in model.parameters())
    rows = icl.evaluate(task, {"model": model}, examples=2)
    assert rows and all(math.isfinite(row.value) for row in rows)


def test_a_loop_count_from_a_task_that_has_none_is_refused():
    task = icl.FunctionTask()
    model = icl.LoopedTransformer(task.spec, **BLOCK)
    for run in (model, model.training_step):
        with pytest.raises(icl.UsageError, match="needs a task that knows its loop counts"):
            run(task.batch("train", 0))


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_builds_and_claims_only_what_it_evaluates(name):
    recipe = load_recipe(name)
    assert recipe.config["description"] and recipe.config["cost"] and recipe.expectations
    evaluations = {shift: each for key, each in recipe.evaluations.items() for shift, _ in shifted_tasks(recipe, key)}
    for expected in recipe.expectations:
        solvers = evaluations[expected.evaluation]["solvers"]
        assert {expected.predictor, expected.relative_to} <= {"model", None, *solvers}
