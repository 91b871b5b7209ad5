"""The loop itself: one step, applied until a halting rule has stopped every example."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from icl_lightning.nn.loop.halting import HaltingRule, LoopState, at_positions

Step = Callable[[Tensor, Tensor], Tensor]
"""A function of the hidden states of the examples that still run, and of their indices in the batch."""


class Halted(NamedTuple):
    """The state (example, token, width) at the loop that the rule chose, and each example's latest such loop."""

    hidden: Tensor
    loops: Tensor


class Loop(NamedTuple):
    """A batch, ready to be looped over. `present` and `answer` are as in `LoopState`, and the last as in `Spec`."""

    step: Step
    read_out: Step
    start: Tensor
    inputs: Tensor
    present: Tensor
    answer: Tensor
    reveals_answers: bool = False

    def states(self, rule: HaltingRule, needed: Tensor | None = None) -> Iterator[tuple[Tensor, LoopState, Tensor]]:
        """After each loop: the indices of the examples that ran it, their state, and the rule's doubt of each.

        An example that has stopped costs nothing more. `needed` is the task's loop count, which only an oracle reads.
        Where each position stops by itself, the doubt is (example, position).
        """
        caps = rule.max_loops(self.present.sum(dim=-1), needed)
        running = torch.arange(len(self.start), device=self.start.device)
        hidden, seen = self.start, (self.inputs, self.present, self.answer)
        by_position = rule.stops_positions(self.reveals_answers)
        waiting = self.answer if by_position else torch.ones_like(self.answer[:, :1])
        for loop in count(1):
            previous, hidden = hidden, self.step(hidden, running)
            state = LoopState(loop, *seen, previous, hidden, self.read_out(hidden, running))
            doubt = doubts(rule, state, by_position)
            yield running, state, doubt
            waiting = waiting & (doubt.reshape(waiting.shape) != -torch.inf)
            goes_on = (caps > loop) & waiting.any(dim=-1)
            if not goes_on.all():
                if not goes_on.any():
                    return
                running, hidden, caps, waiting = (each[goes_on] for each in (running, hidden, caps, waiting))
                seen = (self.inputs[running], self.present[running], self.answer[running])

    def run(self, rule: HaltingRule, needed: Tensor | None = None) -> Halted:
        """Loop until the rule has stopped every example."""
        return Halted(*self._choose(rule, needed, lambda state: state.hidden))

    def answer_by(self, rule: HaltingRule, needed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `run`, but with the outputs of the chosen loops in place of their states."""
        return self._choose(rule, needed, lambda state: state.outputs)

    def _choose(
        self, rule: HaltingRule, needed: Tensor | None, kept: Callable[[LoopState], Tensor]
    ) -> tuple[Tensor, Tensor]:
        counted = self.answer if rule.stops_positions(self.reveals_answers) else torch.ones_like(self.answer[:, :1])
        loops, least = torch.zeros_like(counted, dtype=torch.long), torch.zeros_like(counted, dtype=torch.float64)
        for running, state, doubt in self.states(rule, needed):
            doubt, values = doubt.reshape(len(running), -1).double(), kept(state)
            if state.loop == 1:
                chosen, tokens = torch.zeros_like(values), values.shape[1]
                # A label's own token goes with the position that holds it.
                owner = -(-torch.arange(tokens, device=chosen.device) * (counted.shape[1] - 1) // max(tokens - 1, 1))
            better = (doubt < least[running]) | (state.loop == 1)
            chosen[running] = values.where(better[:, owner, None], chosen[running])
            loops[running], least[running] = (
                loops[running].masked_fill(better, state.loop),
                doubt.where(better, least[running]),
            )
        return chosen, (loops * counted).amax(dim=-1)


def doubts(rule: HaltingRule, state: LoopState, by_position: bool) -> Tensor:
    """The rule's doubt of each example, or of each (example, position)."""
    return rule.doubt(_positions_apart(state)).view_as(state.answer) if by_position else rule.doubt(state)


def _positions_apart(state: LoopState) -> LoopState:
    """Each position as an example of its own, so that a rule sees no other."""
    states = (at_positions(state.previous, state), at_positions(state.hidden, state))
    fields = (state.inputs, state.present, state.answer, *states, state.outputs)
    return LoopState(state.loop, *(rearrange(each, "example at ... -> (example at) 1 ...") for each in fields))
