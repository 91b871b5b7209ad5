"""n-RASP-L programs: `post(step^T(pre(x)))`, with all three parts in RASP-L. They show that T loops are enough."""

from abc import abstractmethod
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, TaskSolver, UsageError, check_range
from icl_lightning.families.length.rasp import attend, count, seen, shift
from icl_lightning.families.length.task import LengthTask

State = tuple[Tensor, ...]
_MAX_LENGTH = 1000  # Each of n loops compares all pairs of positions.


class RaspProgram(TaskSolver[LengthTask]):
    """A program for a length task in the full-output format. It runs the task's own number of loops."""

    solves = LengthTask

    @abstractmethod
    def pre(self, tokens: Tensor) -> State:
        """The first state, as sequences (example, position)."""

    @abstractmethod
    def step(self, *state: Tensor) -> State:
        """One loop."""

    @abstractmethod
    def post(self, tokens: Tensor, *state: Tensor) -> Tensor:
        """The output tokens."""

    def token(self, symbol: str) -> int:
        """A character of the task, as a token."""
        if symbol not in self.task.vocabulary:
            raise UsageError(f"{type(self).__name__} needs a task that has the symbol {symbol}.")
        return self.task.vocabulary.index(symbol)

    def fit(self, task: Any) -> Self:
        if getattr(task, "format", None) != "full_output" or task.pauses:
            raise UsageError(f"{type(self).__name__} needs a length task in the full_output format, with no pauses.")
        check_range(f"For {type(self).__name__}, a test length", task.test_lengths[0], 1, _MAX_LENGTH)
        return super().fit(task)

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.loops is not None
        state, outputs = self.pre(batch.inputs), torch.zeros_like(batch.inputs)
        for loop in range(1, int(batch.loops.max()) + 1):
            state = self.step(*state)
            outputs = self.post(batch.inputs, *state).where((batch.loops == loop).unsqueeze(-1), outputs)
        return F.one_hot(outputs, len(self.task.vocabulary)).float()


class ParityProgram(RaspProgram):
    """The bits file past `>`, which keeps their XOR."""

    def pre(self, tokens: Tensor) -> State:
        return (tokens == self.token("1")).long(), torch.zeros_like(tokens)

    def step(self, *state: Tensor) -> State:
        bits, parity = state
        bits = shift(bits)
        return bits, parity ^ bits

    def post(self, tokens: Tensor, *state: Tensor) -> Tensor:
        return state[1].where(tokens != self.token("#"), tokens)


class CopyProgram(RaspProgram):
    """The whole row moves right by one."""

    def pre(self, tokens: Tensor) -> State:
        return (tokens,)

    def step(self, *state: Tensor) -> State:
        return (shift(state[0]),)

    def post(self, tokens: Tensor, *state: Tensor) -> Tensor:
        return state[0].where(state[0] != self.token(">"), self.token("#"))


class AdditionProgram(RaspProgram):
    """Half adders on all places at once. The sum moves right by one, so a carry that stays has moved up a place."""

    def fit(self, task: Any) -> Self:
        if getattr(task, "base", 2) != 2 or getattr(task, "order", "high_first") != "high_first":
            raise UsageError("AdditionProgram needs base=2 and order=high_first.")
        if getattr(task, "unequal", False):
            raise UsageError("AdditionProgram needs operands of one length. Set unequal to false.")
        return super().fit(task)

    def pre(self, tokens: Tensor) -> State:
        past_plus, ended = seen(tokens == self.token("+")), seen(tokens == self.token(">"))
        in_first, in_second = ~past_plus, past_plus & ~ended & (tokens != self.token("+"))
        first = attend(count(in_first) * in_first, count(in_second), tokens)  # The digit with the same running count.
        return first * in_second, tokens * in_second, ended.long()

    def step(self, *state: Tensor) -> State:
        sums, carries, ended = state
        return shift(sums ^ carries), sums & carries, shift(ended)

    def post(self, tokens: Tensor, *state: Tensor) -> Tensor:
        sums, _, ended = state
        return sums.where(ended == 0, self.token("#"))
