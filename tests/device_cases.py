"""Work that must give the same result on an accelerator as on the CPU: `python device_cases.py GROUP DEVICE`.

A group yields its cases as a name and a function of the device. It finds the public classes by itself, so a new one is
covered at once. If that has a required argument of a new name, add a small value to `REQUIRED`.
"""

import inspect
import logging
import sys
import traceback
import warnings
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
from helpers import checkpoint, how_it_ran, plain_trainer, public_subclasses
from lightning import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from pretend_device import WrongDevice, register, seen, using
from torch.utils._pytree import tree_leaves, tree_map_only

import icl_lightning as icl

REQUIRED = {"loops": 2, "least": 1, "most": 3, "start": 1, "end": 3, "size": 2, "length": 2}
SMALL = {"batch_size": 3, "validation_examples": 3, "dims": 2, "points": 4, "facts": 4}
SMALL |= {"rows": 4, "columns": 4, "rank": 2, "layers": 1, "width": 8, "heads": 2}
SMALL |= {"cap": 3, "steps": 2, "trees": 2, "max_iterations": 5, "pool": 2}


def small(kind, *arguments, **settings):
    """An instance with the least work in it."""
    parameters = {}
    for each in kind.__mro__:
        own = inspect.signature(each.__init__).parameters
        parameters = own | parameters
        if "kwargs" not in own:
            break
    values = {name: value for name, value in SMALL.items() if name in parameters}
    values |= {"length": 3, "test_lengths": [4]} if issubclass(kind, icl.LengthTask) else {}
    values |= {"size": 4} if kind is icl.MazeTask else {}
    values |= {"modulus": 5} if kind is icl.ModularAdditionTask else {}
    if kind is icl.DatasetTask:
        tokens = torch.arange(80).view(20, 4) % 7
        values |= {"inputs": tokens, "targets": tokens % 3}
    values |= {name: REQUIRED[name] for name, p in parameters.items() if p.default is p.empty and name in REQUIRED}
    return kind(*arguments, **values | settings)


def family(kind):
    return kind.__module__.partition("families.")[2].partition(".")[0]


def on_first_that_fits(case, tasks):
    """The case on the first task that it does not refuse on the CPU, where every case runs first."""

    def run(device):
        while len(tasks) > 1 and device.type == "cpu":
            with suppress(icl.UsageError):
                return case(tasks[0], device)
            del tasks[0]
            torch.manual_seed(0)
        return case(tasks[0], device)

    return run


def from_device(result, device):
    assert {leaf.device for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.ndim} == {device}
    return result


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def train(kind, settings, task, device):
    """An optimiser step and a validation under Lightning, and then an evaluation."""
    model = small(kind, task.spec, **settings)
    strategy = SingleDeviceStrategy(device, accelerator=AnyDevice())
    trainer = plain_trainer(accelerator="auto", strategy=strategy, max_steps=1, gradient_clip_val=1.0)
    trainer.fit(model, task)
    loss = trainer.callback_metrics["validation/loss"]
    rows = icl.evaluate(task, {"model": model.to(device)}, examples=2)
    return float(loss), [row.value for row in rows], from_device(model.state_dict(), device)


def batches():
    def draw(task, device):
        drawn = from_device([task.batch(split, 3, device) for split in ("train", "test")], device)
        for batch, split in zip(drawn, ("train", "test"), strict=True):
            torch.testing.assert_close(batch.to("cpu"), task.batch(split, 3), atol=0, rtol=0)

    for kind in public_subclasses(icl.Task):
        yield kind.__name__, partial(draw, small(kind))


def tasks():
    for kind in public_subclasses(icl.Task):
        yield kind.__name__, partial(train, icl.Transformer, {}, small(kind))
    decoded = small(icl.CopyTask, format="next_token")
    yield "decoding", partial(train, icl.Transformer, {}, decoded)


def tasks_for(kind):
    """Those of its own family, or two that the core's classes fit."""
    own = [task for task in public_subclasses(icl.Task) if family(kind) and family(task) == family(kind)]
    return [small(task) for task in own or (icl.ParityTask, icl.FunctionTask)]


