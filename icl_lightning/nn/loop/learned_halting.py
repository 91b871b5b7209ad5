"""Halting rules that are trained with the model. An example stops at the first loop whose stop logit is positive."""

import math
from abc import abstractmethod
from copy import deepcopy
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.core.hardware import full_precision
from icl_lightning.errors import UsageError, check_choice, check_range
from icl_lightning.nn.loop.halting import HaltingRule, LoopState, at_positions, prefer_later


class Trajectory(NamedTuple):
    """What happened in the loops of one training step. Column t is the state after t + 1 loops.

    Attributes:
        logits: The rule's stop logits (example, loop).
        losses: The task's loss (example, loop): the mean over the example's scored positions.
        ran: Booleans (example, loop): the loops that the example ran. Elsewhere logits and losses are 0.
        needed: The loop count that the task gives each example (example,), if it knows one.
        scale: The size of the task's loss when all outputs are zero (example,), which is what a guess costs.
        right: In a task with classes, booleans (example, loop): whether every scored position is right.
        carried: Whether examples may have run loops in earlier steps, as they do under a `Carry`.
    """

    logits: Tensor
    losses: Tensor
    ran: Tensor
    needed: Tensor | None
    scale: Tensor
    right: Tensor | None = None
    carried: bool = False


class TrainableHalting(HaltingRule):
    """A rule with parameters, which are stored with the model's. A subclass defines `build`, `forward` and `loss`."""

    replaces_loss = False
    """Whether the rule's loss trains the answers too, in place of the loss after the last loop."""

    @abstractmethod
    def build(self, width: int) -> None:
        """Create the parameters. The model calls this once, with the size of its hidden state."""

    @abstractmethod
    def forward(self, hidden: Tensor, answer: Tensor) -> Tensor:
        """Stop logits (example,), from states (example, position, width) and `LoopState.answer`."""

    @abstractmethod
    def loss(self, trajectory: Trajectory) -> Tensor:
        """The rule's training loss for each example (example,)."""

    def built(self, width: int) -> Self:
        own = deepcopy(self) if self.state_dict() else self  # Weights that it has already are another model's.
        own.build(width)
        return own

    def evidence(self, state: LoopState) -> Tensor:
        with full_precision(state.hidden):
            return self(at_positions(state.hidden, state), state.answer)

    def doubt(self, state: LoopState) -> Tensor:
        return prefer_later(state).masked_fill(self.evidence(state) > 0, -torch.inf)


def check_trained(rule: HaltingRule) -> None:
    """Refuse a rule whose parameters no loss would train."""
    if isinstance(rule, TrainableHalting):
        return
    held: dict[int, Any] = {}
    deepcopy(rule, memo=held)  # A copy visits all that the rule holds, at any depth.
    if any(isinstance(value, Tensor) and value.requires_grad for value in held.values()):
        raise UsageError(f"{type(rule).__name__} has parameters that nothing would train. Subclass TrainableHalting.")


