"""Deep supervision, as in HRM and TRM: an example stays in its slot of the batch, and each step goes on looping it.

The state between two steps has no gradient. So a step costs a few loops, and yet trains on states that took many.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.core.carried import Carried
from icl_lightning.core.contracts import Batch
from icl_lightning.errors import check_range

EXAMPLE_FIELDS = ("inputs", "targets", "scored", "loops", "latents")


class Carry(Recorded):
    """A slot takes a new example once the model's halting rule stops its own, or after `steps` steps.

    Args:
        steps: The most optimiser steps that one example stays.
        exploration: The share of examples that must first stay a random number of steps, from 2 to `steps`. On those,
            the model learns to hold its answer, and the stop head sees what follows a wrong stop.
    """

    def __init__(self, *, steps: int = 16, exploration: float = 0.1) -> None:
        check_range("steps", steps, 2, 100_000)
        check_range("exploration", exploration, 0, 1)
        self.steps, self.exploration = steps, exploration

    def refill(self, carried: Carried | None, batch: Batch, padding: int | None) -> Carried:
        """The slots of this step. A free one takes the batch's example in its place, and has an `age` of 0."""
        slots = {name: each for name in EXAMPLE_FIELDS if (each := getattr(batch, name)) is not None}
        slots["age"] = age = torch.zeros_like(batch.scored[:, 0], dtype=torch.long)
        explores = torch.rand(len(age), device=age.device) < self.exploration
        slots["least"] = torch.randint_like(age, 2, self.steps + 1) * explores
        if carried is not None and padding is not None:
            length = max(each["inputs"].shape[1] for each in (slots, carried))
            slots, carried = _padded(slots, length, padding), _padded(carried, length, padding)
        if carried is None or any(name not in carried or carried[name].shape != slots[name].shape for name in slots):
            return slots  # At the first step, or where a curriculum has changed the size, every slot starts anew.
        free = carried["free"]
        slots = {name: each.where(free.view(-1, *[1] * (each.ndim - 1)), carried[name]) for name, each in slots.items()}
        return slots | {"hidden": carried["hidden"]}

    def advance(self, slots: Carried, hidden: Tensor, stopped: Tensor) -> Carried:
        """What a step hands on, given its last state and whether the rule stops there (example,)."""
        age = slots["age"] + 1
        free = (age >= self.steps) | (stopped & (age >= slots["least"]))
        return slots | {"hidden": hidden.detach(), "age": age, "free": free}


def _padded(slots: Carried, length: int, padding: int) -> Carried:
    def pad(values: Tensor, filler: int) -> Tensor:
        return F.pad(values, (0, 0) * (values.ndim - 2) + (0, length - values.shape[1]), value=filler)

    fillers = {"inputs": padding, "targets": 0, "scored": 0, "hidden": 0}
    return {name: pad(each, fillers[name]) if name in fillers else each for name, each in slots.items()}
