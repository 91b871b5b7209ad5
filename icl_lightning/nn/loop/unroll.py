"""The loops of one training step. Examples with fewer loops start later, so that all end together.

With counts of 3, 2 and 1, where `x` is a loop that counts and `.` one that is thrown away:

    growing batch   x x x        fixed shapes   x x x
                      x x                       . x x
                        x                       . . x

The first does no needless work, and is the faster on a CPU. The second never reads a count, so a GPU does not wait for
the host, and the step compiles whole. Both give the same loss and gradients.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from icl_lightning.core.hardware import avoids_waiting
from icl_lightning.errors import check_range
from icl_lightning.nn.loop.halting import LoopState
from icl_lightning.nn.loop.predicting import Loop


class Trace(NamedTuple):
    """The last loops of a training step, from which its losses, stops and logs are computed.

    Attributes:
        outputs: The predictions or logits (loop, example, position, output).
        ran: Booleans (loop, example): whether the example had started. Until then its outputs mean nothing.
        states: The states that were computed (row, token, width), so that what reads them does no needless work.
        examples: Each row's example (row,).
        rows: The row of each (loop, example).
        end: The last loop, as a halting rule sees it.
    """

    outputs: Tensor
    ran: Tensor
    states: Tensor
    examples: Tensor
    rows: Tensor
    end: LoopState


def unroll(
    loop: Loop, counts: Tensor | int, *, bound: int | None, hold: int, windows: list[Tensor | int], kept: int | None
) -> Trace:
    """Run each example for its count of loops, and `hold` more.

    Args:
        loop: The batch.
        counts: (example,) on any device, or one number for all.
        bound: A number that no count exceeds, if one is known without reading them.
        hold: The further loops.
        windows: Backpropagate through only the held loops, and the fewest of these before them. A tensor is never read.
        kept: So many last loops make the trace. By default, all.
    """
    start, order = loop.start, torch.arange(len(loop.start), device=loop.start.device)
    if isinstance(counts, Tensor) and bound and avoids_waiting(start):
        form, counts = "fixed shapes", counts.to(start.device, non_blocking=True)
        start = start.where(((counts >= 1) & (counts <= bound)).all(), torch.nan)  # An error would need a read.
    else:
        fewest, bound = map(int, counts.aminmax()) if isinstance(counts, Tensor) else (counts, counts)
        check_range("A loop schedule's count", fewest, 1)
        form = "growing batch" if fewest < bound else "equal counts"
    counts = torch.as_tensor(counts).expand(len(start))
    ran = counts >= torch.arange(bound, -hold, -1, device=counts.device)[:, None]
    if form == "growing batch":  # The longest examples come first, and the others join.
        order = counts.argsort(descending=True, stable=True).to(start.device)
        start, sizes = start.index_select(0, order), ran.sum(dim=1).tolist()

    state, examples = start, None
    states: deque[Tensor] = deque(maxlen=kept)
    for done in range(bound + hold):
        if form == "growing batch":
            examples = order[: sizes[done]]
            state = torch.cat([state, start[len(state) : len(examples)]]) if done else start[: len(examples)]
        elif form == "fixed shapes":
            state = state.where((counts > bound - done)[:, None, None], start)
        previous, state = state, _in_windows(partial(loop.step, state, examples), bound - done, windows)
        states.append(state)
    if windows:  # They may miss the first state, and DDP needs every gradient.
        states[-1] = state + 0 * start.sum()
    return _trace(loop, [*states], previous, order, ran.to(start.device, non_blocking=True))


def _in_windows(step: Callable[[], Tensor], left: int, windows: list[Tensor | int]) -> Tensor:
    """A loop's result, with a gradient only if the loops that are `left` fit in every window."""
    is_outside = any(isinstance(window, int) and window < left for window in windows)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_outside):
        state = step()
    for window in windows:
        if isinstance(window, Tensor):
            state = state.where(window.to(state.device, non_blocking=True) >= left, state.detach())
    return state


def _trace(loop: Loop, states: list[Tensor], previous: Tensor, order: Tensor, ran: Tensor) -> Trace:
    """From each loop's states, and those before the last. They are of the first examples in `order`."""
    sizes, rank = [len(state) for state in states], order.argsort()
    ends = zip(sizes, accumulate(sizes), strict=True)
    rows = torch.stack([end - size + rank.clamp(max=size - 1) for size, end in ends])
    computed, examples = torch.cat(states), torch.cat([order[:size] for size in sizes])
    outputs = loop.read_out(computed, examples)[rows]  # One pass reads all loops.
    end = LoopState(len(ran), loop.inputs, loop.present, loop.answer, previous[rank], states[-1][rank], outputs[-1])
    return Trace(outputs, ran[-len(states) :], computed, examples, rows, end)
