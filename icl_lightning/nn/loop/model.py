"""Looped models: one backbone, applied again and again. The `Injection` says what one loop does with it."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from icl_lightning.core.carried import Carried
from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.logged_module import accuracy
from icl_lightning.core.model import Model, divisor
from icl_lightning.core.passes import evaluating
from icl_lightning.errors import UsageError, check_range
from icl_lightning.nn.context import Context
from icl_lightning.nn.loop.carry import Carry
from icl_lightning.nn.loop.halting import FixedHalting, HaltingRule, OracleHalting
from icl_lightning.nn.loop.injections import Injection, as_injection
from icl_lightning.nn.loop.learned_halting import TrainableHalting, check_trained
from icl_lightning.nn.loop.predicting import Loop, doubts
from icl_lightning.nn.loop.schedules import MAX_TRAINING_LOOPS, LoopSchedule, TaskLoops
from icl_lightning.nn.loop.trajectory import from_first_loop, stop_loss, traced_losses
from icl_lightning.nn.loop.unroll import Trace, unroll
from icl_lightning.nn.sequence import SequenceModel

_LOGGED_LOOPS = 64


class LoopedModel(SequenceModel):
    """A model whose backbone is shared by all loops.

    `training_loss` runs the schedule's loops. Calling the model predicts, and runs until the halting rule stops.

    Args:
        loops: How many loops training runs.
        halting: How many loops a prediction runs. It can change after training.
        injection: What one loop does with the input and the state. `true` adds them, and `false` leaves the input out.
        carry: Carry examples and their states from one training step to the next.
        gradient_window: Backpropagate through only so many last loops. By default, through all.
        loss_window: The loss is the mean over so many last loops.
        hold: Train on so many further loops too, with the loss on each, so that the model keeps its answer.
        checkpointing: Recompute each loop in the backward pass, so that only the states between loops are kept.
    """

    _other_passes = ("trace",)

    def __init__(
        self,
        spec: Spec,
        *,
        loops: LoopSchedule = TaskLoops(),
        halting: HaltingRule = OracleHalting(),
        injection: bool | Injection = True,
        carry: Carry | None = None,
        gradient_window: int | None = None,
        loss_window: int = 1,
        hold: int = 0,
        checkpointing: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.gradient_window = check_range("gradient_window", gradient_window, 1)
        self.loss_window = check_range("loss_window", loss_window, 1, gradient_window or float("inf"))
        self.hold = check_range("hold", hold, 0, MAX_TRAINING_LOOPS)
        if loss_window > 1 and getattr(halting, "replaces_loss", False):
            raise UsageError(f"loss_window cannot act under {type(halting).__name__}, which weighs every loop.")
        self.injection = as_injection(injection).built(self.read_out.in_features)
        self.halting = halting.built(self.injection.parts * self.read_out.in_features)
        self.loops, self.carry, self.checkpointing = loops, carry, checkpointing

    def hidden_matrices(self) -> list[nn.Parameter]:
        stop_head = set(self.halting.parameters())
        return [matrix for matrix in super().hidden_matrices() if matrix not in stop_head]

    # The loop.

    def loop(self, inputs: Tensor) -> Loop:
        """The loop over these inputs, for any halting rule to run."""
        context = self._context(inputs)
        embedded = self._before_loop(self._embed(inputs), context)

        def step(state: Tensor, examples: Tensor | None) -> Tensor:
            if examples is None:
                return self._step(state, embedded, context)
            return self._step(state, embedded.index_select(0, examples), context.select(examples))

        def read_out(state: Tensor, examples: Tensor) -> Tensor:
            return self._read(self._after_loop(state, context.select(examples)))

        start = self.injection.first_state(embedded)
        return Loop(step, read_out, start, inputs, *self.spec.regions(inputs), self.spec.reveals_answers)

    def _before_loop(self, embedded: Tensor, context: Context) -> Tensor:
        return embedded

    def _step(self, state: Tensor, embedded: Tensor, context: Context) -> Tensor:
        backbone = partial(self._run_backbone, context=context)
        if self.checkpointing and torch.is_grad_enabled() and context.cache is None:
            backbone = partial(checkpoint, backbone, use_reentrant=False)
        return self.injection.next_state(backbone, embedded, state)

    def _after_loop(self, state: Tensor, context: Context) -> Tensor:
        """What the outputs are read from: the state's first part."""
        return state[..., : self.read_out.in_features]

    # Predicting.

    def _predict(self, batch: Batch) -> Tensor:
        loop = self.loop(batch.inputs)
        if self.halting.stops_positions(loop.reveals_answers):  # Training has not taught the other positions to stop.
            loop = loop._replace(answer=loop.answer & batch.scored)
        predictions, loops = loop.choose("outputs", self.halting, batch.loops)
        self.measurements = {"loops": loops}
        if self.training and predictions.requires_grad:
            predictions.register_hook(_refuse_training)
        return predictions

    def outputs_by_loop(self, batch: Batch) -> Iterator[Tensor]:
        for running, state, _ in self.loop(batch.inputs).states(self.halting, batch.loops):
            if state.loop == 1:
                outputs = state.outputs
            outputs = outputs.index_copy(0, running, state.outputs)
            yield outputs

    def with_loops(self, loops: int, at_most: bool = False) -> Self:
        other = deepcopy(self, memo={id(weight): weight for weight in self.parameters()})
        if at_most:
            other.halting.cap = min(loops, self.halting.cap or loops)
        else:
            other.halting = FixedHalting(loops)
        return other

    def stop_evidence(self, batch: Batch, loops: int) -> dict[str, Tensor]:
        if self.halting.stops_positions(self.spec.reveals_answers):
            return {}
        states = self.loop(batch.inputs).states(FixedHalting(loops))
        found = [judge(state) for _, state, _ in states for judge in (self.halting.doubt, self.halting.evidence)]
        return {type(self.halting).__name__: torch.stack(found)}

    def _caches(self) -> bool:
        """Any other rule judges the whole row anew after each token, and may then ask for more loops of them all."""
        return type(self.halting) in (FixedHalting, OracleHalting) and super()._caches()

    def _decode(self, embedded: Tensor, context: Context, loops: Tensor | None) -> Tensor:
        counts = self.halting.max_loops(embedded.new_ones(1, dtype=torch.long), loops)[:, None, None]
        self.measurements = {"loops": counts.flatten().expand(len(embedded))}
        embedded = self._before_loop(embedded, context)
        state = self.injection.first_state(embedded)
        for done in range(int(counts.max())):
            state = self._step(state, embedded, context).where(counts > done, state)
        return self._after_loop(state, context)

    # Training.

    def trace(self, batch: Batch, step: int, slots: Carried | None = None, whole: bool = False) -> Trace:
        """Run a training step's loops. The trace has those that the loss needs, unless it is asked for `whole`."""
        loop, counts = self.loop(batch.inputs), self.loops.counts(batch, step)
        if slots and "hidden" in slots:
            loop = loop._replace(start=slots["hidden"].where(slots["age"][:, None, None] > 0, loop.start))
        kept = None if whole or isinstance(self.halting, TrainableHalting) else self.loss_window + self.hold
        windows = [window for window in (self.gradient_window, self.loops.window(batch, step)) if window is not None]
        return unroll(loop, counts, bound=self.loops.bound(batch), hold=self.hold, windows=windows, kept=kept)

    def batch_grows(self, batch: Batch, step: int) -> bool:
        return self.device.type == "cpu" and isinstance(self.loops.counts(batch, step), Tensor)

    def training_loss(self, batch: Batch, step: int) -> Tensor:
        if self.carry is not None:
            raise UsageError("This model carries a state: loss, carried = model.carried_loss(batch, step, carried).")
        self._check_training(batch, step)
        return self._loss(self.trace(batch, step), batch)

    @property
    def carries(self) -> bool:
        return self.carry is not None

    def carried_loss(self, batch: Batch, step: int, carried: Carried | None = None) -> tuple[Tensor, Carried | None]:
        if self.carry is None:
            return super().carried_loss(batch, step, carried)
        self._check_training(batch, step)
        batch, slots = self.carry.refill(carried, batch, step, self.spec.padding_token)
        trace = self.trace(batch, step, slots)
        with torch.no_grad():
            stops = doubts(self.halting, trace.end, self.spec.reveals_answers) == -torch.inf
        stopped = (stops.view(len(stops), -1) | ~batch.scored).all(dim=-1)
        return self._loss(trace, batch), self.carry.advance(slots, trace.end.hidden, stopped)

    def _loss(self, trace: Trace, batch: Batch) -> Tensor:
        """The answer's loss over the last loops, a learned stop's, and any extra."""
        rule, batch = self.halting, batch._replace(divisor=divisor(batch))
        if getattr(rule, "replaces_loss", False):  # It replaces the task's loss, and not what a subclass adds to that.
            last = trace.end.outputs
            loss: Any = 0 if type(self).loss is Model.loss else self.loss(last, batch) - Model.loss(self, last, batch)
        else:
            loops = self.loss_window + self.hold
            scored = batch.scored & trace.ran[-loops:, :, None]
            last_loops = zip(trace.outputs[-loops:], scored, strict=True)
            loss = sum(self.loss(outputs, batch._replace(scored=where)) for outputs, where in last_loops) / loops
        if isinstance(rule, TrainableHalting):
            loss = loss + stop_loss(rule, trace, batch, self.spec, self.carries) / divisor(batch)
        return loss + self.extra_loss(batch)

    @torch.no_grad()
    def training_metrics(self, batch: Batch, step: int) -> dict[str, float]:
        """Also the task's loss after each of the first loops, over the examples that ran it."""
        with evaluating(self, batch):
            trace = self.trace(batch, step, whole=True)
        sums = traced_losses(trace, batch, self.spec).sum(dim=-1), batch.scored.sum(dim=-1)
        losses, scored = (from_first_loop(values, trace.ran).sum(dim=0) for values in sums)
        means = (losses / scored)[scored > 0][:_LOGGED_LOOPS].tolist()
        metrics = {f"loss_by_loop/{loop:02}": mean for loop, mean in enumerate(means, start=1)}
        return metrics | (accuracy(trace.end.outputs, batch) if self.spec.classifies else {})

    def _check_training(self, batch: Batch, step: int) -> None:
        """Refuse what training would leave out."""
        if batch.queries is not None:
            raise UsageError("A looped model cannot train on shifted queries. Put the shift under evaluate.")
        if type(self).forward is not SequenceModel.forward:
            raise UsageError(
                f"{type(self).__name__} overrides forward, which a looped model runs only to predict. "
                "Override outputs(hidden), which acts in training too, or change predictions in a forward hook."
            )
        if self.carry is not None and type(self).training_loss is not LoopedModel.training_loss:
            raise UsageError(
                f"{type(self).__name__} overrides training_loss, but under carry it trains by carried_loss."
            )
        if not torch.compiler.is_compiling() and step == 0:
            check_trained(self.halting)


def _refuse_training(gradient: Tensor) -> None:
    raise UsageError(
        "model(batch) is a looped model's prediction, so a loss on it leaves out the loop schedule and the other terms "
        "of training. Train on model.training_loss(batch, step). To differentiate a prediction, call model.eval()."
    )
