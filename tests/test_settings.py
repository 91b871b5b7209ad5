"""No setting is ignored: changing an argument changes an output, or is refused by name.

The classes and their arguments are found by introspection. A new argument needs an entry in `CHANGES`.
"""

import inspect
import zlib
from copy import copy, deepcopy
from itertools import tee
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
import torch
from helpers import HARD_SUDOKU, SUDOKU, public_subclasses
from torch import nn

import icl_lightning as icl
from icl_lightning.core.losses import position_losses

NO_POSITIONS = icl.NoPositions()
USUAL = {
    **{"batch_size": 4, "validation_examples": 2, "dims": 3, "points": 6, "facts": 12, "symbols": 8, "items": 4},
    **{"length": 5, "rows": 4, "columns": 4, "rank": 2, "layers": 1, "width": 8, "heads": 1, "end": 4},
    **{"RampedLoops.start": 1, "DatasetTask.path": "data.npz", "ModularAdditionTask.modulus": 7},
    **{"least": 1, "most": 4, "size": 2, "every": 1, "backbone": nn.Softsign(), "tolerance": 0.2},
    **{"AlgebraTask.structures": ["C3", "C4"], "FunctionMixture.classes": [icl.LinearFunctions(), icl.DecisionTrees()]},
    **{"FixedLoops.loops": 3, "FixedHalting.loops": 3, "PrefixMask.length": 2, "ConfidenceHalting.per": "example"},
    **{
        "MazeTask.size": 4,
        "LearnedPositions.length": 6,
        "RandomizedPositions.length": 512,
        "AbacusPositions.length": 6,
        "CoupledPositions.length": 6,
        "buckets": 6,
        "max_distance": 4,
        "max_iterations": 2,
        "trees": 3,
        "warmup_steps": 1,
        "pool": 2,
        "mean": 4,
        "PoissonLoops.most": 16,
        "inner": 1,
        "steps": 2,
    },
}
"""Small values to start from. A name may be qualified by its class."""

