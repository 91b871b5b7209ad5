"""One pass of a predictor outside training: in evaluation mode, on its own device, and with seeded noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.plugins import DoublePrecision
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Predictor, call
from icl_lightning.core.randomness import seeded


@torch.no_grad()
def teacher_forced(predictor: Predictor, batch: Batch) -> Tensor:
    """The outputs for the inputs as they are, with any true answer that they hold. They are on the batch's device."""
    with evaluating(predictor, batch) as moved:
        return call(predictor, moved).to(batch.inputs.device)


@contextmanager
def evaluating(predictor: object, batch: Batch) -> Iterator[Batch]:
    """Seed the noise, and put a module in evaluation mode. Gives the batch on the module's device, in its precision."""
    modules = list(predictor.modules()) if isinstance(predictor, nn.Module) else []
    modes = [module.training for module in modules]
    if modules:
        weight = next(modules[0].eval().parameters(), batch.inputs)
        batch = batch.to(weight.device)
        if weight.dtype == torch.float64:
            batch = DoublePrecision().convert_input(batch)
    try:
        with seeded(batch.seed, batch.inputs.device):
            yield batch
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
