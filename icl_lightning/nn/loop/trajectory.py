"""A training step's trace, as a halting rule that learns sees it: each example's loops, from its first on."""

import torch
from einops import rearrange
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

    def apart(values: Tensor) -> Tensor:
        """What stops by itself becomes an example of its own."""
        return rearrange(values, "example (stop position) ... -> (example stop) position ...", stop=stops)

    def by_loop(values: Tensor) -> Tensor:
        return from_first_loop(values.view(ran.shape), ran)

    ran, shares = trace.ran.repeat_interleave(stops, dim=1), apart(batch.scored).sum(dim=-1)
    hidden, answer = at_positions(trace.states, trace.end), trace.end.answer[trace.examples]
    with full_precision(hidden):
        logits = by_loop(rule(apart(hidden), apart(answer)).view(-1, stops)[trace.rows])
    losses = by_loop(apart(traced_losses(trace, batch, spec).flatten(0, 1)).sum(dim=-1)) / shares.clamp(min=1)[:, None]
    guesses = position_losses(spec.loss, torch.zeros_like(trace.end.outputs), batch.targets, batch.scored)
    scale = apart(guesses).sum(dim=-1).abs() / shares.clamp(min=1)
    needed, right = None if batch.loops is None else batch.loops.repeat_interleave(stops), None
    if spec.classifies:
        right = by_loop(apart(((trace.outputs.argmax(dim=-1) == batch.targets) | ~batch.scored).flatten(0, 1)).all(-1))
    return (rule.loss(Trajectory(logits, losses, by_loop(ran), needed, scale, right, carried)) * shares).sum()