def models():
    for kind in public_subclasses(icl.Model):
        settings = {"backbone": torch.nn.Tanh()} if kind in (icl.SequenceModel, icl.LoopedModel) else {}
        yield kind.__name__, on_first_that_fits(partial(train, kind, settings), tasks_for(kind))
    options = {"gated": True, "convolution": 2, "gated_mlp": True, "norm": "rms", "tokens": "interleaved"}
    yield "options", partial(train, icl.Transformer, options, small(icl.FunctionTask))
    options = {"injection": False, "gradient_window": 2, "loss_window": 2, "checkpointing": True}
    yield "looped options", partial(train, icl.LoopedTransformer, options, small(icl.ParityTask))
    options = {"loops": icl.RandomLoops(1, 3), "halting": icl.PonderHalting(cap=3)}
    yield "a stop for each position", partial(train, icl.LoopedTransformer, options, small(icl.FunctionTask))
    options = {"loops": icl.FixedLoops(2), "halting": icl.CorrectnessHalting(cap=2), "carry": icl.Carry(), "coda": 1}
    for task, own in (
        (small(icl.MazeTask), {"mask": icl.GridMask(), "heads": 4}),
        (small(icl.SudokuTask), {"mask": icl.SudokuMask(), "heads": 3, "width": 6}),
        (small(icl.SudokuTask, format="candidates"), {"mixer": icl.SudokuSums(), "heads": 1}),
    ):
        yield f"carried on {task.spec.max_length} tokens", partial(train, icl.LoopedTransformer, options | own, task)
    for kind in filter(family, public_subclasses(icl.Positions)):
        sums = small(icl.AdditionTask, format="next_token", unequal=True)
        yield kind.__name__, partial(train, icl.Transformer, {"positions": kind()}, sums)
    products = small(icl.MultiplicationTask, format="next_token", test_lengths=[130])
    yield "near keys", partial(train, icl.Transformer, {"positions": icl.RelativePlaces()}, products)
    for options in ({"machines": 2}, {"sketch": 2}):
        yield f"completion {options}", partial(train, icl.CompletionTransformer, options, small(icl.CompletionTask))


def parts():
    """Every class that plugs into a transformer."""

    plugs = {"mixer": icl.Mixer, "mask": icl.Mask, "positions": icl.Positions, "optimizer": icl.Optimizer}
    plugs |= {"loops": icl.LoopSchedule, "halting": icl.HaltingRule, "injection": icl.Injection}

    def general(base):
        return [each for each in public_subclasses(base) if not family(each)]

    def train_with(parts, task, device):
        settings = {argument: small(part) for argument, part in parts.items()}
        settings |= {"layers": 2, "mixer": [settings.get("mixer", "softmax"), "softmax"]}  # It supports every mask.
        return train(icl.LoopedTransformer, settings, task, device)

    # One model takes a class for each plug at once, which needs far fewer trainings.
    for row in zip_longest(*map(general, plugs.values())):
        chosen = {argument: part for argument, part in zip(plugs, row, strict=True) if part}
        yield ", ".join(part.__name__ for part in chosen.values()), partial(train_with, chosen, small(icl.ParityTask))


def solvers():
    def is_regression(kind):
        return issubclass(kind, icl.PrefixSolver) or family(kind) == "regression"

    def solve(kind, task, device):
        batch = task.batch("test", 0).select(slice(2)).to(device)
        predictions = icl.predict(small(kind).fit(task), batch)
        return from_device((predictions, task.score(predictions, batch)), device)

    for kind in public_subclasses(icl.Solver):
        functions = {"noise": 0.5} if kind is icl.LinearBayes else {"function_pool": 4}
        own = [small(icl.FunctionTask, points=3, **functions)] if is_regression(kind) else tasks_for(kind)
        yield kind.__name__, on_first_that_fits(partial(solve, kind), own)
    for kind in public_subclasses(icl.QueryShift):
        yield kind.__name__, partial(solve, icl.Ridge, small(icl.FunctionTask, queries=small(kind)))


