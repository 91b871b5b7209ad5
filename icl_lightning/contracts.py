"""All that tasks and models know of each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from icl_lightning.errors import UsageError


class Batch(NamedTuple):
    """Examples, with one target for each position. Read the fields by name: releases may add optional ones.

    Attributes:
        inputs: Tokens (example, position), or vectors (example, position, feature).
        targets: Classes (example, position), or vectors (example, position, output).
        scored: Booleans (example, position): where the loss and the metrics look.
        loops: The loop count that each example needs (example,), where the task knows it.
        divisor: What to divide the summed loss by, if this is one part of a larger batch.
    """

    inputs: Tensor
    targets: Tensor
    scored: Tensor
    loops: Tensor | None = None
    divisor: Tensor | None = None

    def select(self, examples: slice) -> "Batch":
        """Some of the examples, as a batch of their own."""
        return Batch(*(field[examples] if field is not None and field.ndim else None for field in self))  # type: ignore[arg-type]

    def to(self, device: torch.device | str) -> "Batch":
        """The same batch on a device."""
        return Batch(*(None if field is None else field.to(device) for field in self))  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What a model must know of a task to build its read-in, read-out and loss.

    Attributes:
        inputs: Whether a position holds a token or a vector.
        input_size: The vocabulary, or the number of features.
        output_size: The number of classes, or of outputs.
        loss: What training minimises at the scored positions.
        max_length: The most positions that an example has.
        label_size: How many of the last features hold the answer to the position before.
        causal: Whether later inputs give away earlier answers, so that a model must not look ahead.
    """

    inputs: Literal["tokens", "vectors"]
    input_size: int
    output_size: int
    loss: Literal["squared_error", "cross_entropy"]
    max_length: int
    label_size: int = 0
    causal: bool = True


Predictor: TypeAlias = Callable[[Batch], Tensor]
"""A model or a solver: from a batch to predictions or logits (example, position, output)."""


def check_predictions(spec: Spec, predictions: Tensor, batch: Batch) -> None:
    """Refuse shapes that would broadcast into a meaningless loss."""
    shape = (*batch.scored.shape, spec.output_size)
    wanted = {"predictions": shape, "targets": shape[:2] if spec.loss == "cross_entropy" else shape}
    for name, tensor in (("predictions", predictions), ("targets", batch.targets)):
        if tensor.shape != wanted[name]:
            raise UsageError(f"The {name} have shape {tuple(tensor.shape)}, but the task's spec needs {wanted[name]}.")
