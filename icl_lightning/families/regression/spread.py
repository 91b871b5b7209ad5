"""Predictions with a spread, as prior-fitted networks make them: a Gaussian for each label, and the best such."""

import math
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from icl_lightning import Batch, Loss, Score, TaskSolver, UsageError
from icl_lightning.families.regression.functions import LinearFunctions
from icl_lightning.families.regression.solvers import unpack
from icl_lightning.families.regression.task import FunctionTask

_Z_90 = NormalDist().inv_cdf(0.95)


class GaussianLoss(Loss):
    """The negative log-likelihood in nats. A model's outputs are the targets' means, and then their log-variances."""

    outputs, point, metric = 2, 0, "nll"

    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        if predictions.shape[-1] != 2 * targets.shape[-1]:
            raise UsageError("GaussianLoss needs a mean and a log-variance for each target: spec.output_size outputs.")
        mean, log_variance = predictions.chunk(2, dim=-1)
        return ((targets - mean).square() * (-log_variance).exp() + log_variance + math.log(2 * math.pi)).mean(-1) / 2

    def scores(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """`coverage` is the share of an example's targets that are inside their 90% intervals."""
        mean, log_variance = predictions.chunk(2, dim=-1)
        inside = ((batch.targets - mean).abs() <= _Z_90 * (log_variance / 2).exp()).float().mean(dim=-1)
        # An example is one measurement, since its positions are correlated.
        counts = batch.scored.sum(dim=1)
        return {"coverage": Score(((inside * batch.scored).sum(dim=1) / counts)[counts > 0], proportion=True)}

    def from_moments(self, mean: Tensor, variance: Tensor) -> Tensor:
        """As a model's outputs."""
        return torch.cat([mean, variance.clamp(min=1e-30).log()], dim=-1)


class LinearBayes(TaskSolver[FunctionTask]):
    """The exact posterior prediction for noisy linear functions, given the training task's prior and noise.

    For `w ~ N(0, I)` and noise of variance `s^2`, it has ridge's mean, and the variance
    `s^2 (1 + x^T (X^T X + s^2 I)^-1 x)`. Under any other loss than `GaussianLoss`, it gives the mean alone.
    """

    solves = FunctionTask
    reads_queries = True

    def fit(self, task: Any) -> Self:
        if type(getattr(task, "functions", None)) is not LinearFunctions or not task.noise:
            raise UsageError("LinearBayes needs a task of LinearFunctions with noise. Without noise, use LeastSquares.")
        return super().fit(task)

    def __call__(self, batch: Batch) -> Tensor:
        # A Kalman filter on the weights (prompt, dim, 1), which takes in one example after each prediction.
        xs, ys, queries = (part.double().unsqueeze(-1).unbind(dim=1) for part in unpack(batch))
        weights, noise, moments = torch.zeros_like(xs[0]), self.task.noise**2, []
        covariance = torch.full_like(weights[..., 0], self.task.weight_scale**2).diag_embed()
        for x, y, query in zip(xs, ys, queries, strict=True):
            moments.append(torch.cat([query.mT @ weights, query.mT @ covariance @ query + noise], dim=-1))
            spread = covariance @ x
            gain = spread / (x.mT @ spread + noise)
            weights, covariance = weights + gain * (y[..., None] - x.mT @ weights), covariance - gain @ spread.mT
        mean, variance = torch.cat(moments, dim=1).to(batch.inputs.dtype).chunk(2, dim=-1)
        loss = self.task.loss
        return loss.from_moments(mean, variance) if isinstance(loss, GaussianLoss) else mean
