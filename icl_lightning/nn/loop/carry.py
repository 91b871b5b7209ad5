"""Deep supervision, as in HRM and TRM: an example stays in its slot of the batch, and each step goes on looping it.

The state between two steps has no gradient. So a step costs a few loops, and yet trains on states that took many.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.core.carried import Carried, filled
from icl_lightning.core.contracts import Batch
from icl_lightning.core.model import divisor
from icl_lightning.errors import check_range

_EXAMPLE_FIELDS = ("inputs", "targets", "scored", "loops", "latents")


class Carry(Recorded):
    """A slot takes a new example once the model's halting rule stops its own, or after `steps` steps.

    Args:
        steps: The most optimiser steps that one example stays.
        exploration: The share of examples that must first stay a random number of steps, from 2 to `steps`. On those,
            the model learns to hold its answer, and the stop head sees what follows a wrong stop.
    """

    def __init__(self, *, steps: int = 16, exploration: float = 0.1) -> None:
        self.steps = check_range("steps", steps, 2, 100_000)
        self.exploration = check_range("exploration", exploration, 0, 1)

    def refill(self, carried: Carried | None, batch: Batch, step: int, padding: int | None) -> tuple[Batch, Carried]:
        """This step's examples, and their slots. A free slot takes the batch's example in its place, at `age` 0."""
        if not carried or len(carried["slot"]) < len(batch.inputs):
            carried = {"slot": torch.arange(len(batch.inputs), device="cpu")}
        batch = filled(batch, len(carried["slot"]))
        fresh = {name: field for name in _EXAMPLE_FIELDS if (field := getattr(batch, name)) is not None}
        least = _draw_least_stays(carried["slot"], self.steps, self.exploration, batch.seed, step)
        fresh["least"] = least.to(batch.inputs.device, non_blocking=True)
        fresh["age"] = torch.zeros_like(fresh["least"])
        slots = _merged(carried, fresh, padding) if "free" in carried else fresh
        slots["slot"] = carried["slot"]
        if most_loops := _most_loops(carried, batch):
            # The bound is carried as a shape, which even a compiled step can read without waiting for the device.
            slots["loop_room"] = batch.scored.new_zeros(len(least), most_loops)
        examples: dict[str, Any] = {name: slots.get(name) for name in _EXAMPLE_FIELDS}
        return batch._replace(**examples, divisor=divisor(batch), most_loops=most_loops), slots

    def advance(self, slots: Carried, hidden: Tensor, stopped: Tensor) -> Carried:
        """What a step hands on, given its last state and whether the rule stops there (example,)."""
        age = slots["age"] + 1
        free = (age >= self.steps) | (stopped & (age >= slots["least"]))
        return slots | {"hidden": hidden.detach(), "age": age, "free": free}


def _most_loops(carried: Carried, batch: Batch) -> int | None:
    """A bound on the task's loop counts, of the carried examples and of the batch's."""
    if batch.most_loops is None or "loops" not in carried:
        return batch.most_loops
    before = carried["loop_room"].shape[1] if "loop_room" in carried else int(carried["loops"].max())
    return max(batch.most_loops, before)


def _merged(carried: Carried, fresh: Carried, padding: int | None) -> Carried:
    """The fresh examples in the free slots, and the carried ones in the others."""
    if padding is not None:
        length = max(fresh["inputs"].shape[1], carried["inputs"].shape[1])
        fresh, carried = _padded(fresh, length, padding), _padded(carried, length, padding)
    if any(name not in carried or carried[name].shape != fresh[name].shape for name in fresh):
        return fresh  # A curriculum has changed the size, so every slot starts anew.
    free = carried["free"]
    merged = {name: new.where(free.view(-1, *[1] * (new.ndim - 1)), carried[name]) for name, new in fresh.items()}
    return merged | {"hidden": carried["hidden"]}


def _padded(slots: Carried, length: int, padding: int) -> Carried:
    def pad(values: Tensor, filler: int) -> Tensor:
        return F.pad(values, (0, 0) * (values.ndim - 2) + (0, length - values.shape[1]), value=filler)

    fillers = {"inputs": padding, "targets": 0, "scored": 0, "hidden": 0}
    return {name: pad(values, fillers[name]) if name in fillers else values for name, values in slots.items()}


# As an operator, this is opaque to the compiler, so that one graph serves every step.
@torch.library.custom_op("icl_lightning::draw_least_stays", mutates_args=())
def _draw_least_stays(slots: Tensor, steps: int, exploration: float, seed: int, step: int) -> Tensor:
    """The steps that a new example must stay in each slot. They do not depend on how the batch is split."""
    draws = np.random.default_rng([step, 3, seed]).random((int(slots.max()) + 1, 2))
    chance, share = torch.from_numpy(draws)[slots].T
    return (2 + share * (steps - 1)).long() * (chance < exploration)


_draw_least_stays.register_fake(lambda slots, *_: torch.empty_like(slots))
