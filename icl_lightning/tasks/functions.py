"""Function classes: the families of functions that a prompt's labels come from."""

from abc import ABC, abstractmethod

import torch
from einops import einsum
from torch import Tensor


class FunctionClass(ABC):
    """A distribution over functions from vectors to numbers."""

    @abstractmethod
    def labels(self, xs: Tensor, rng: torch.Generator) -> Tensor:
        """Draw one function for each prompt and apply it: (prompt, point, dim) -> (prompt, point)."""

    def mean_square(self, dims: int) -> float:
        """E[f(x)^2] for standard normal x. Errors are divided by it, so that predicting zero scores 1."""
        return 1.0


class LinearFunctions(FunctionClass):
    """f(x) = w.x with w ~ N(0, I)."""

    def labels(self, xs: Tensor, rng: torch.Generator) -> Tensor:
        prompts, _, dims = xs.shape
        ws = torch.randn(prompts, dims, generator=rng, device=rng.device)
        return einsum(xs, ws, "prompt point dim, prompt dim -> prompt point")

    def mean_square(self, dims: int) -> float:
        return dims
