"""Halting rules: how many loops a looped model runs on each example when it answers."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import UsageError, check_choice, check_range

MAX_LOOPS = 10**9


class LoopState(NamedTuple):
    """All that a rule sees after a loop, of the examples that still run. It holds no target, and no task's loop count.

    Attributes:
        loop: The loops done, from 1.
        inputs: The batch's inputs.
        present: Booleans (example, position): false on padding.
        answer: Booleans (example, position): where the answer is read, as found from the inputs.
        previous: The hidden state before this loop (example, token, width).
        hidden: The hidden state after it.
        outputs: The predictions or logits from that state.
    """

    loop: int
    inputs: Tensor
    present: Tensor
    answer: Tensor
    previous: Tensor
    hidden: Tensor
    outputs: Tensor


class HaltingRule(Recorded, nn.Module, ABC):
    """Chooses the loop that gives each example's answer. It is a module, so that it can replace a trained rule.

    Args:
        cap: The most loops to run. By default it is `cap_per_position` times the example's positions.
        cap_per_position: In place of a `cap`. By default, 2 for the learned rules and 1.5 for the others.
    """

    per: str | None = "example"
    """With `position`, each position of the answer stops by itself, and the rule sees it as an example of length 1.
    None chooses that where later inputs hold earlier answers, which would otherwise reach them through the stop."""

    cap_per_position = 1.5

    def __init__(self, *, cap: int | None = None, cap_per_position: float | None = None) -> None:
        super().__init__()
        if cap is not None and cap_per_position is not None:
            raise UsageError("cap_per_position cannot act beside a cap. Give one of them.")
        self.cap = check_range("cap", cap, 1, MAX_LOOPS)
        self.cap_per_position = check_range("cap_per_position", cap_per_position, 1e-3, 1000) or self.cap_per_position

    @abstractmethod
    def doubt(self, state: LoopState) -> Tensor:
        """A number for each example. An example answers from the loop at which this number is lowest.

        Ties go to the earlier loop, and -inf stops the example at once.
        """

    def evidence(self, state: LoopState) -> Tensor:
        """The number behind each example's decision to stop. The leak check watches it, since a stop seldom flips."""
        return self.doubt(state)

    def built(self, width: int) -> Self:
        """The rule for one model, whose state has this width."""
        return copy(self)  # Or models that share a rule would switch each other to evaluation mode.

    def caps(self, positions: Tensor) -> Tensor:
        """The most loops for examples with so many positions."""
        if self.cap is None:
            return (positions * self.cap_per_position).ceil().long()
        return torch.full_like(positions, self.cap)

    def max_loops(self, positions: Tensor, needed: Tensor | None) -> Tensor:
        """The most loops for each example. `needed` is the task's loop count: a rule that reads it is an oracle."""
        return self.caps(positions)

    def stops_positions(self, reveals_answers: bool) -> bool:
        """Whether each position stops by itself, given the task's `Spec.reveals_answers`."""
        return reveals_answers if self.per is None else self.per == "position"


def prefer_later(state: LoopState) -> Tensor:
    """A doubt that falls with every loop, so that the last loop run gives the answer. It is exact for 2^24 loops."""
    return torch.full((len(state.inputs),), -state.loop, dtype=torch.float32, device=state.inputs.device)


def at_positions(tokens: Tensor, state: LoopState) -> Tensor:
    """From (example, token, ...) to (example, position, ...). They differ when labels have tokens of their own."""
    return tokens[:, :: (tokens.shape[1] - 1) // max(state.answer.shape[1] - 1, 1) or 1]


class OracleHalting(HaltingRule):
    """Stop at the loop count that the task says each example needs. No other rule of ours reads that count."""

    def __init__(self) -> None:
        super().__init__()

    def max_loops(self, positions: Tensor, needed: Tensor | None) -> Tensor:
        if needed is None:
            raise UsageError("OracleHalting needs a task that knows its loop counts. Choose another halting rule.")
        return needed

    def doubt(self, state: LoopState) -> Tensor:
        return prefer_later(state)


class FixedHalting(HaltingRule):
    """Stop every example at the same loop.

    Args:
        loops: That loop.
    """

    def __init__(self, loops: int) -> None:
        super().__init__(cap=check_range("loops", loops, 1, MAX_LOOPS))

    def doubt(self, state: LoopState) -> Tensor:
        return prefer_later(state)


class ConfidenceHalting(HaltingRule):
    """Run to the cap, and answer from the loop at which the model was surest of its own decoding.

    Args:
        per: Choose one loop for all the batch's examples of a length, or one for each example, or for each position.
    """

    def __init__(self, *, per: Literal["batch", "example", "position"] = "batch", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.per = check_choice("per", per, ("batch", "example", "position"))

    def doubt(self, state: LoopState) -> Tensor:
        if state.outputs.shape[-1] == 1:
            raise UsageError("ConfidenceHalting needs a task with classes. For numbers, try ConvergenceHalting.")
        # From the odds of the other classes, since a probability within 1e-7 of 1 would round to it, and loops tie.
        best, chosen = state.outputs.max(dim=-1, keepdim=True)
        surprise = (state.outputs - best).exp().scatter(-1, chosen, 0).sum(dim=-1).log1p()
        doubts = (surprise * state.answer).sum(dim=-1) / state.answer.sum(dim=-1).clamp(min=1)
        if self.per != "batch":
            return doubts
        lengths, group = state.present.sum(dim=-1).unique(return_inverse=True)
        return doubts.new_zeros(len(lengths)).scatter_reduce(0, group, doubts, "mean", include_self=False)[group]


class ConvergenceHalting(HaltingRule):
    """Stop at the first loop that hardly moves the state of any token.

    Args:
        tolerance: The largest change that counts as none, relative to the token's norm.
        watch: Only the tokens that the answer is read from, since training does not ask the rest to settle, or all.
        per: What stops together. By default an example, but a position where later inputs hold earlier answers.
    """

    def __init__(
        self,
        *,
        tolerance: float = 1e-2,
        watch: Literal["all", "answer"] = "answer",
        per: Literal["example", "position"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tolerance = check_range("tolerance", tolerance, 0)
        self.watch = check_choice("watch", watch, ("all", "answer"))
        if watch == "all" and per == "position":
            raise UsageError("watch=all cannot act with per=position, where each position sees only itself.")
        self.per = "example" if watch == "all" else check_choice("per", per, ("example", "position", None))

    def evidence(self, state: LoopState) -> Tensor:
        return (state.hidden - state.previous).norm(dim=(1, 2))

    def doubt(self, state: LoopState) -> Tensor:
        settled = (state.hidden - state.previous).norm(dim=-1) <= self.tolerance * state.hidden.norm(dim=-1)
        if self.watch == "answer":
            settled = at_positions(settled, state) | ~state.answer
        # Padding comes last, and is one token a position. With more tokens than positions there is none.
        if settled.shape == state.present.shape:
            settled |= ~state.present
        return prefer_later(state).masked_fill(settled.all(dim=-1), -torch.inf)
