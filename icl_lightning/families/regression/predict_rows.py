"""A trained regression model as a predictor for the rows of a user's table."""

import numpy as np
import torch
import torch.nn.functional as F
from einops import repeat
from numpy.typing import ArrayLike
from torch import Tensor

from icl_lightning import Batch, Predictor, Task, UsageError, check_range, generator, predict
from icl_lightning.families.regression.task import FunctionTask

MAX_CONTEXTS = 10**5
_TOKENS_AT_ONCE = 2**13


def predict_rows(
    model: Predictor,
    task: Task,
    features: ArrayLike,
    labels: ArrayLike,
    queries: ArrayLike,
    *,
    standardise: bool = True,
    contexts: int = 32,
    seed: int = 0,
) -> Tensor:
    """Predict a label for each query row, from labelled rows given in context. Nothing is trained.

    Args:
        model: A model or a solver.
        task: The task that the model was trained on. It sets the most features, and the rows that one prompt holds.
        features: The labelled rows (row, feature). Missing features are padded with zeros.
        labels: Their labels (row,). For a classifier, -1 and +1, and the result is the probability of +1.
        queries: The rows to predict (query, feature).
        standardise: Centre the labelled rows' features and labels, and bring them to the scale seen in training.
        contexts: With more rows than a prompt holds, average the predictions from so many random subsets of them.
        seed: Seeds those subsets.
    """
    if not isinstance(task, FunctionTask):
        raise UsageError(f"predict_rows needs a FunctionTask, but got {type(task).__name__}.")
    xs, ys, asked = _numbers("features", features, 2), _numbers("labels", labels, 1), _numbers("queries", queries, 2)
    rows, width = xs.shape
    if len(ys) != rows or asked.shape[1] != width:
        shapes = ", ".join(str(tuple(each.shape)) for each in (xs, ys, asked))
        raise UsageError(f"The shapes must be (row, feature), (row,) and (query, feature), but are {shapes}.")
    if not 0 < width <= task.dims:
        raise UsageError(f"The model was trained on at most {task.dims} features, but the table has {width}.")
    if task.points < 2:
        raise UsageError("The model was trained on prompts of one point, which hold no labelled row.")
    check_range("contexts", contexts, 1, MAX_CONTEXTS)
    check_range("seed", seed, 0, 2**32 - 1)
    classifies = task.functions.classifies
    if classifies and (ys.abs() != 1).any():
        raise UsageError("A classifier's labels must be -1 or +1.")

    offset, scale = ys.new_zeros(()), ys.new_ones(())
    if standardise:
        centre, spread = xs.mean(dim=0), xs.std(dim=0, correction=0) / task.input_scale
        # A feature that never varies says nothing, so it becomes a zero.
        spread = spread.where(xs.amax(dim=0) > xs.amin(dim=0), torch.inf)
        xs, asked = (xs - centre) / spread, (asked - centre) / spread
    if standardise and not classifies:
        trained_spread = task.functions.mean_square(width) ** 0.5 * task.input_scale * task.weight_scale
        offset, scale = ys.mean(), (ys.std(correction=0) / trained_spread).clamp(min=1e-300)

    ys, subsets = (ys - offset) / scale, _subsets(rows, task.points - 1, contexts, seed)
    mean = sum(_predict_from(model, task, xs[subset], ys[subset], asked) for subset in subsets) / len(subsets)
    return offset + scale * mean


def _subsets(rows: int, size: int, count: int, seed: int) -> Tensor:
    """Rows (context, size). Each shuffle of the table is dealt out before the next, so rows count about equally."""
    if rows <= size:
        return torch.arange(rows).unsqueeze(0)
    rng, from_one = generator(seed), rows // size
    shuffles = [torch.randperm(rows, generator=rng)[: from_one * size] for _ in range(-(-count // from_one))]
    return torch.cat(shuffles).view(-1, size)[:count]


def _predict_from(model: Predictor, task: FunctionTask, xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """(query,): the label, or the probability of +1, with each query as the last point of one prompt."""
    rows, width = xs.shape
    prompt = torch.cat([F.pad(xs, (0, task.dims - width, 0, 1)), F.pad(ys, (1, 0)).unsqueeze(-1)], dim=-1).float()
    parts = []
    for part in queries.split(_TOKENS_AT_ONCE // rows + 1):
        inputs = repeat(prompt, "point feature -> query point feature", query=len(part)).clone()
        inputs[:, -1, :width] = part
        scored = torch.zeros(inputs.shape[:2], dtype=torch.bool)
        scored[:, -1] = True
        no_targets = scored.long() * 0 if task.functions.classifies else torch.zeros_like(inputs[..., :1])
        parts.append(predict(model, Batch(inputs, no_targets, scored))[:, -1].double())
    outputs = torch.cat(parts)
    return outputs.softmax(dim=-1)[:, 1] if task.functions.classifies else task.spec.point(outputs)[:, 0]


def _numbers(name: str, given: ArrayLike, axes: int) -> Tensor:
    try:
        values = torch.from_numpy(np.asarray(given, dtype=np.float64).copy())
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must hold numbers only: {error}") from error
    if values.ndim != axes or not len(values):
        raise UsageError(f"{name} must have {axes} axes and at least one row, but has shape {tuple(values.shape)}.")
    if len(holes := (~values.isfinite()).nonzero()):
        raise UsageError(f"{name} has a missing or infinite value at index {holes[0].tolist()}.")
    return values