OWN_DATA = {"tokens": 30, "classes": 30, "dataset": [], **dict.fromkeys(("inputs", "targets", "scored"), torch.ones(9))}
CHANGES = {
    # Tasks, and their parts.
    **{"batch_size": 5, "seed": 1, "eval_seed": 1, "validation_examples": 3, "dims": 4, "points": 7, "noise": 0.5},
    **{"functions": icl.QuadraticFunctions(), "inputs": icl.SkewedInputs(), "queries": icl.OrthantExamples()},
    **{"input_scale": 2, "weight_scale": 2, "function_pool": 2, "prompt_pool": 2, "score_from": 2, "score_every": 2},
    **{"sparsity": 1, "depth": 2, "hidden": 3, "weights": [1, 0], "exponent": 1, "share": 1, "freedom": 3},
    **{"FunctionMixture.classes": [icl.QuadraticFunctions()], "curriculum": "one for each key of the difficulty"},
    **{"length": 4, "test_lengths": [3], "pauses": 1, "lengths_per_batch": 1, "pairs": [2, 3], "keys": 9, "values": 3},
    **{"facts": 13, "symbols": 9, "structures": ["C5"], "table": "table.csv", "mix": 0.1, "never_identity": 0},
    **{"mixture": {"standard": 0.5, "holdout": 0.5}, "classes": 20, "labels": 3, "items": 5, "burstiness": 4},
    **{"bursty_share": 0.1, "zipf": 2, "class_seed": 1, "states": 4, "concentration": 0.1, "rows": 5, "columns": 5},
    **{"hidden_rows": 1, "hidden_columns": 1, "rank": 3, "decay": 0.5, "noise_variance": 0.1, "training_scale": 2},
    **{"max_training_norm": 0.01, "group": "C3", "test_length": 7, "modulus": 3, "pool": 3, "vary_density": True},
    **{"MazeTask.size": 5, "test_size": 5, "train_puzzles": "puzzle.txt", "test_puzzles": "puzzle.txt"},
    **{
        "path": "other.npz",
        "held_out_share": 0.3,
        "targets_as": ("numbers", "next_token"),
        "causal": False,
        "ModularAdditionTask.modulus": 8,
    },
    **{f"DatasetTask.{name}": value for name, value in OWN_DATA.items()},
    # Models.
    **{"optimizer": icl.AdamW(), "schedule": icl.RateSchedule(warmup_steps=1), "backbone": nn.Tanh(), "layers": 2},
    **{"width": 16, "heads": 2, "gated": True, "convolution": 2, "mlp_ratio": 3, "gated_mlp": True, "bias": True},
    **{"final_norm": False, "init_std": 0.5, "soft_signs": True, "label_frequencies": 2, "mimetic_init": True},
    **{"mask": (icl.WindowMask(2), icl.PrefixMask(3), icl.FullMask()), "machines": 2, "sketch": 2, "size": 3},
    **{"positions": (NO_POSITIONS, icl.RotaryPositions(), icl.T5Positions(), icl.RandomizedPositions())},
    **{"PrefixMask.length": 3, "post_norm": True, "dropout": 0.5},
    # Mixers.
    **{"log_scaling": True, "product_mask": icl.WindowMask(2), "expand": 1, "state_size": 3, "updates": 3},
    **{"qk_norm": True, "jitter": 3, "negative_eigenvalues": True, "DeltaProduct.negative_eigenvalues": False},
    # Loops.
    **{"loops": icl.FixedLoops(2), "halting": icl.FixedHalting(2), "injection": False, "gradient_window": 1},
    **{"loss_window": 2, "hold": 1, "checkpointing": True, "FixedLoops.loops": 2, "FixedHalting.loops": 2},
    **{"cap": 1, "cap_per_position": 0.01, "tolerance": 100, "weight": 1, "prior": 0.5, "extra": 9, "astray": 1},
    **{"per_position": 0.3, "RampedLoops.start": 2, "end": 2, "increment": 1, "every": 2, "least": 4, "most": 1},
    **{"prelude": 1, "coda": 1, "carry": icl.Carry(), "steps": 3, "exploration": 1, "inner": 2, "threshold": 1e-3},
    **{"mean": 8, "spread": 2, "PoissonLoops.most": 4},
    # Optimisers, schedules, positions and solvers.
    **{"lr": 0.1, "adam_lr": 0.1, "betas": ((0.1, 0.2),), "weight_decay": 1, "momentum": 0.1, "base": 3},
    **{"warmup_steps": 3, "decay_share": 0.3, "RateSchedule.decay": ("cosine", "none"), "LearnedPositions.length": 99},
    **{"trees": 2, "rate": 0.01, "penalty": 9, "signs": True, "max_iterations": 1, "alpha": 1, "neighbours": 1},
    **{"guesses": False, "mechanisms": ["copy"], "epochs": 2, "TrainedNetwork.batch_size": 1, "GreedyTree.depth": 1},
    **{"shared_heads": True, "train_sample": 1, "GatedDeltaProduct.negative_eigenvalues": False},
    **{"stage_steps": 1, "letters": 30, "nodes": 7, "slots": 9},
    **{"unequal": True, "long_carries": 0.5, "short": 3, "buckets": 4, "max_distance": 30, "reach": 1},
    **{"FIREPositions.threshold": 2, "RandomizedPositions.length": 999, "RandomizedPositions.tokens": 20},
    **{"RandomizedPositions.positions": icl.ALiBiPositions(), "AbacusPositions.length": 9},
    **{"CoupledPositions.length": 9},
    **{"per": "position", "ConfidenceHalting.per": ("batch", "position")},  # On this task, None means "example".
}
"""Another value for each argument, or a tuple of several. A `Literal` needs no entry: all of its values are tried."""

