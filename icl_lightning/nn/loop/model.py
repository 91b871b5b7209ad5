"""Looped models: one backbone, applied again and again. The `Injection` says what one loop does with it."""

from copy import deepcopy
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from icl_lightning.core.carried import Carried
from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.evaluation import predict
from icl_lightning.core.hardware import avoids_waiting, full_precision
from icl_lightning.core.logged_module import accuracy
from icl_lightning.core.losses import position_losses
from icl_lightning.core.model import Model, divisor
from icl_lightning.errors import UsageError, check_range
from icl_lightning.nn.loop.carry import Carry
from icl_lightning.nn.loop.cells import Injection, as_injection
from icl_lightning.nn.loop.halted import Loop, doubts
from icl_lightning.nn.loop.halting import FixedHalting, HaltingRule, LoopState, OracleHalting
from icl_lightning.nn.loop.learned_halting import TrainableHalting, Trajectory, check_trained
from icl_lightning.nn.loop.schedules import MAX_TRAINING_LOOPS, FixedLoops, LoopSchedule, TaskLoops
from icl_lightning.nn.loop.unroll import Unrolling, unroll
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
        if gradient_window is not None:
            check_range("gradient_window", gradient_window, 1)
        check_range("loss_window", loss_window, 1, gradient_window or float("inf"))
        check_range("hold", hold, 0, MAX_TRAINING_LOOPS)
        self.injection = as_injection(injection).built(self.read_out.in_features)
        if isinstance(halting, TrainableHalting):
            if halting.counts_loops and carry is not None:
                raise UsageError(f"carry splits the loops that {type(halting).__name__} needs. Use CorrectnessHalting.")
            if halting.replaces_loss and loss_window > 1:
                raise UsageError(f"loss_window cannot act under {type(halting).__name__}, which weighs every loop.")
            halting = deepcopy(halting) if halting.built else halting  # Another model has the first one's weights.
            halting.build(self.injection.parts * self.read_out.in_features)
            halting.built = True
        self.loops, self.halting, self.carry, self.checkpointing = loops, halting, carry, checkpointing
        self.gradient_window, self.loss_window, self.hold = gradient_window, loss_window, hold
        # A halting rule would have to stop a prompt and its queries together, so each position gets its own pass.
        self.reads_queries = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "halting":
            if isinstance(value, TrainableHalting) and not value.built:
                raise UsageError(f"This {type(value).__name__} has no weights. Give it to a new model, and train that.")
            if hasattr(self, name):
                delattr(self, name)  # torch would not let a rule without parameters replace one with them.
        super().__setattr__(name, value)

    def hidden_matrices(self) -> list[nn.Parameter]:
        stop_head = {id(weight) for name, weight in self.named_parameters() if name.startswith("halting.")}
        return [matrix for matrix in super().hidden_matrices() if id(matrix) not in stop_head]

    def loop(self, inputs: Tensor) -> Loop:
        """The loop over these inputs, for any halting rule to run."""
        present = self._unpadded(inputs)
        embedded = self._before_loop(self._embed(inputs), present)

        def step(hidden: Tensor, running: Tensor) -> Tensor:
            return self._step(hidden, embedded[running], None if present is None else present[running])

        def read(hidden: Tensor, running: Tensor) -> Tensor:
            return self._read(hidden, None if present is None else present[running])

        seen = inputs, *self.spec.regions(inputs)
        return Loop(step, read, self.injection.first_state(embedded), *seen, self.spec.reveals_answers)

    @property
    def carries(self) -> bool:
        return self.carry is not None

    def carried_loss(self, batch: Batch, step: int, carried: Carried | None = None) -> tuple[Tensor, Carried | None]:
        if self.carry is None:
            return super().carried_loss(batch, step, carried)
        batch, slots = self.carry.refill(carried, batch, step, self.spec.padding_token)
        unrolling = Unrolling(step, slots=slots)
        batch = batch._replace(unrolling=unrolling)
        return self.training_loss(batch, step), unrolling.slots

    def training_loss(self, batch: Batch, step: int) -> Tensor:
        if batch.queries is not None:
            raise UsageError("A looped model cannot train on shifted queries. Put the shift under evaluate.")
        if not torch.compiler.is_compiling():
            check_trained(self.halting)
        if self.carry is not None and batch.unrolling is None:
            raise UsageError("This model carries a state: loss, carried = model.carried_loss(batch, step, carried).")
        unrolling = batch.unrolling or Unrolling(step)
        predictions = self(batch._replace(unrolling=unrolling))  # So that hooks and a subclass's `forward` act.
        if unrolling.other_losses is None:
            raise UsageError("A looped model's forward must pass on its batch, or batch._replace(...), to super().")
        loss = self._loop_weight * self.loss(predictions, batch) + unrolling.other_losses
        if not self._loop_weight and type(self).loss is not Model.loss:  # The rule replaces only the task's loss.
            loss = loss + self.loss(predictions, batch) - Model.loss(self, predictions, batch)
        return loss + self.extra_loss(batch)

    def training_metrics(self, batch: Batch, step: int) -> dict[str, float]:
        """Also the task's loss after each of the first loops, over the examples that ran it."""
        unrolling = Unrolling(step, measures=True)
        predictions = predict(self, batch._replace(unrolling=unrolling))
        losses = enumerate(unrolling.loss_by_loop[:_LOGGED_LOOPS], start=1)
        metrics = {f"loss_by_loop/{loop:02}": loss for loop, loss in losses}
        return metrics | (accuracy(predictions, batch) if self.spec.classifies else {})

    @property
    def _loop_weight(self) -> float:
        """The share of the loss that each scored loop has."""
        return 0.0 if getattr(self.halting, "replaces_loss", False) else 1 / (self.loss_window + self.hold)

    def _outputs(self, batch: Batch) -> Tensor:
        if batch.unrolling is not None:
            return self._training_outputs(batch, batch.unrolling)
        loop = self.loop(batch.inputs)
        if self.halting.stops_positions(loop.reveals_answers):  # Training has not taught the other positions to stop.
            loop = loop._replace(answer=loop.answer & batch.scored)
        predictions, loops = loop.answer_by(self.halting, batch.loops)
        self.measurements = {"loops": loops}
        if self.training and predictions.requires_grad and not self._predicts_as_it_trains():
            predictions.register_hook(_refuse_training)
        return predictions

    def _predicts_as_it_trains(self) -> bool:
        """Whether the loss of a prediction is the whole training loss."""
        loops, rule = self.loops, self.halting
        fixed = type(loops) is FixedLoops and type(rule) is FixedHalting and loops.loops == rule.cap
        told = type(loops) is TaskLoops and type(rule) is OracleHalting and not (loops.extra or loops.astray)
        return (fixed or told) and self.loss_window + self.hold == 1 and not (self.gradient_window or self.carry)

    def _before_loop(self, embedded: Tensor, present: Tensor | None) -> Tensor:
        return embedded

    def _after_loop(self, hidden: Tensor, present: Tensor | None) -> Tensor:
        return hidden

    def _step(self, hidden: Tensor, embedded: Tensor, present: Tensor | None) -> Tensor:
        def backbone(hidden: Tensor) -> Tensor:
            if self.checkpointing and torch.is_grad_enabled():
                return checkpoint(self._run_backbone, hidden, present, use_reentrant=False)
            return self._run_backbone(hidden, present)

        return self.injection.next_state(backbone, embedded, hidden)

    def _read(self, hidden: Tensor, present: Tensor | None) -> Tensor:
        """The outputs, from the state's first part."""
        return self._predict(self._after_loop(hidden[..., : self.read_out.in_features], present))

    def _training_outputs(self, batch: Batch, unrolling: Unrolling) -> Tensor:
        """The predictions after each example's last loop. The other terms of the loss go to `unrolling`."""
        counts, examples = self.loops.counts(batch, unrolling.step), len(batch.inputs)
        most = self.loops.bound(batch) if isinstance(counts, Tensor) else counts
        counts, order = torch.as_tensor(counts).expand(examples), None
        others = torch.zeros((), device=batch.inputs.device)
        if most is not None and most >= 1 and avoids_waiting(batch.inputs):
            counts, sizes = counts.to(others.device, non_blocking=True), [examples] * (most + self.hold)
            others = others.where(((counts >= 1) & (counts <= most)).all(), torch.nan)  # Raising would need a read.
        else:  # The longest examples come first, and the batch grows as the others join.
            counts, order = counts.cpu().sort(descending=True, stable=True)
            check_range("A loop schedule's count", int(counts[-1]), 1)
            loops_left = torch.arange(int(counts[0]) + self.hold, 0, -1)
            sizes = (counts + self.hold >= loops_left[:, None]).sum(dim=-1).tolist()
            batch, counts = batch.select(order)._replace(divisor=divisor(batch)), counts.to(others.device)
        counts, scored_loops = counts + self.hold, self.loss_window + self.hold
        learns_to_stop = isinstance(self.halting, TrainableHalting)

        present = self._unpadded(batch.inputs)
        embedded = self._before_loop(self._embed(batch.inputs), present)
        start, window = self.injection.first_state(embedded), self._window(batch, unrolling.step)
        if window is not None and start.requires_grad:
            others = others + 0 * start.sum()  # The window may miss the first state, and DDP needs every gradient.
        if (slots := unrolling.slots) and "hidden" in slots:
            start = _ordered(slots["hidden"], order).where(_ordered(slots["age"], order)[:, None, None] > 0, start)
        states = unroll(
            lambda hidden: self._step(hidden, *(_first(each, len(hidden)) for each in (embedded, present))),
            start,
            sizes,
            counts=counts if order is None else None,
            with_gradient=len(sizes) if window is None else window + self.hold,
            kept=len(sizes) if learns_to_stop or unrolling.measures else scored_loops + bool(slots),
        )
        for left in range(min(scored_loops, len(states)), 1, -1):
            hidden, started = states[-left], batch._replace(scored=batch.scored & (counts >= left)[:, None])
            part = started.select(slice(len(hidden)))._replace(divisor=divisor(batch))
            others = others + self._loop_weight * self.loss(self._read(hidden, _first(present, len(hidden))), part)
        if learns_to_stop or unrolling.measures:
            trajectory, weights = self._trajectory(states, batch, counts, present)
            if isinstance(self.halting, TrainableHalting):
                others = others + (self.halting.loss(trajectory) * weights).sum() / divisor(batch)
            if unrolling.measures:
                ran = trajectory.ran * weights[:, None]
                means = (trajectory.losses * ran).sum(dim=0) / ran.sum(dim=0)
                unrolling.loss_by_loop = means[ran.any(dim=0)].tolist()
        unrolling.other_losses = others
        predictions, back = self._read(states[-1], present), None if order is None else order.argsort()
        if slots and self.carry:
            previous = start if len(states) == 1 else torch.cat([states[-2], start[len(states[-2]) :]])
            previous = previous.where((counts > 1)[:, None, None], start)
            seen = batch.inputs, *self.spec.regions(batch.inputs)
            state = LoopState(len(sizes), *seen, previous.detach(), states[-1].detach(), predictions.detach())
            stopped = self._stops(state, batch.scored)
            unrolling.slots = self.carry.advance(slots, _ordered(states[-1], back), _ordered(stopped, back))
        return _ordered(predictions, back)

    def _window(self, batch: Batch, step: int) -> Tensor | int | None:
        """The last loops to backpropagate through: the fewer of the model's and the schedule's."""
        drawn, most = self.loops.window(batch, step), self.gradient_window
        if drawn is None or most is None:
            return most if drawn is None else drawn
        return drawn.clamp(max=most) if isinstance(drawn, Tensor) else min(drawn, most)

    @torch.no_grad()
    def _stops(self, state: LoopState, scored: Tensor) -> Tensor:
        """Whether the halting rule stops each example (example,)."""
        by_position = self.halting.stops_positions(self.spec.reveals_answers)
        stops = doubts(self.halting, state, by_position) == -torch.inf
        return (stops | ~scored).all(dim=-1) if by_position else stops

    def _trajectory(
        self, states: list[Tensor], batch: Batch, counts: Tensor, present: Tensor | None
    ) -> tuple[Trajectory, Tensor]:
        """Every loop's stop logits and losses, and the scored positions of each row of them.

        Those weigh a rule's loss as the task's is weighed, so that the parts of a batch add up to the same gradient.
        """
        sizes, hidden = [len(state) for state in states], torch.cat(states)  # One pass reads all loops.
        answer = self.spec.regions(batch.inputs)[1]
        targets, scored, answer = (
            torch.cat([each[:size] for size in sizes]) for each in (batch.targets, batch.scored, answer)
        )
        by_position = self.halting.stops_positions(self.spec.reveals_answers)
        stops = batch.scored.shape[1] if by_position else 1  # Of one example.

        def apart(values: Tensor) -> Tensor:
            return rearrange(values, "row (stop position) ... -> (row stop) position ...", stop=stops)

        def mean_losses(predictions: Tensor, targets: Tensor, scored: Tensor) -> Tensor:
            losses = position_losses(self.spec.loss, predictions, targets, scored)
            return apart(losses).sum(dim=-1) / apart(scored).sum(dim=-1).clamp(min=1)

        counts, loops = counts.repeat_interleave(stops)[:, None], torch.arange(len(states), device=hidden.device)
        ran = loops < counts

        def by_loop(values: Tensor) -> Tensor:
            """The examples ended together. Line them up by their first loops instead."""
            columns = pad_sequence(list(values.split([size * stops for size in sizes])))
            return columns.gather(1, (loops - counts) % len(states)).where(ran, 0)

        logits = hidden.new_zeros(len(hidden) * stops)
        if isinstance(self.halting, TrainableHalting):
            with full_precision(hidden):
                logits = self.halting(apart(hidden[:, :: self.read_in.stride]), apart(answer))
        outputs = self._read(hidden, None if present is None else torch.cat([present[:size] for size in sizes]))
        losses, right = mean_losses(outputs, targets, scored), None
        if self.spec.classifies:
            right = by_loop(apart((outputs.argmax(dim=-1) == targets) | ~scored).all(dim=-1).float()) > 0
        guess = hidden.new_zeros(*batch.scored.shape, self.spec.output_size)
        scale = mean_losses(guess, batch.targets, batch.scored).abs()
        needed = None if batch.loops is None else batch.loops.repeat_interleave(stops)
        return Trajectory(by_loop(logits), by_loop(losses), ran, needed, scale, right), apart(batch.scored).sum(dim=-1)


def _ordered(values: Tensor, order: Tensor | None) -> Tensor:
    return values if order is None else values[order]


def _first(values: Any, count: int) -> Any:
    return values if values is None or len(values) == count else values[:count]


def _refuse_training(gradient: Tensor) -> None:
    raise UsageError(
        "model(batch) is a looped model's prediction, so a loss on it leaves out the loop schedule and the other terms "
        "of training. Train on model.training_loss(batch, step). To differentiate a prediction, call model.eval()."
    )
