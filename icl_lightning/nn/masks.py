"""Masks: which tokens each token may attend to."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import check_range


class Mask(Recorded, ABC):
    """A rule on token indices."""

    @abstractmethod
    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Booleans (query, key), from indices of that shape: true where the query may attend to the key."""


class CausalMask(Mask):
    """A token sees itself and all before it."""

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return key <= query


class PrefixMask(Mask):
    """The first tokens all see each other, and the rest are causal.

    Args:
        length: Tokens in the prefix.
    """

    def __init__(self, length: int) -> None:
        self.length = check_range("length", length, 0, 2**31)

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) | (key < self.length)


class WindowMask(Mask):
    """A token sees only the latest ones.

    Args:
        size: Tokens seen, the query included.
    """

    def __init__(self, size: int) -> None:
        self.size = check_range("size", size, 1, 2**31)

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - self.size)


class FullMask(Mask):
    """Every token sees every other."""

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return torch.ones_like(key, dtype=torch.bool)


class NeighbourMask(Mask):
    """Follows a task's structure: a token has several kinds of neighbours, and each head sees one kind.

    Where neighbours are few, softmax attention takes time and memory linear in the tokens. A mixer of yours gets all
    kinds together.
    """

    kinds: int
    """How many kinds there are. Head h sees the kind `h % kinds`."""

    @abstractmethod
    def neighbours(self, tokens: Tensor) -> Tensor:
        """From the indices of all tokens to those (kind, token, neighbour) that each sees, filled up with -1."""

    def by_kind(self, tokens: Tensor) -> Tensor:
        """Booleans (kind, query, key)."""
        seen = torch.zeros(self.kinds, len(tokens), 1 + len(tokens), dtype=torch.bool, device=tokens.device)
        return seen.scatter(2, 1 + self.neighbours(tokens), True)[..., 1:]

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return self.by_kind(key[0]).any(dim=0)
