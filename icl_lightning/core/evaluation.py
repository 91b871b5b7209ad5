"""The one way to a number: held-out batches, predictions, scores, rows.

Validation, tests, exports and analyses all go this way. So it is decided here alone what a model has not trained on,
how its noise is seeded, and that it writes an answer without seeing the true one.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import DoublePrecision
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Predictor, Spec, call
from icl_lightning.core.means import Means
from icl_lightning.core.randomness import seeded
from icl_lightning.core.rows import Count, Row, Rows
from icl_lightning.core.task import Split, Task


def evaluate(
    task: Task,
    predictors: Mapping[str, Predictor],
    *,
    examples: int | None = None,
    name: str = "standard",
    split: Split = "test",
) -> Rows:
    """Each predictor's metrics on a split of the task, as rows of `results.csv` for the evaluation `name`.

    All get the same examples, of which no model among them has trained on any. By default those are all of a finite
    split, or else 1,280.
    """
    if models := [predictor for predictor in predictors.values() if hasattr(predictor, "trained_on")]:
        task = task.for_model(*models)
    means, scored = Means(), 0
    for batch in task.held_out(split, examples):
        scored += len(batch.inputs)
        for key, predictor in predictors.items():
            predictions = answer(predictor, batch, task.spec)
            means.add_scores(name, key, task, predictions, batch, getattr(predictor, "measurements", None))
    return Rows(means.rows(), {name: Count(scored, task.left_out(split))})


def headlines(rows: Iterable[Row]) -> dict[str, float]:
    """One predictor's values by `evaluation/metric`: over all places if there is such a row, or at the largest x."""
    return {f"{row.evaluation}/{row.metric}": row.value for row in rows}  # `Means` gives them in that order.


def directions(task: Task) -> dict[str, bool | None]:
    """The `higher_is_better` that each of the task's metrics declares."""
    batch = task.batch("test", 0).select(slice(2))
    scores = task.score(torch.zeros(*batch.scored.shape, task.spec.output_size, device="cpu"), batch)
    return {metric: score.higher_is_better for metric, score in scores.items()}


def answer(predictor: Predictor, batch: Batch, spec: Spec | None = None) -> Tensor:
    """Predictions as they are scored, on the batch's device.

    A module runs on its own device, in evaluation mode, with noise from the batch's seed. In an autoregressive task
    the predictor reads its own greedy choices. A plain function needs the task's `spec` for that.
    """
    spec = spec or getattr(predictor, "spec", None)
    return _decode(predictor, batch, spec)[1] if spec and spec.autoregressive else predict(predictor, batch)


def as_written(predictor: Predictor, batch: Batch, spec: Spec) -> Batch:
    """The batch as the predictor reads it: with its own greedy choices in place of any true answer in the inputs."""
    return batch._replace(inputs=_decode(predictor, batch, spec)[0]) if spec.autoregressive else batch


def _decode(predictor: Predictor, batch: Batch, spec: Spec) -> tuple[Tensor, Tensor]:
    """The inputs with the answer that the predictor writes, and the logits that it chose from."""
    _, in_answer = spec.regions(batch.inputs)
    to_write = in_answer & F.pad(in_answer, (1, -1))
    inputs = batch.inputs.masked_fill(to_write, 0)
    logits = torch.zeros(*inputs.shape, spec.output_size, device=inputs.device)
    for position in in_answer.any(dim=0).nonzero().flatten().tolist():
        chosen = logits[:, position - 1].argmax(dim=-1)
        inputs[:, position] = chosen.where(to_write[:, position], inputs[:, position])
        so_far = {field: getattr(batch, field)[:, : position + 1] for field in ("targets", "scored")}
        logits[:, position] = predict(predictor, batch._replace(inputs=inputs[:, : position + 1], **so_far))[:, -1]
    return inputs, logits


@torch.no_grad()
def predict(predictor: Predictor, batch: Batch) -> Tensor:
    """One pass over the inputs as they are, on the batch's device."""
    with evaluating(predictor, batch) as moved:
        return call(predictor, moved).to(batch.inputs.device)


@contextmanager
def evaluating(predictor: object, batch: Batch) -> Iterator[Batch]:
    """Seed the noise, and put a module in evaluation mode. Gives the batch on the module's device, in its precision."""
    modules = list(predictor.modules()) if isinstance(predictor, nn.Module) else []
    modes = [module.training for module in modules]
    if modules:
        weight = next(modules[0].eval().parameters(), batch.inputs)
        batch = batch.to(weight.device)
        if weight.dtype == torch.float64:
            batch = DoublePrecision().convert_input(batch)
    try:
        with seeded(batch.seed, batch.inputs.device):
            yield batch
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
