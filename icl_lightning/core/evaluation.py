"""The one way to a number: held-out batches, predictions, scores, rows.

Validation, tests, exports and analyses all go this way. So it is decided here alone what a model has not trained on,
how its noise is seeded, and that it writes an answer without seeing the true one.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Predictor, Spec
from icl_lightning.core.generation import write_answers
from icl_lightning.core.means import Means
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.rows import Count, Row, Rows
from icl_lightning.core.sampling import check_samples, sampled_scores
from icl_lightning.core.task import Split, Task
from icl_lightning.errors import UsageError


def evaluate(
    task: Task,
    predictors: Mapping[str, Predictor],
    *,
    examples: int | None = None,
    name: str = "standard",
    split: Split = "test",
    samples: int = 1,
    temperature: float = 1.0,
) -> Rows:
    """Each predictor's metrics on a split of the task, as rows of `results.csv` for the evaluation `name`.

    All get the same examples, of which no model among them has trained on any. By default those are all of a finite
    split, or else 1,280. With several `samples`, a model that writes its answers also samples so many at the
    `temperature`, for pass@k and the majority's answer. Its other metrics stay greedy.
    """
    check_samples(task, samples, temperature if samples > 1 else 0)
    if samples == 1 and temperature != 1:
        raise UsageError("temperature cannot act on one sample, which is greedy. Set samples too.")
    if models := [predictor for predictor in predictors.values() if hasattr(predictor, "trained_on")]:
        task = task.for_model(*models)
    means, scored = Means(), 0
    for batch in task.held_out(split, examples):
        scored += len(batch.inputs)
        for key, predictor in predictors.items():
            predictions = predict(predictor, batch, task.spec)
            measurements = dict(getattr(predictor, "measurements", {}))
            if samples > 1 and isinstance(predictor, nn.Module):
                measurements |= sampled_scores(predictor, task, batch, samples, temperature)
            means.add_scores(name, key, task, predictions, batch, measurements)
    return Rows(means.rows(), {name: Count(scored, task.left_out(split))})


def headlines(rows: Iterable[Row]) -> dict[str, float]:
    """One predictor's values by `evaluation/metric`: over all places if there is such a row, or at the largest x."""
    return {f"{row.evaluation}/{row.metric}": row.value for row in rows}  # `Means` gives them in that order.


def directions(task: Task) -> dict[str, bool | None]:
    """The `higher_is_better` that each of the task's metrics declares."""
    batch = task.batch("test", 0).select(slice(2))
    scores = task.score(torch.zeros(*batch.scored.shape, task.spec.output_size, device="cpu"), batch)
    return {metric: score.higher_is_better for metric, score in scores.items()}


def predict(predictor: Predictor, batch: Batch, spec: Spec | None = None) -> Tensor:
    """Predictions as they are scored, on the batch's device.

    A module runs on its own device, in evaluation mode, with noise from the batch's seed. In an autoregressive task
    the predictor reads its own greedy choices. A plain function needs the task's `spec` for that.
    """
    spec = spec or getattr(predictor, "spec", None)
    if spec and spec.autoregressive:
        return write_answers(predictor, batch, spec)[1]
    return teacher_forced(predictor, batch)