def tools():
    """Analyses of activations, and the other functions that take a model or tensors."""

    def look_inside(kind, settings, task, device):
        model = small(kind, task.spec, **settings).to(device)
        clean, corrupt = (task.batch("test", index).select(slice(2)).to(device) for index in range(2))
        corrupt = corrupt if corrupt.inputs.shape == clean.inputs.shape else clean
        found = icl.capture(model, clean)
        patched = icl.patch(model, corrupt, {"0.state": found["0.state"], "0.mlp": torch.zeros_like})
        effects, shares = icl.indirect_effects(model, clean, corrupt), icl.logit_attribution(model, clean)
        basis = icl.learn_subspace(model, "0.state", [(corrupt, clean)] * 2, rank=2)
        heads = icl.patch_heads(model, corrupt, found, {"0.heads": torch.eye(2, dtype=torch.bool)})
        icl.check_no_leak(model, task)
        paths, lens = icl.path_effects(model, clean, corrupt, "output"), icl.logit_lens(model, clean)
        swapped = icl.swap_subspace(model, "0.state", corrupt, clean, basis)
        return found, patched, heads, effects, shares, paths, lens, swapped

    def probe(device):
        task = small(icl.FunctionTask)
        model, batch = small(icl.Transformer, task.spec).to(device), task.batch("test", 0).select(slice(16))
        return icl.probe(model, batch, batch.targets)

    def shifted_queries(device):
        task = small(icl.FunctionTask, queries=icl.OrthogonalQueries())
        return icl.predict(small(icl.Transformer, task.spec).to(device), task.batch("test", 0).select(slice(2)))

    def predict_rows(device):
        task = small(icl.FunctionTask)
        model = small(icl.Transformer, task.spec).to(device)
        return icl.predict_rows(model, task, torch.randn(3, 2), torch.randn(3), torch.randn(2, 2))

    def eagle(settings, device):
        blocks = [torch.randn(2, *shape).double().to(device) for shape in ((6, 4), (2, 4), (6, 2))]
        return from_device(icl.eagle(*blocks, max_iterations=5, **settings).block, device)

    def compute(machine, name, data, device):
        (end,) = machine().to(device).run([icl.load_program(name, data)], max_steps=2)
        return end.steps, end.pc, from_device(end.state, device)

    yield "inside a transformer", partial(look_inside, icl.Transformer, {}, small(icl.AlgebraTask))
    two_loops = {"halting": icl.FixedHalting(2)}
    yield "inside a looped one", partial(look_inside, icl.LoopedTransformer, two_loops, small(icl.ParityTask))

    def decode(settings, device):
        task = small(icl.CopyTask, format="next_token")
        model = small(icl.LoopedTransformer, task.spec, **settings).to(device).eval()
        prompts = torch.tensor([[task.padding, 0, task.start], [0, 1, task.start]], device=device)
        decoder = model.decoder(torch.tensor([1, 2], device=device))
        with torch.no_grad():
            decoder.feed(prompts)
            decoder.select(torch.tensor([1, 0, 0], device=device))
            return from_device(decoder.feed(prompts.new_zeros(3, 1)), device)

    yield "a cache", partial(decode, {"layers": 3, "mixer": ["softmax", "lstm", "deltanet"], "convolution": 2})
    yield "no cache", partial(decode, {"halting": icl.ConvergenceHalting(cap=2)})
    yield "probe", probe
    yield "shifted queries", shifted_queries
    yield "predict_rows", predict_rows
    for settings in ({}, {"machines": 2}, {"sketch": 2}):
        yield f"eagle {settings}", partial(eagle, settings)
    yield "SUBLEQ", partial(compute, icl.SubleqMachine, "gcd", {"a": 12, "b": 30})
    yield "FLEQ", partial(compute, partial(icl.FleqMachine, size=4), "calculator", {})


def runs():
    """All of `fit`: its callbacks, a checkpoint, a resume and the last evaluation."""

    def fit_and_resume(recipe, device):
        def trainer(**arguments):
            strategy = SingleDeviceStrategy(device, accelerator=AnyDevice())
            return Trainer(**arguments | {"accelerator": "auto", "strategy": strategy})

        with TemporaryDirectory() as folder, patch("icl_lightning.run.trainer.Trainer", trainer):
            icl.fit(recipe, {"trainer.max_steps": 1}, out=folder)
            run = icl.fit(resume=folder, overrides={"trainer.max_steps": 2})
            from_device(checkpoint(folder), torch.device("cpu"))
            assert how_it_ran(folder)["device"] == device.type
            with patch("icl_lightning.run.exports.default_device", lambda _: device):
                lines = list(icl.export_predictions(folder))
            return [row.value for row in run.results], len(lines)

    data, model = {"batch_size": 3, "validation_examples": 3}, {"layers": 1, "width": 8, "heads": 2}
    for task, arguments, kind, solver, metric in (
        ("FunctionTask", {"dims": 2, "points": 4}, "Transformer", "LeastSquares", "error"),
        ("ParityTask", {"length": 3, "test_lengths": [4]}, "LoopedTransformer", "ParityProgram", "exact_match"),
    ):
        recipe = {
            "data": {"class_path": task, "init_args": data | arguments},
            "model": {"class_path": kind, "init_args": model},
            "trainer": {"precision": "32-true", "log_every_n_steps": 1},
            "evaluate": {"standard": {"examples": 3, "solvers": {"solver": solver}, "track": [metric]}},
        }
        yield kind, partial(fit_and_resume, recipe)


