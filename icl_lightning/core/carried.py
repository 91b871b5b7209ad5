"""Where a `Trainer` keeps the state that one step hands to the next, and how a checkpoint stores it."""

from typing import TypeAlias

import torch
from lightning import Trainer
from torch import Tensor

from icl_lightning.core.contracts import Batch
from icl_lightning.core.hardware import from_all_ranks

Carried: TypeAlias = dict[str, Tensor]
"""Tensors without gradient, by name. Each has the batch's examples as its first axis.

`slot` holds each example's index in the whole batch. It stays on the CPU.
"""


class CarriedParts:
    """One state for each of this rank's parts of a batch, which take turns.

    A checkpoint holds the whole batch's, so that a run can resume on other devices or under another accumulation.
    """

    def __init__(self, stored: Carried | None = None) -> None:
        self.stored, self.turn = stored or {}, 0
        self.parts: dict[int, Carried] = {}

    def take(self, trainer: Trainer, batch: Batch) -> Carried:
        """What this part of the batch left in the step before. At first, that is only its slots' numbers."""
        own = trainer.accumulate_grad_batches
        self.turn %= own
        index, parts = trainer.global_rank * own + self.turn, trainer.world_size * own  # Among all ranks' parts.
        carried = self.parts.get(self.turn)
        if carried is None:
            carried = {name: whole[index::parts].to(batch.inputs.device) for name, whole in self.stored.items()}
        if any(len(values) != len(batch.inputs) for values in carried.values()):  # The batch size has changed.
            carried = {}
        return carried | {"slot": index + parts * torch.arange(len(batch.inputs), device="cpu")}

    def put(self, carried: Carried) -> None:
        self.parts[self.turn] = carried
        self.turn += 1

    def whole(self, trainer: Trainer) -> Carried:
        """All ranks' parts, joined on the CPU. Every rank must call this."""
        if not self.parts:
            return self.stored
        own = [{name: values.cpu() for name, values in part.items()} for part in self.parts.values()]
        by_rank = from_all_ranks(own, trainer)
        joined = {name: torch.cat([part[name] for parts in by_rank for part in parts]) for name in own[0]}
        order = joined.pop("slot").argsort()
        return {name: values[order] for name, values in joined.items()}


def filled(batch: Batch, slots: int) -> Batch:
    """An example for every slot. The short batch at the end of an epoch repeats its own."""
    return batch.select(torch.arange(slots) % len(batch.inputs)) if len(batch.inputs) < slots else batch
