"""A batch's loop, and how a prediction runs it: until a halting rule has stopped every example."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from icl_lightning.nn.loop.halting import HaltingRule, LoopState, at_positions

Step = Callable[[Tensor, Tensor | None], Tensor]
"""A function of some examples' hidden states, and of their indices in the batch. None stands for all, in order."""


class Halted(NamedTuple):
    """The state (example, token, width) at the loop that the rule chose, and each example's latest such loop."""

    hidden: Tensor
    loops: Tensor


class Loop(NamedTuple):
    """A batch, ready to be looped over. `present` and `answer` are as in `LoopState`, and the last as in `Spec`."""

    step: Step
    read_out: Callable[[Tensor, Tensor], Tensor]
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
        caps, waiting = rule.max_loops(self.present.sum(dim=-1), needed), self._stopped_apart(rule)
        running, hidden = torch.arange(len(self.start), device=self.start.device), self.start
        for loop in count(1):
            previous, hidden = hidden, self.step(hidden, running)
            seen = self.inputs[running], self.present[running], self.answer[running]
            state = LoopState(loop, *seen, previous, hidden, self.read_out(hidden, running))
            doubt = doubts(rule, state, self.reveals_answers)
            yield running, state, doubt
            waiting = waiting & (doubt.reshape(waiting.shape) != -torch.inf)
            goes_on = (caps > loop) & waiting.any(dim=-1)
            if not goes_on.any():
                return
            if not goes_on.all():
                running, hidden, caps, waiting = (values[goes_on] for values in (running, hidden, caps, waiting))

    def run(self, rule: HaltingRule, needed: Tensor | None = None) -> Halted:
        """Loop until the rule has stopped every example."""
        return Halted(*self.choose("hidden", rule, needed))

    def choose(self, field: str, rule: HaltingRule, needed: Tensor | None) -> tuple[Tensor, Tensor]:
        """A field of the `LoopState`, from the loops of least doubt, and each example's latest such loop."""
        counted = self._stopped_apart(rule)
        loops = torch.ones_like(counted, dtype=torch.long)
        for running, state, doubt in self.states(rule, needed):
            doubt, values = doubt.reshape(len(running), -1), getattr(state, field)
            if state.loop == 1:
                chosen, least, tokens = values.clone(), doubt.clone(), values.shape[1]
                # A label's own token goes with the position that holds it.
                owner = -(-torch.arange(tokens, device=chosen.device) * (counted.shape[1] - 1) // max(tokens - 1, 1))
            better = doubt < least[running]
            chosen[running] = values.where(better[:, owner, None], chosen[running])
            loops[running] = loops[running].masked_fill(better, state.loop)
            least[running] = doubt.where(better, least[running])
        return chosen, (loops * counted).amax(dim=-1)

    def _stopped_apart(self, rule: HaltingRule) -> Tensor:
        """Booleans for what the rule must stop: the answer's positions, or one column for the whole example."""
        return self.answer if rule.stops_positions(self.reveals_answers) else torch.ones_like(self.answer[:, :1])


def doubts(rule: HaltingRule, state: LoopState, reveals_answers: bool) -> Tensor:
    """The rule's doubt of each example, or of each (example, position)."""
    if not rule.stops_positions(reveals_answers):
        return rule.doubt(state)
    # Each position becomes an example of its own, so that the rule sees no other.
    states = at_positions(state.previous, state), at_positions(state.hidden, state)
    fields = state.inputs, state.present, state.answer, *states, state.outputs
    apart = (rearrange(field, "example position ... -> (example position) 1 ...") for field in fields)
    return rule.doubt(LoopState(state.loop, *apart)).view_as(state.answer)