def check_training_without_float64(device):
    """As on Apple's GPUs, which a stock trainer picks."""
    seen.has_float64 = False
    with using(device):
        with pytest.raises(WrongDevice):
            torch.zeros(1, dtype=torch.float64).to(device)
        for _, case in tasks():
            case(device)
        for rule in (icl.ConfidenceHalting(), icl.ConvergenceHalting(), icl.LearnedHalting(), icl.OracleHalting()):
            train(icl.LoopedTransformer, {"halting": rule}, small(icl.ParityTask), device)
    print("All trained")


def count_reads(device):
    """Print the steps of `fit` in which the host waits for the device."""

    def trainer(**arguments):
        strategy = SingleDeviceStrategy(device, accelerator=AnyDevice())
        return Trainer(**arguments | {"accelerator": "auto", "strategy": strategy})

    class Counting(Callback):
        def on_train_batch_start(self, trainer, *_):
            if seen.reads and trainer.global_step:
                print(f"waited in step {trainer.global_step}")
            seen.reads = 0

    settings = {"max_steps": 12, "log_every_n_steps": 4, "val_check_interval": 12, "callbacks": [Counting()]}
    recipe = {"data": small(icl.FunctionTask), "model": "Transformer", "model.layers": 1, "model.optimizer": "AdamW"}
    with TemporaryDirectory() as folder, patch("icl_lightning.run.trainer.Trainer", trainer), using(device):
        icl.fit({**recipe, "trainer": {**settings, "precision": "32-true"}}, out=folder)


def check_that_planted_faults_are_caught(device):
    class Faulty(icl.Model):
        def __init__(self, spec, fault):
            super().__init__(spec)
            self.read_out, self.fault = torch.nn.Linear(spec.input_size, spec.output_size), fault

        def forward(self, batch):
            return self.read_out(batch.inputs) + self.fault(batch.inputs[..., :1])

    faults = [
        lambda x: torch.zeros(x.shape),
        lambda x: torch.randn(x.shape, device=x.device, generator=torch.Generator()),
        lambda x: torch.ones(9)[x.argmax(dim=-1, keepdim=True)].to(x.device),
        lambda x: torch.zeros(x.shape).index_put_((torch.arange(len(x)),), x).to(x.device),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: float(x.numpy().sum()),
        lambda x: x.long() @ x.long().mT @ x.long(),
        lambda x: torch.linalg.lstsq(x, x, driver="gelsd").solution,
    ]
    task = small(icl.FunctionTask)
    with using(device):  # CUDA allows an index and a scalar from the CPU.
        train(Faulty, {"fault": lambda x: x[torch.arange(len(x))] * torch.tensor(2.0)}, task, device)
    for fault in faults:
        train(Faulty, {"fault": fault}, task, torch.device("cpu"))
        with pytest.raises(WrongDevice), using(device):
            train(Faulty, {"fault": fault}, task, device)
    print(f"{len(faults)} cases")


def compare(group, device):
    """Run every case on both devices, and report all that fail."""
    cases, failed = list(group()), []
    for name, case in cases:
        try:
            results = []
            for each in (torch.device("cpu"), device):
                torch.manual_seed(0)
                with using(each):
                    results.append(tree_map_only(torch.Tensor, torch.Tensor.cpu, case(each)))
            torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
        except Exception:
            failed.append(name)
            print(f"{name}:\n{traceback.format_exc(limit=-12)}")
    print(f"{len(cases)} cases: {', '.join(name for name, _ in cases)}")
    sys.exit(f"Failed on {device}: {failed}" if failed else 0)


GROUPS = {group.__name__: partial(compare, group) for group in (batches, tasks, models, parts, solvers, tools, runs)}
GROUPS |= {"faults": check_that_planted_faults_are_caught, "mps": check_training_without_float64, "reads": count_reads}

if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if sys.argv[2] == "pretend":
        register()
    GROUPS[sys.argv[1]](torch.device(sys.argv[2], 0))