class _StopHead(TrainableHalting):
    """A linear head reads every position of the answer. The logit is their soft minimum, so any one can veto.

    Args:
        per: What stops together. By default an example, but a position where later inputs hold earlier answers.
    """

    cap_per_position = 2.0

    def __init__(self, *, per: Literal["example", "position"] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.per = check_choice("per", per, ("example", "position", None))

    def build(self, width: int) -> None:
        self.head = nn.Linear(width, 1)

    def forward(self, hidden: Tensor, answer: Tensor) -> Tensor:
        if not hasattr(self, "head"):
            raise UsageError(f"This {type(self).__name__} has no weights. Give it to a new model, and train that.")
        votes = self.head(hidden).squeeze(-1)
        return -(-votes).masked_fill(~answer, -1e4).logsumexp(dim=-1)

    def _refuse_carried(self, trajectory: Trajectory) -> None:
        if trajectory.carried:
            raise UsageError(f"carry splits the loops that {type(self).__name__} needs. Use CorrectnessHalting.")


class LearnedHalting(_StopHead):
    """Learn to stop at the loop count that the task gives in training. When it predicts, it is told nothing.

    Args:
        weight: Multiplies the rule's loss: the cross-entropy of going on at each earlier loop, and of stopping there.
    """

    def __init__(self, *, weight: float = 0.3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = check_range("weight", weight, 0)

    def loss(self, trajectory: Trajectory) -> Tensor:
        self._refuse_carried(trajectory)
        logits, ran, needed = trajectory.logits, trajectory.ran, trajectory.needed
        if needed is None:
            raise UsageError("LearnedHalting needs a task that knows its loop counts. PonderHalting does not.")
        left = needed.unsqueeze(-1) - ran.cumsum(dim=-1)
        losses = F.softplus(logits.where(left > 0, -logits))
        return self.weight * losses.where(ran & (left >= 0), 0).sum(dim=-1)


class CorrectnessHalting(_StopHead):
    """Learn whether the whole answer is right, as TRM does, and stop when it seems so. No loop count is ever read.

    Args:
        weight: Multiplies the rule's loss: the cross-entropy of that guess, as a mean over a step's loops.
        threshold: Stop once the guessed chance of being right is above this.
    """

    def __init__(self, *, weight: float = 0.5, threshold: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = check_range("weight", weight, 0)
        check_range("threshold", threshold, 1e-6, 1 - 1e-6)
        self.least_logit = math.log(threshold / (1 - threshold))

    def forward(self, hidden: Tensor, answer: Tensor) -> Tensor:
        return super().forward(hidden, answer) - self.least_logit

    def loss(self, trajectory: Trajectory) -> Tensor:
        logits, ran, right = trajectory.logits + self.least_logit, trajectory.ran, trajectory.right
        if right is None:
            raise UsageError("CorrectnessHalting needs a task with classes. For numbers, try PonderHalting.")
        return self.weight * F.softplus(logits.where(~right, -logits)).where(ran, 0).sum(dim=-1) / ran.sum(dim=-1)


class PonderHalting(_StopHead):
    """Learn to stop from the answers alone, as PonderNet does (Banino et al., 2021). No loop count is ever read.

    The stop logits give a distribution over an example's loops. The loss is the task's, averaged under it, plus
    its divergence from a geometric prior. Never stopping costs the last loop's loss plus half a guess's. If the last
    loop were a free stop, as in PonderNet, the model would learn to wait for it, and then not stop by itself.

    Args:
        weight: Multiplies the divergence, which is in units of half a guess's loss, so that scale does not matter.
        prior: The prior's chance of stopping at each loop.
    """

    replaces_loss = True

    def __init__(self, *, weight: float = 0.01, prior: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = check_range("weight", weight, 0)
        self.prior = check_range("prior", prior, 1e-6, 1 - 1e-6)

    def loss(self, trajectory: Trajectory) -> Tensor:
        self._refuse_carried(trajectory)
        logits, losses, ran, scale = trajectory.logits, trajectory.losses, trajectory.ran, trajectory.scale
        log_stops = _log_stop_distribution(logits, ran)
        log_prior = _log_stop_distribution(torch.full_like(logits, self.prior).logit(), ran)
        unit, last = scale.unsqueeze(-1) / 2, losses.detach().gather(-1, ran.sum(dim=-1, keepdim=True) - 1)
        costs = torch.cat([losses, last + unit], dim=-1) + self.weight * unit * (log_stops - log_prior)
        return (log_stops.exp() * costs).where(F.pad(ran, (0, 1), value=True), 0).sum(dim=-1)


def _log_stop_distribution(logits: Tensor, ran: Tensor) -> Tensor:
    """The log of the chance of stopping first at each loop, and then of never stopping (example, loop + 1)."""
    log_reached = F.pad(F.logsigmoid(-logits).where(ran, 0).cumsum(dim=-1), (1, 0))
    return log_reached + F.pad(F.logsigmoid(logits), (0, 1))
