"""The plug point for reference algorithms."""

from abc import ABC, abstractmethod

from torch import Tensor

from icl_lightning.contracts import Batch


class Solver(ABC):
    """A predictor with nothing to train, which a recipe can name."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """Predictions (example, position, output)."""