FIRST_WEIGHTS = ("init_std", "mimetic_init", "threshold")
REGRESSION, COPY = icl.FunctionTask(dims=3, points=6, batch_size=4), icl.CopyTask(length=3, batch_size=32)
PAUSES = icl.ProductsTask(length=3, slots=3, pauses=2, format="next_token", batch_size=4)
SUMS = icl.AdditionTask(length=3, batch_size=8)
NOISY = icl.FunctionTask(dims=3, points=9, batch_size=4, noise=0.5, function_pool=4)
SOLVED = {"algebra": icl.AlgebraTask(facts=12, batch_size=16), "completion": icl.CompletionTask(batch_size=2)}
SOLVED |= {"computer": icl.FunctionTask(dims=2, points=3, batch_size=1)}
LOOPED = {"loops": icl.FixedLoops(3), "halting": icl.FixedHalting(3)}
SMALL = {"layers": 1, "width": 8, "heads": 2}
TASK_PLUGS = {icl.FunctionClass: "functions", icl.InputDistribution: "inputs", icl.QueryShift: "queries"}
MODEL_PLUGS = {icl.Mixer: "mixer", icl.Mask: "mask", icl.Positions: "positions"}
MODEL_PLUGS |= {icl.Optimizer: "optimizer", icl.RateSchedule: "schedule"}
LOOP_PLUGS = {icl.HaltingRule: "halting", icl.LoopSchedule: "loops", icl.Injection: "injection", icl.Carry: "carry"}
SOLVERS = [kind for kind in public_subclasses(icl.Solver) if kind.__init__ is not object.__init__]
KINDS = SOLVERS + [
    kind for base in (icl.Task, icl.Model, *TASK_PLUGS, *MODEL_PLUGS, *LOOP_PLUGS) for kind in public_subclasses(base)
]


def arguments(kind):
    """A constructor's parameters by name, with those that it passes on in `**kwargs`."""
    found = {}
    for each in (each for each in kind.__mro__ if "__init__" in vars(each)):
        own = inspect.signature(each.__init__).parameters
        found = {**own, **found}
        if "kwargs" not in own or each is nn.Module:
            break
    given = ["self", "spec", "args", "kwargs"] + ["backbone"] * issubclass(kind, icl.Transformer)
    return {name: each for name, each in found.items() if name not in given}


def entries(table, kind):
    """A table's values for the arguments of a class."""
    keys = {
        name: next((key for key in (f"{kind.__name__}.{name}", name) if key in table), None) for name in arguments(kind)
    }
    return {name: table[key] for name, key in keys.items() if key}


def choices(kind, name):
    """The values of an argument's `Literal`, if it has one."""
    annotation = arguments(kind)[name].annotation
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return [value for each in literals for value in get_args(each)]


def task_outputs(task):
    for split, index in (("train", 0), ("train", 1), ("test", 0)):
        batch = task.batch(split, index)
        guess = torch.full((*batch.scored.shape, task.spec.output_size), 0.5)
        losses = position_losses(task.spec.loss, guess, batch.targets, batch.scored)
        yield from (batch.inputs, batch.inputs if batch.queries is None else batch.queries, batch.targets, losses)
    yield torch.tensor([task.spec.input_size, task.spec.causal])
    yield torch.tensor(sum(len(batch.inputs) for batch in task.val_dataloader()))


def model_outputs(kind, settings, task, keeps_weights):
    torch.manual_seed(0)
    model, batch = kind(task.spec, **deepcopy(settings)), task.batch("train", 0)
    # Weights follow from their names. Otherwise a layer that is built and never used would change all the others.
    for name, weight in () if keeps_weights else model.named_parameters():
        nn.init.normal_(weight, std=0.5, generator=icl.generator(zlib.crc32(name.encode())))
    yield icl.predict(model, batch)
    carried = None
    for step in range(3):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):  # noqa: B023
            loss, carried = model.carried_loss(batch, step, carried)
        yield loss.detach()
    if "checkpointing" in settings:  # All that it may change is what is kept for the backward pass.
        yield torch.tensor(len(saved))
    optimizer, scheduler = model.build_optimizer(4)
    for step in range(2):
        optimizer.zero_grad()
        model.carried_loss(batch, step)[0].backward()
        optimizer.step()
        scheduler.step()
    yield icl.predict(model, batch)


