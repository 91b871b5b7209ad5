"""The loops of one training step. Examples with fewer loops start later, so that all end together.

With counts of 3, 2 and 1, where `x` is a loop that counts and `.` one that is thrown away:

    growing batch   x x x        fixed shapes   x x x
                      x x                       . x x
                        x                       . . x

The first does no needless work, and is the faster on a CPU. The second never reads a count, so a GPU does not wait for
the host, and the step compiles whole. Both give the same loss and gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from icl_lightning.core.carried import Carried


class Unrolling:
    """One training pass. It travels with the batch, since `forward` takes nothing else and returns only predictions.

    Args:
        step: The optimiser step, for the loop schedule.
        measures: Whether to find `loss_by_loop` too.
        slots: Under a `Carry`, the slots that the pass goes on from. It replaces them by those for the next step.
    """

    def __init__(self, step: int, measures: bool = False, slots: Carried | None = None) -> None:
        self.step, self.measures, self.slots = step, measures, slots
        self.other_losses: Tensor | None = None
        """All terms of the loss but that of the last loop's predictions."""
        self.loss_by_loop: list[float] = []


def unroll(
    step: Callable[[Tensor], Tensor],
    start: Tensor,
    sizes: list[int],
    *,
    counts: Tensor | None,
    with_gradient: int | Tensor,
    kept: int,
) -> list[Tensor]:
    """The states (example, token, width) after the last `kept` loops.

    Args:
        step: From the states of the first examples to their next ones.
        start: Each example's first state.
        sizes: How many of the first examples each loop runs on.
        counts: With fixed shapes, each example's loops (example,).
        with_gradient: So many last loops are backpropagated through. A tensor is never read.
        kept: So many last states are returned.
    """
    hidden, states, unread = start[:0], [], isinstance(with_gradient, Tensor)
    for done, size in enumerate(sizes):
        left = len(sizes) - done
        with torch.set_grad_enabled(torch.is_grad_enabled() and (unread or left <= int(with_gradient))):
            if size > len(hidden):
                hidden = torch.cat([hidden, start[len(hidden) : size]])
            elif counts is not None:
                hidden = hidden.where((counts > left)[:, None, None], start)
            hidden = step(hidden)
        if isinstance(with_gradient, Tensor):
            hidden = hidden.where(with_gradient.to(hidden.device, non_blocking=True) >= left, hidden.detach())
        if left <= kept:
            states.append(hidden)
    return states
