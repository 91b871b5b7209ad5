"""Looped models: one backbone, applied again and again.

h_0 = 0,  h_t = Backbone(h_(t-1) + e)      with input injection, where e is the embedded input
h_0 = e,  h_t = Backbone(h_(t-1))          without
"""

import warnings
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.errors import UsageError, check_range
from icl_lightning.core.losses import position_losses
from icl_lightning.core.model import divisor
from icl_lightning.nn.halting import HaltingRule, OracleHalting
from icl_lightning.nn.learned_halting import TrainableHalting, Trajectory
from icl_lightning.nn.loop_schedules import MAX_TRAINING_LOOPS, LoopSchedule, TaskLoops
from icl_lightning.nn.looping import Loop
from icl_lightning.nn.sequence import SequenceModel
from icl_lightning.nn.transformer import Transformer


class LoopedModel(SequenceModel):
    """A model whose backbone is shared by all loops.

    In a training step `forward` runs the schedule's loops. Anywhere else, it runs until the halting rule stops.

    Args:
        loops: How many loops training runs.
        halting: How many loops a prediction runs. It can change after training.
        injection: Whether the input is added to the state before every loop.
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
        injection: bool = True,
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
        if isinstance(halting, TrainableHalting):
            halting = deepcopy(halting) if halting.built else halting  # Another model has the first one's weights.
            halting.build(self.read_out.in_features)
            halting.built = True
        self.loops, self.halting, self.injection, self.checkpointing = loops, halting, injection, checkpointing
        self.gradient_window, self.loss_window, self.hold = gradient_window, loss_window, hold
        # A halting rule would have to stop a prompt and its queries together, so each position gets its own pass.
        self.reads_queries = False
        self._in_training_step = False
        self._other_losses: Tensor | None = None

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

    def on_fit_start(self) -> None:
        if not isinstance(self.halting, TrainableHalting):
            for name, value in vars(self.halting).items():
                if isinstance(value, nn.Module | nn.Parameter):
                    subject = f"{type(self.halting).__name__}.{name}"
                    warnings.warn(f"{subject} is neither trained nor saved. Subclass TrainableHalting.", stacklevel=1)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        if batch.queries is not None:
            raise UsageError("A looped model cannot train on shifted queries. Put the shift under evaluate.")
        self._in_training_step = True
        try:
            return super().training_step(batch, batch_idx)
        finally:
            self._in_training_step = False

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        """After a training pass, this includes the losses of the earlier loops and of the halting rule."""
        loss, others, self._other_losses = super().loss(predictions, batch), self._other_losses, None
        return loss if others is None else self._loop_weight * loss + others

    def loop(self, inputs: Tensor) -> Loop:
        """The loop over these inputs, for any halting rule to run."""
        embedded, present = self._embed(inputs), self._unpadded(inputs)

        def step(hidden: Tensor, running: Tensor) -> Tensor:
            return self._step(hidden, embedded[running], None if present is None else present[running])

        return Loop(step, self._predict, self._start(embedded), inputs, *self.spec.regions(inputs))

    @property
    def _is_training(self) -> bool:
        """Also in a subclass's own `training_step`, which Lightning runs with gradients, in training mode."""
        fitting = self._trainer is not None and self.trainer.training
        return self._in_training_step or (fitting and self.training and torch.is_grad_enabled())

    @property
    def _loop_weight(self) -> float:
        """The share of the loss that each scored loop has."""
        return 0.0 if getattr(self.halting, "replaces_loss", False) else 1 / (self.loss_window + self.hold)

    def _outputs(self, batch: Batch) -> Tensor:
        if self._is_training:
            return self._training_outputs(batch)
        halted = self.loop(batch.inputs).run(self.halting, batch.loops)
        self.measurements, self._other_losses = {"loops": halted.loops}, None
        return self._predict(halted.hidden)

    def _start(self, embedded: Tensor) -> Tensor:
        return torch.zeros_like(embedded) if self.injection else embedded

    def _step(self, hidden: Tensor, embedded: Tensor, present: Tensor | None) -> Tensor:
        hidden = hidden + embedded if self.injection else hidden
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(self._run_backbone, hidden, present, use_reentrant=False)
        return self._run_backbone(hidden, present)

    def _training_outputs(self, batch: Batch) -> Tensor:
        """The predictions after each example's last loop. The other terms of the loss are kept for `loss`."""
        counts = torch.as_tensor(self.loops.counts(batch, self.global_step)).expand(len(batch.inputs))
        counts, order = counts.cpu().sort(descending=True, stable=True)
        check_range("A loop schedule's count", int(counts[-1]), 1)
        batch = batch.select(order)._replace(divisor=divisor(batch))
        embedded = self._embed(batch.inputs)
        states = self._unroll(embedded, self._unpadded(batch.inputs), counts + self.hold)

        others = torch.zeros((), device=embedded.device)
        if self.gradient_window and not self.injection:
            others = others + 0 * embedded.sum()  # The window may miss the read-in, and DDP needs every gradient.
        for hidden in states[-self.loss_window - self.hold : -1]:
            part = batch.select(slice(len(hidden)))._replace(divisor=batch.divisor)
            others = others + self._loop_weight * self.loss(self._predict(hidden), part)
        if isinstance(self.halting, TrainableHalting):
            # Weighted as the task's loss is, so that the parts of a batch add up to the same gradient.
            losses = self.halting.loss(self._trajectory(states, batch, counts + self.hold))
            others = others + (losses * batch.scored.sum(dim=-1)).sum() / divisor(batch)
        self._other_losses = others
        return self._predict(states[-1])[order.argsort()]

    def _unroll(self, embedded: Tensor, present: Tensor | None, counts: Tensor) -> list[Tensor]:
        """The states after each loop, of the examples that have started. `counts` falls from first to last.

        The examples join the loop one after another, so that all end together and none runs a loop too many.
        """
        start, window = self._start(embedded), (self.gradient_window or int(counts[0])) + self.hold
        kept = int(counts[0]) if isinstance(self.halting, TrainableHalting) else self.loss_window + self.hold
        hidden, states = start[:0], []
        for left in range(int(counts[0]), 0, -1):
            running = int((counts >= left).sum())
            with torch.set_grad_enabled(torch.is_grad_enabled() and left <= window):
                if running > len(hidden):
                    hidden = torch.cat([hidden, start[len(hidden) : running]])
                inputs = embedded[:running] if running < len(embedded) else embedded
                hidden = self._step(hidden, inputs, None if present is None else present[:running])
            states += [hidden] if left <= kept else []
        return states

    def _trajectory(self, states: list[Tensor], batch: Batch, counts: Tensor) -> Trajectory:
        """Read all loops in one pass, with a row for each pair of an example and one of its loops."""
        assert isinstance(self.halting, TrainableHalting)
        first_columns = len(states) - counts
        column, example = (torch.arange(len(states)).unsqueeze(-1) >= first_columns).nonzero(as_tuple=True)
        example, loop = (index.to(batch.scored.device) for index in (example, column - first_columns[example]))
        hidden, scored = torch.cat(states), batch.scored[example]
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.halting(hidden[:, :: self.read_in.stride], self.spec.regions(batch.inputs)[1][example])
        losses = position_losses(self.spec.loss, self._predict(hidden), batch.targets[example], scored)

        def by_loop(values: Tensor) -> Tensor:
            return values.new_zeros(len(counts), len(states)).index_put((example, loop), values)

        means = losses.sum(dim=-1) / scored.sum(dim=-1).clamp(min=1)
        return Trajectory(by_loop(logits), by_loop(means), by_loop(torch.ones_like(loop).bool()), batch.loops)


class LoopedTransformer(LoopedModel, Transformer):
    """A transformer whose `layers` blocks, with their positions and last norm, are shared by all loops."""
