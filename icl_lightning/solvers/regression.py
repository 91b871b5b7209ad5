"""Reference solvers for regression prompts. Each predicts point k from the k before it, for all k at once."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from icl_lightning.contracts import Batch
from icl_lightning.errors import UsageError, check_range
from icl_lightning.solvers.base import Solver


class RegressionSolver(Solver):
    """A solver for prompts whose positions hold a point, then the label of the point before."""

    @abstractmethod
    def predict(self, xs: Tensor, ys: Tensor) -> Tensor:
        """From (prompt, point, dim) and (prompt, point) to (prompt, point). Point k may use only `ys[:, :k]`."""

    def __call__(self, batch: Batch) -> Tensor:
        if batch.inputs.ndim != 3:
            raise UsageError(f"{type(self).__name__} solves regression prompts, but this task's inputs are tokens.")
        xs, previous_ys = batch.inputs[..., :-1], batch.inputs[..., -1]
        ys = F.pad(previous_ys, (-1, 1))  # The last label is in no input, and no prediction needs it.
        return rearrange(self.predict(xs, ys), "prompt point -> prompt point 1")


class LeastSquares(RegressionSolver):
    """The minimum-norm linear fit, `w = X^+ y`."""

    def predict(self, xs: Tensor, ys: Tensor) -> Tensor:
        # With L L^T = X X^T + penalty I and z = L^-1 y, ridge predicts tril(L, -1) z for all prefixes.
        gram = _gram(xs.double())
        squared_norms = gram.diagonal(dim1=-2, dim2=-1)
        # The penalty only makes the factor exist. It must be one number, or it would weigh noisy examples unequally.
        squared_norms += 1e-12 * squared_norms.mean(dim=-1, keepdim=True) + 1e-100
        factor = torch.linalg.cholesky(gram)
        zs = torch.linalg.solve_triangular(factor, ys.double().unsqueeze(-1), upper=False)
        return (factor.tril(-1) @ zs).squeeze(-1).to(ys.dtype)


class Averaging(RegressionSolver):
    """`w = mean(y_i x_i)`: one step of gradient descent from zero."""

    def predict(self, xs: Tensor, ys: Tensor) -> Tensor:
        examples_seen = torch.arange(xs.shape[1], device=xs.device)
        return _weighted_labels(_gram(xs).tril(-1), ys) / examples_seen.clamp(min=1)


class NearestNeighbours(RegressionSolver):
    """The mean label of the nearest examples.

    Args:
        neighbours: How many to average, once that many have been seen.
    """

    def __init__(self, neighbours: int = 3) -> None:
        check_range("neighbours", neighbours, 1)
        self.neighbours = neighbours

    def predict(self, xs: Tensor, ys: Tensor) -> Tensor:
        points = xs.shape[1]
        seen = torch.ones(points, points, dtype=torch.bool, device=xs.device).tril(-1)
        distances = torch.cdist(xs, xs, compute_mode="donot_use_mm_for_euclid_dist").where(seen, torch.inf)
        nearest = distances.topk(min(self.neighbours, points), largest=False).indices
        chosen = torch.zeros_like(distances).scatter_(-1, nearest, 1.0) * seen
        return _weighted_labels(chosen, ys) / chosen.sum(dim=-1).clamp(min=1)


def _gram(xs: Tensor) -> Tensor:
    return einsum(xs, xs, "prompt query dim, prompt example dim -> prompt query example")


def _weighted_labels(weights: Tensor, ys: Tensor) -> Tensor:
    return einsum(weights, ys, "prompt query example, prompt example -> prompt query")
