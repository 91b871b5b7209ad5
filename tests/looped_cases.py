"""Looped models that must train on two processes as on one. A rank runs `python looped_cases.py plain|compiled`."""

import logging
import os
import sys
import warnings
from functools import partialmethod

import torch
from helpers import plain_trainer
from torch import nn
from torch._dynamo.utils import counters

import icl_lightning as icl
from icl_lightning.run.trainer import Compiler


class SGD(icl.Optimizer):
    """Adam and Muon would hide a gradient of the wrong scale."""

    def build(self, matrices, others):
        return torch.optim.SGD(matrices + others, lr=0.1)


class MeanOfAllowed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.value, self.gain = nn.Linear(width, width), nn.Parameter(torch.ones(width))

    def forward(self, hidden, allowed):
        return self.gain * (allowed.to(hidden.dtype) / allowed.sum(dim=-1, keepdim=True) @ self.value(hidden))


class OwnMixer(icl.Mixer):
    def build(self, shape):
        return MeanOfAllowed(shape.width)


CASES = {
    "plain": {},
    "no injection": {"injection": False},
    "gradient window": {"gradient_window": 2},
    "window that reaches the read-in on one rank": {"injection": False, "gradient_window": 3},
    "window that reaches it on none": {"injection": False, "gradient_window": 1, "loops": icl.FixedLoops(3)},
    "loss window": {"loss_window": 3},
    "hold": {"hold": 2, "gradient_window": 2},
    "checkpointing": {"checkpointing": True, "injection": False, "gradient_window": 3, "loss_window": 2},
    "random loops": {"loops": icl.RandomLoops(1, 4)},
    "extra and astray": {"loops": icl.TaskLoops(extra=2, astray=0.5)},
    "learned stop": {"halting": icl.LearnedHalting(cap=4), "hold": 1},
    "learned stop in a window": {"halting": icl.LearnedHalting(cap=4), "injection": False, "gradient_window": 2},
    "ponder": {"halting": icl.PonderHalting(cap=4), "loops": icl.ProportionalLoops(0.5), "checkpointing": True},
    "ponder with one loop": {"halting": icl.PonderHalting(cap=4), "loops": icl.RampedLoops(1, 2, every=1)},
    "joined": {"injection": icl.JoinedInjection(), "prelude": 1, "coda": 1, "loops": icl.PoissonLoops(2, most=3)},
    "progressive": {"injection": icl.AddedInjection(start="learned"), "loops": icl.ProgressiveLoops(4), "hold": 1},
    "carried": {
        **{"injection": icl.NestedInjection(inner=1), "carry": icl.Carry(steps=2, exploration=0.5), "post_norm": True},
        **{"halting": icl.CorrectnessHalting(cap=4), "gradient_window": 1},
    },
    "own mixer": {"mixer": OwnMixer(), "heads": 1, "mask": icl.FullMask()},
    "own mixer with a learned stop": {
        "mixer": OwnMixer(),
        "heads": 1,
        "halting": icl.LearnedHalting(cap=4),
        "checkpointing": True,
    },
}
COMPILED = ["own mixer with a learned stop"]
STEPS = 3


def task():
    """Three examples, so that the ranks differ in their numbers of examples and of loops."""
    return icl.ParityTask(length=6, test_lengths=[6], batch_size=3, validation_examples=3)


def first_model(name):
    torch.manual_seed(0)
    return icl.LoopedTransformer(task().spec, layers=1, width=8, optimizer=SGD(), **{"heads": 2} | CASES[name])


def train(name, **arguments):
    """The trained weights, whole, and the validation loss."""
    model, trainer = first_model(name), plain_trainer(max_steps=STEPS, inference_mode=False, **arguments)
    trainer.fit(model, task())
    return dict(trainer.strategy.lightning_module_state_dict()), float(trainer.callback_metrics["validation/loss"])


if __name__ == "__main__":
    from icl_lightning.run.sharding import ShardedStrategy

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # Tracing is what meets DDP and sharding. Generating C++ as well would take minutes.
    nn.Module.compile = partialmethod(nn.Module.compile, backend="aot_eager")
    compiles, results = sys.argv[1] == "compiled", {}
    for name in COMPILED if compiles else CASES:
        for strategy in ("ddp", ShardedStrategy(ranks=2)):
            print(name, strategy, flush=True)
            torch.compiler.reset()
            graphs, callbacks = counters["stats"]["unique_graphs"], [Compiler(task())] if compiles else []
            results[name, strategy == "ddp"] = train(name, devices=2, strategy=strategy, callbacks=callbacks)
            assert (counters["stats"]["unique_graphs"] > graphs) == compiles
    if os.environ["LOCAL_RANK"] == "0":
        torch.save(results, "results.pt")
    torch.distributed.destroy_process_group()
