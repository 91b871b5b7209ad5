"""A training step's trace, as a halting rule that learns sees it: each example's loops, from its first on."""

import torch
from einops import rearrange, reduce
from torch import Tensor

from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.hardware import full_precision
from icl_lightning.core.losses import position_losses
from icl_lightning.nn.loop.halting import at_positions
from icl_lightning.nn.loop.learned_halting import TrainableHalting, Trajectory
from icl_lightning.nn.loop.unroll import Trace


def traced_losses(trace: Trace, batch: Batch, spec: Spec) -> Tensor:
    """The task's loss (loop, example, position), with zeros where nothing is scored."""
    targets, scored = (torch.cat([field] * len(trace.ran)) for field in (batch.targets, batch.scored))
    return position_losses(spec.loss, trace.outputs.flatten(0, 1), targets, scored).view(trace.outputs.shape[:3])


def from_first_loop(values: Tensor, ran: Tensor) -> Tensor:
    """From (loop, example), where the examples end together, to (example, loop), where they start together.

    The loops that an example did not run come last, and hold zeros.
    """
    loops = (torch.arange(len(ran), device=ran.device) - ran.sum(dim=0)[:, None]) % len(ran)
    return (values * ran).T.gather(1, loops)


def stop_loss(rule: TrainableHalting, trace: Trace, batch: Batch, spec: Spec, carried: bool) -> Tensor:
    """The rule's loss, summed with one share for each scored position.

    That is how the task's loss is summed, so the parts of a batch add up to the same gradient.
    """
    stops = batch.scored.shape[1] if rule.stops_positions(spec.reveals_answers) else 1  # Of one example.

    def by_stop(values: Tensor) -> Tensor:
        """Sums over the positions that stop together, which from here on count as an example of their own."""
        return reduce(values, "... example (stop position) -> ... (example stop)", "sum", stop=stops)

    ran, shares = trace.ran.repeat_interleave(stops, dim=1), by_stop(batch.scored)
    logits = from_first_loop(_stop_logits(rule, trace, stops), ran)
    losses = from_first_loop(by_stop(traced_losses(trace, batch, spec)) / shares.clamp(min=1), ran)
    guesses = position_losses(spec.loss, torch.zeros_like(trace.end.outputs), batch.targets, batch.scored)
    scale = by_stop(guesses).abs() / shares.clamp(min=1)
    needed, right = None if batch.loops is None else batch.loops.repeat_interleave(stops), None
    if spec.classifies:
        mistakes = by_stop((trace.outputs.argmax(dim=-1) != batch.targets) & batch.scored)
        right = from_first_loop(mistakes == 0, ran)
    trajectory = Trajectory(logits, losses, from_first_loop(ran, ran), needed, scale, right, carried)
    return (rule.loss(trajectory) * shares).sum()


def _stop_logits(rule: TrainableHalting, trace: Trace, stops: int) -> Tensor:
    """(loop, example x stop), from one pass over all states."""
    seen = at_positions(trace.states, trace.end), trace.end.answer[trace.examples]
    apart = (rearrange(part, "row (stop position) ... -> (row stop) position ...", stop=stops) for part in seen)
    with full_precision(trace.states):
        return rule(*apart).view(-1, stops)[trace.rows].flatten(1)
