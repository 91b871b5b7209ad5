"""Score models and solvers on the same unseen examples."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Predictor, Spec, call
from icl_lightning.core.means import Means
from icl_lightning.core.randomness import seeded
from icl_lightning.core.rows import Row
from icl_lightning.core.task import Split, Task


def evaluate(
    task: Task,
    predictors: Mapping[str, Predictor],
    *,
    examples: int = 1280,
    name: str = "standard",
    split: Split = "test",
) -> list[Row]:
    """Each predictor's metrics on a split of the task, as rows of `results.csv` for the evaluation `name`."""
    means = Means()
    for index, batch in enumerate(task.held_out(split, examples)):
        for predictor_name, predictor in predictors.items():
            with seeded(hash((task.eval_seed, index))):  # A model with noise gets the same results each time.
                predictions = answer(predictor, batch, task.spec)
            means.add_scores(name, predictor_name, task, predictions, batch, measurements_of(predictor))
    return means.rows()


def directions(task: Task) -> dict[str, bool | None]:
    """The `higher_is_better` that each of the task's metrics declares."""
    batch = task.batch("test", 0).select(slice(2))
    scores = task.score(torch.zeros(*batch.scored.shape, task.spec.output_size, device="cpu"), batch)
    return {metric: score.higher_is_better for metric, score in scores.items()}


def measurements_of(predictor: Predictor) -> Mapping[str, Tensor]:
    """What a model's last forward pass left in `measurements`, such as the loops used. Solvers have none."""
    return getattr(predictor, "measurements", {})


def answer(predictor: Predictor, batch: Batch, spec: Spec) -> Tensor:
    """Predictions as they are scored. In an autoregressive task the predictor reads its own greedy choices."""
    if not spec.autoregressive:
        return predict(predictor, batch)
    _, in_answer = spec.regions(batch.inputs)
    to_write = in_answer & F.pad(in_answer, (1, -1))
    inputs = batch.inputs.masked_fill(to_write, 0)
    logits = torch.zeros(*inputs.shape, spec.output_size, device=inputs.device)
    for position in in_answer.any(dim=0).nonzero().flatten().tolist():
        chosen = logits[:, position - 1].argmax(dim=-1)
        inputs[:, position] = chosen.where(to_write[:, position], inputs[:, position])
        so_far = {field: getattr(batch, field)[:, : position + 1] for field in ("targets", "scored")}
        logits[:, position] = predict(predictor, batch._replace(inputs=inputs[:, : position + 1], **so_far))[:, -1]
    return logits


@torch.no_grad()
def predict(predictor: Predictor, batch: Batch) -> Tensor:
    """Predictions on the batch's device. A module runs on its own device, in evaluation mode."""
    if not isinstance(predictor, nn.Module):
        return call(predictor, batch)
    device = next(predictor.parameters(), batch.inputs).device
    modes = {module: module.training for module in predictor.modules()}
    try:
        return call(predictor.eval(), batch.to(device)).to(batch.inputs.device)
    finally:
        for module, training in modes.items():
            module.training = training
