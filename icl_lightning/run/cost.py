"""What a run cost: its parameters, the FLOPs and time of its training, and the FLOPs of one answer."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import torch
from lightning import Callback, LightningModule, Trainer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from icl_lightning.core.checkpoints import Checkpoint
from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import predict
from icl_lightning.core.model import Model, divisor
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.task import Task
from icl_lightning.errors import root_cause
from icl_lightning.nn.transformer import Transformer

_MAX_COUNTED_STEPS = 32
_MAX_COUNTED_EXAMPLES = 32
_PROBES = 4
_aten = torch.ops.aten
# Products that torch's counter has no formula for. Each takes the shapes of the arguments.
_FORMULAS = {
    _aten.linalg_solve_triangular: lambda matrix, *_, out_shape, **__: matrix[-1] * math.prod(out_shape),
    _aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
    _aten.addmv: lambda _, matrix, *__, **___: 2 * math.prod(matrix),
    _aten.dot: lambda vector, *_, **__: 2 * math.prod(vector),
}


class Stopwatch(Callback):
    """Keeps the time of training in each checkpoint, so that it adds up over resumes."""

    def __init__(self) -> None:
        self.before: list[float] | None = [0.0, 0.0]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        self.before = checkpoint.get("training_seconds")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = perf_counter(), process_time()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        if self.before is not None:
            clocks = zip(self.before, self.start, (perf_counter(), process_time()), strict=True)
            checkpoint["training_seconds"] = [before + now - start for before, start, now in clocks]


def training_record(model: Model, task: Task, checkpoint: Checkpoint) -> dict[str, Any]:
    """Entries of `run.json`, with None for what is unknown. `model` is a spare copy with the checkpoint's weights."""
    seconds, cpu_seconds = checkpoint.get("training_seconds") or (None, None)
    parameters = sum(each.numel() for each in model.parameters())
    record = {"parameters": parameters, "flops": None, "seconds": seconds, "cpu_seconds": cpu_seconds}
    try:
        record["validation_loss"] = loss if math.isfinite(loss := validation_loss(model, task)) else None
        record["inference_flops"] = inference_flops(model, task)
        record["flops"] = training_flops(model, task, checkpoint["global_step"])
    except Exception as error:  # Such as a `training_step` that needs its trainer. The run itself has succeeded.
        print(f"The FLOPs could not be counted ({root_cause(error)}).", file=sys.stderr)
    return record


def validation_loss(model: Model, task: Task) -> float:
    """The model's mean loss over the scored positions of the validation set."""
    total = count = 0.0
    for batch in task.for_model(model).held_out("validation", task.validation_examples):
        batch = batch.to(model.device)
        total += float(model.loss(teacher_forced(model, batch), batch) * divisor(batch))
        count += float(divisor(batch))
    return total / count


def inference_flops(model: Model, task: Task) -> int:
    """The FLOPs of the matrix products in predicting one example of the first validation batch, as evaluation does."""
    return round(_flops_per_example(partial(predict, model), task.for_model(model).batch("validation", 0)))


def training_flops(model: Model, task: Task, steps: int) -> int:
    """The FLOPs of the matrix products in the forward and backward passes of the first `steps` steps.

    Curricula and loop schedules change the cost of a step. Unless a few steps agree, this is an estimate from more,
    each in the middle of an equal stretch. The model is left unfit for training.
    """
    count = min(math.isqrt(steps) + 1, steps, _MAX_COUNTED_STEPS)
    middles = [int((index + 0.5) * steps / count) for index in range(count)]
    probes = {middles[index * (count - 1) // (_PROBES - 1)] for index in range(_PROBES)}
    if type(model) is Transformer:  # Its cost depends on the batch's shape alone, so one step of each shape will do.
        probes = {*{task.batch("train", step).inputs.shape: step for step in probes}.values()}
    costs = [_step_flops(model.train(), task, step) for step in probes]
    if len(set(costs)) > 1:
        costs += [_step_flops(model, task, step) for step in middles if step not in probes]
    return round(steps * sum(costs) / len(costs)) if costs else 0


def _step_flops(model: Model, task: Task, step: int) -> float:
    @torch.enable_grad()
    @patch.object(type(model), "global_step", step)  # Without a trainer it would be 0, and a loop schedule reads it.
    def train(part: Batch) -> None:
        own_step = type(model).training_step is not Model.training_step
        output: Any = model.training_step(part, 0) if own_step else model.carried_loss(part, step)[0]
        (output["loss"] if isinstance(output, dict) else output).backward()

    batch = task.batch("train", step, model.device)
    return len(batch.inputs) * _flops_per_example(train, batch)


def _flops_per_example(run: Callable[[Batch], Any], batch: Batch) -> float:
    examples, length = batch.scored.shape
    at_most = max(1, min(_MAX_COUNTED_EXAMPLES, 2**24 // length**2))  # Unfused attention holds length x length.
    part = batch.select(slice(None, None, math.ceil(examples / at_most)))
    with (
        warnings.catch_warnings(action="ignore"),  # `self.log` warns that there is no trainer.
        # The counter takes fused attention on a CPU, and fused LSTMs anywhere, to cost nothing.
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        torch.backends.cudnn.flags(enabled=False),
        FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
    ):
        run(part)
    return counter.get_total_flops() / len(part.inputs)
