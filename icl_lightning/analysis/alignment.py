"""Gradient alignment: which linear function does a regression model apply to its query?

A model that does least squares predicts `(X^+ y).x`, so its gradient in the query `x` points along `X^+ y`: the true
weights, projected on the span of the examples that it has seen.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.analysis.metrics import MeanByX
from icl_lightning.analysis.results import MODEL, Row
from icl_lightning.contracts import Batch, Predictor
from icl_lightning.errors import UsageError
from icl_lightning.tasks.base import Task


def gradient_alignment(predictor: Predictor, task: Task, examples: int) -> list[Row]:
    """After each number of examples, the mean cosine between the gradient in the query and the least-squares fit."""
    spec = task.spec
    if (spec.inputs, spec.label_size, spec.output_size) != ("vectors", 1, 1):
        raise UsageError("Gradient alignment needs a task of points with one label each.")
    cosines = MeanByX(spec.max_length)
    for batch in task.held_out("test", examples):
        inputs = batch.inputs.clone().requires_grad_()
        predictions = predictor(batch._replace(inputs=inputs))
        for seen in range(1, inputs.shape[1]):
            (gradient,) = torch.autograd.grad(predictions[:, seen].sum(), inputs, retain_graph=True)
            cosine = F.cosine_similarity(gradient[:, seen, :-1], _fitted_weights(batch, seen))[batch.scored[:, seen]]
            cosines.update(cosine, torch.full_like(cosine, seen, dtype=torch.long))
    return cosines.rows("gradient", MODEL, "alignment")


def _fitted_weights(batch: Batch, seen: int) -> Tensor:
    xs, ys = batch.inputs[:, :seen, :-1].double(), batch.targets[:, :seen].double()
    return (torch.linalg.pinv(xs) @ ys).squeeze(-1).float()
