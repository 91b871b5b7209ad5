"""All that tasks, models and solvers know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.core.losses import Loss
from icl_lightning.errors import UsageError


class Batch(NamedTuple):
    """Examples, with one target for each position. Read the fields by name: releases may add optional ones.

    Attributes:
        inputs: Tokens (example, position), or vectors (example, position, feature).
        targets: Classes (example, position), or vectors (example, position, output).
        scored: Booleans (example, position): where the loss and the metrics look.
        loops: The loop count that each example needs (example,), where the task knows it.
        divisor: What to divide the summed loss by, if this is one part of a larger batch.
        queries: Shaped as the inputs. If given, position k is predicted from the inputs before it and `queries[:, k]`.
        latents: What each example was made from (example, parameter), for oracles and analyses. No model reads it.
        seed: The seed of the training stream, for what else is drawn in a step, such as a loop count.
        most_loops: A bound on `loops`. `to` notes it while they are on the CPU, so that no step waits for a GPU.
    """

    inputs: Tensor
    targets: Tensor
    scored: Tensor
    loops: Tensor | None = None
    divisor: Tensor | None = None
    queries: Tensor | None = None
    latents: Tensor | None = None
    seed: int = 0
    most_loops: int | None = None

    def select(self, examples: slice | Tensor) -> "Batch":
        """Some of the examples, as a batch of their own."""
        return self._map(lambda field: field[examples] if field.ndim else None)

    def to(self, device: torch.device | str) -> "Batch":
        """The same batch on a device."""
        moved = self._map(lambda field: _moved(field, torch.device(device)))
        if self.loops is not None and self.loops.is_cpu and len(self.loops):
            return moved._replace(most_loops=max(int(self.loops.max()), self.most_loops or 0))
        return moved

    def _map(self, change: Callable[[Tensor], Tensor | None]) -> "Batch":
        return Batch(*(change(field) if isinstance(field, Tensor) else field for field in self))  # type: ignore[arg-type]


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "cpu" and device.type == "cuda":  # From pinned memory, the copy waits for no kernel.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What a model must know of a task to build its read-in, read-out and loss.

    Attributes:
        inputs: Whether a position holds a token or a vector.
        input_size: The vocabulary, or the number of features.
        output_size: The number of classes, or of outputs: the loss's `outputs` for each target.
        loss: What training minimises at the scored positions: a `Loss`, or the short name of one of ours.
        max_length: The most positions that an example has.
        label_size: How many of the last features hold the answer to the position before.
        causal: Whether later inputs give away earlier answers, so that a model must not look ahead.
        answer_token: The token at which the answer starts, if the task has one.
        padding_token: The token that fills rows to one length, if the task has one.
        autoregressive: Whether the inputs after `answer_token` are the answer, which evaluation has to decode.
        stop_token: The token that ends an answer, at which `generate` stops.
        pause_token: The token that says nothing, and only gives a model one more position to compute at.
        places: From tokens (example, position) to a whole number for each, such as a digit's significance, for the
            positions that ask. It must read no later token of an answer. A frozen dataclass is stored with a model.
    """

    inputs: Literal["tokens", "vectors"]
    input_size: int
    output_size: int
    loss: Literal["squared_error", "absolute_error", "cross_entropy"] | Loss
    max_length: int
    label_size: int = 0
    causal: bool = True
    answer_token: int | None = None
    padding_token: int | None = None
    autoregressive: bool = False
    stop_token: int | None = None
    pause_token: int | None = None
    places: Callable[[Tensor], Tensor] | None = None

    @property
    def classifies(self) -> bool:
        """Whether the targets are classes, and the predictions logits."""
        return self.loss.classifies if isinstance(self.loss, Loss) else self.loss == "cross_entropy"

    @property
    def target_size(self) -> int:
        """That of a point prediction, which is all that a solver needs to give."""
        return self.output_size // getattr(self.loss, "outputs", 1)

    def point(self, predictions: Tensor) -> Tensor:
        """The point predictions among a predictor's outputs."""
        blocks = predictions.split(self.target_size, dim=-1)
        return blocks[getattr(self.loss, "point", 0) % len(blocks)]

    @property
    def reveals_answers(self) -> bool:
        """Whether a row, as it is scored, holds answers in its later inputs. Decoding shows a model none."""
        return self.causal and not self.autoregressive

    def regions(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Booleans (example, position), from the inputs alone: what is not padding, and where the answer is read."""
        present = torch.ones(inputs.shape[:2], dtype=torch.bool, device=inputs.device)
        if self.padding_token is not None:
            present = inputs != self.padding_token
        if self.answer_token is None:
            return present, present
        return present, present & ((inputs == self.answer_token).cumsum(dim=-1) > 0)


Predictor: TypeAlias = Callable[[Batch], Tensor]
"""A model or a solver: from a batch to predictions or logits (example, position, output)."""


class Solver(Recorded, ABC):
    """A predictor with nothing to train, which a recipe can name."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """Predictions (example, position, output)."""

    def fit(self, task: Any) -> Self:
        """Take note of the task that the model was trained on. A recipe calls this, and most solvers ignore it."""
        return self


def call(predictor: Predictor, batch: Batch) -> Tensor:
    """A predictor's output. One that does not declare `reads_queries` gets a call for each position of them."""
    if batch.queries is None or getattr(predictor, "reads_queries", False):
        return predictor(batch)
    return query_by_query(predictor, batch)


def query_by_query(predictor: Predictor, batch: Batch) -> Tensor:
    """Predict shifted queries with one pass for each position, in which the query replaces that position's input."""
    assert batch.queries is not None
    columns = []
    for position in range(batch.inputs.shape[1]):
        inputs = batch.inputs.clone()
        inputs[:, position] = batch.queries[:, position]
        scored = batch.scored & (torch.arange(inputs.shape[1], device=inputs.device) == position)
        columns.append(predictor(batch._replace(inputs=inputs, scored=scored, queries=None))[:, position])
    return torch.stack(columns, dim=1)


def check_predictions(spec: Spec, predictions: Tensor, batch: Batch) -> None:
    """Refuse shapes that would broadcast into a meaningless loss."""
    shape = (*batch.scored.shape, spec.target_size)
    outputs = shape if predictions.shape == shape else (*shape[:2], spec.output_size)
    wanted = {"predictions": outputs, "targets": shape[:2] if spec.classifies else shape}
    for name, tensor in (("predictions", predictions), ("targets", batch.targets)):
        if tensor.shape != wanted[name]:
            raise UsageError(f"The {name} have shape {tuple(tensor.shape)}, but the task's spec needs {wanted[name]}.")
