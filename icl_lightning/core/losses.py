"""Losses: what training minimises at the scored positions."""

from abc import ABC, abstractmethod
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import UsageError, suggest


class Loss(Recorded, ABC):
    """A task's own loss, for `Spec(loss=...)`. Two are equal if their classes and settings are."""

    classifies = False
    """Whether targets are classes (example, position), and not vectors (example, position, output)."""

    outputs = 1
    """The outputs that it needs for each target. A prediction holds so many blocks, each of the targets' size."""

    point = 0
    """Which of those blocks is the point prediction, whose error is reported."""

    metric = "loss"
    """What it is called in the results."""

    @abstractmethod
    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The loss at each position (example, position), from float32 predictions (example, position, output)."""

    def scores(self, predictions: Tensor, batch: Any) -> dict[str, Any]:
        """Further metrics, as `Task.score` returns them."""
        return {}

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in vars(self).items() if key != "_constructor_call")
        return f"{type(self).__name__}({settings})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loss) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class SquaredError(Loss):
    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions - targets).square().mean(dim=-1)


class AbsoluteError(Loss):
    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions - targets).abs().mean(dim=-1)


class CrossEntropy(Loss):
    classifies = True

    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        logits = rearrange(predictions, "example position output -> example output position")
        return F.cross_entropy(logits, targets, reduction="none")


_SHORT_NAMES = {"squared_error": SquaredError(), "absolute_error": AbsoluteError(), "cross_entropy": CrossEntropy()}


def as_loss(loss: str | Loss) -> Loss:
    """A loss, from itself or from its short name."""
    if isinstance(loss, Loss):
        return loss
    if loss not in _SHORT_NAMES:
        advice = suggest(str(loss), _SHORT_NAMES)
        raise UsageError(f"Unknown loss {loss!r}. {advice} For another, give the Spec an instance of icl.Loss.")
    return _SHORT_NAMES[loss]


def position_losses(loss: str | Loss, predictions: Tensor, targets: Tensor, scored: Tensor) -> Tensor:
    """(example, position), with zeros where nothing is scored."""
    # An unscored target may be anything, such as -1 or NaN, and must not reach the gradient.
    predictions = predictions.float().where(scored.unsqueeze(-1), 0)
    losses = as_loss(loss)(predictions, targets.where(scored if targets.ndim == 2 else scored.unsqueeze(-1), 0))
    if losses.shape != scored.shape:
        raise UsageError(f"{loss} must return (example, position), {tuple(scored.shape)}, not {tuple(losses.shape)}.")
    return losses.where(scored, 0)