def takes_longer_inputs(model):
    try:
        return icl.predict(model, NOISY.batch("train", 0)) is not None
    except icl.UsageError:
        return False


def outputs(kind, settings, keeps_weights):
    """What a user can see of a class, one tensor at a time, so that a comparison stops at the first difference."""
    if issubclass(kind, icl.Task):
        yield from task_outputs(kind(**settings))
    elif issubclass(kind, icl.Solver):
        family = kind.__module__.split(".")[2]
        task = icl.SudokuTask(test_puzzles="hard.txt") if family == "puzzles" else SOLVED.get(family, NOISY)
        yield icl.predict(kind(**settings).fit(task), task.batch("test" if family == "puzzles" else "train", 0))
    elif issubclass(kind, icl.Model):
        task = icl.CompletionTask(rows=4, columns=4, batch_size=4) if "sketch" in arguments(kind) else REGRESSION
        task = PAUSES if kind is icl.LatentTransformer else task
        yield from model_outputs(kind, settings, task, keeps_weights)
    else:
        (plug,) = (name for base, name in (TASK_PLUGS | MODEL_PLUGS | LOOP_PLUGS).items() if issubclass(kind, base))
        part = {plug: kind(**settings)}
        if plug in TASK_PLUGS.values():
            yield from task_outputs(icl.FunctionTask(dims=4, points=6, batch_size=8, **part))
        elif plug in MODEL_PLUGS.values():
            task = SUMS if "families" in kind.__module__ and plug == "positions" else REGRESSION
            if plug == "positions" and task is REGRESSION:  # More room shows only on longer inputs.
                yield torch.tensor(takes_longer_inputs(icl.Transformer(REGRESSION.spec, **SMALL, **part)))
            yield from model_outputs(
                icl.Transformer,
                {**SMALL, "heads": 1, "schedule": icl.RateSchedule(warmup_steps=1), **part},
                task,
                keeps_weights,
            )
        else:
            part |= {"halting": icl.ConvergenceHalting(tolerance=0.7)} if plug == "carry" else {}  # Some stop.
            yield from model_outputs(icl.LoopedTransformer, SMALL | part, COPY, keeps_weights)


def ignored(kind, names=None, **beside):
    """The changes to these arguments that have no effect and are not refused by name."""
    usual = entries(USUAL, kind) | (LOOPED if issubclass(kind, icl.LoopedModel) else {}) | beside
    usual |= {"checkpointing": False} if issubclass(kind, icl.LoopedModel) else {}
    before = {keeps: tee(outputs(kind, usual, keeps), 1)[0] for keeps in (False, True)}
    found, changes = [], entries(CHANGES, kind)
    for name in arguments(kind) if names is None else names:
        assert name in changes or choices(kind, name), f"Add a value for {kind.__name__}'s {name} to CHANGES."
        values = changes.get(name, tuple(choices(kind, name)))
        values = values if isinstance(values, tuple) else [values]
        if name == "curriculum":  # A task with nothing to lower must refuse one.
            values = [icl.RampCurriculum({key: 2}, {key: 1}, 9) for key in kind(**usual).difficulty or ["length"]]
        for value in values:
            if value == usual.get(name, arguments(kind)[name].default):
                continue
            keeps = name in FIRST_WEIGHTS
            pairs = zip(copy(before[keeps]), outputs(kind, usual | {name: value}, keeps), strict=True)
            try:
                if all(old.shape == new.shape and torch.allclose(old, new, atol=1e-6) for old, new in pairs):
                    found.append((name, value))
            except icl.UsageError as error:
                assert name in str(error), f"{name}={value} is refused, but not by name: {error}"
                next(copy(before[keeps]))  # The usual settings are not what was refused.
    return found


@pytest.fixture(autouse=True)
def table():
    Path("table.csv").write_text("0,1,2,3\n1,0,3,2\n2,3,0,1\n3,2,1,0\n")
    Path("puzzle.txt").write_text(SUDOKU)
    Path("hard.txt").write_text(HARD_SUDOKU)
    for seed, name in enumerate(("data.npz", "other.npz")):
        np.savez(name, inputs=(tokens := np.random.default_rng(seed).integers(9, size=(90, 3))), targets=8 - tokens)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_argument_acts_or_is_refused(kind):
    assert ignored(kind) == []


@pytest.mark.parametrize("mixer", choices(icl.Transformer, "mixer"))
def test_a_transformers_arguments_act_on_each_mixer_or_are_refused(mixer):
    names = ["mask", "positions", "gated", "heads", "bias", "convolution", "init_std"]
    assert ignored(icl.Transformer, names, mixer=mixer, mlp_ratio=0) == []
    assert ignored(icl.Transformer, ["positions"], mixer=mixer, positions=NO_POSITIONS) == []


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (kind, name, value)
        for kind in public_subclasses(icl.Task)
        for name in arguments(kind)
        for value in choices(kind, name)
        if value != arguments(kind)[name].default
    ],
)
def test_a_tasks_arguments_act_in_each_format_and_distribution_or_are_refused(kind, name, value):
    if value in ("chain", "staged") and kind.chain is icl.LengthTask.chain:
        with pytest.raises(icl.UsageError, match="defines `chain`"):
            kind(format=value)
        return
    own = [each for each in arguments(kind) if each not in arguments(icl.Task) and not choices(kind, each)]
    assert ignored(kind, own, **{name: value}) == []


@pytest.mark.parametrize(
    ("kind", "names", "beside"),
    [
        *((kind, ["cap_per_position"], {"cap": 3}) for kind in KINDS if "cap_per_position" in arguments(kind)),
        *((icl.FeatureTransformer, None, {"mixer": mixer}) for mixer in choices(icl.FeatureTransformer, "mixer")),
        (icl.RateSchedule, ["decay_share"], {"decay": "none"}),
        (icl.Transformer, ["gated_mlp", "norm", "bias"], {"mlp_ratio": 0}),
        (icl.Transformer, ["norm"], {"final_norm": False}),
        (icl.LoopedTransformer, ["loss_window", "hold", "gradient_window"], {"halting": icl.PonderHalting(cap=3)}),
        (icl.FunctionTask, None, {"functions": icl.LinearClassifiers()}),
        (icl.FunctionTask, None, {"prompt_pool": 5}),
        (icl.FunctionTask, None, {"queries": icl.RepeatedQueries()}),
        (icl.AlgebraTask, ["table"], {"structures": None, "symbols": 10}),
        (icl.AlgebraTask, ["structures"], {"structures": None, "table": "table.csv"}),
        (icl.CompletionTask, ["training_scale"], {"max_training_norm": 100}),
    ],
)
def test_an_argument_that_another_could_make_idle_acts_or_is_refused(kind, names, beside):
    assert ignored(kind, names, **beside) == []


def test_the_walk_finds_what_is_ignored_and_what_has_no_entry():
    class Careless(icl.Transformer):
        def __init__(self, spec, *, gated=False, colour="red", **kwargs):
            gate = nn.Linear(8, 1) if gated else None  # It draws random numbers, and is never used.
            super().__init__(spec, **kwargs)
            self.gate = gate

    assert ignored(Careless, ["gated", "bias"]) == [("gated", True)]
    with pytest.raises(AssertionError, match="colour"):
        ignored(Careless, ["colour"])
