"""Masks: which tokens each token may attend to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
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
        check_range("length", length, 0, 2**31)
        self.length = length

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) | (key < self.length)


class WindowMask(Mask):
    """A token sees only the latest ones.

    Args:
        size: Tokens seen, the query included.
    """

    def __init__(self, size: int) -> None:
        check_range("size", size, 1, 2**31)
        self.size = size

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


@dataclass
class Visible:
    """Which tokens each token may see. Only a layer that needs it spells this out for all pairs of tokens.

    Attributes:
        mask: The rule, or None if only `allowed` is known.
        present: Booleans (example, token), false on padding, which no other token sees.
        with_queries: Whether a second stream of tokens follows the first. Its token k stands in for the first
            stream's: it sees what that token sees, but itself in that token's place.
        allowed: What `pairs` gives, once it has been formed.
    """

    mask: Mask | None
    present: Tensor | None = None
    with_queries: bool = False
    allowed: Tensor | None = None

    @staticmethod
    def of(allowed: "Tensor | Visible") -> "Visible":
        """From booleans, in which padding is what the next token may not see."""
        if isinstance(allowed, Visible):
            return allowed
        present = F.pad(allowed.diagonal(-1, 1, 2), (0, 1), value=True) if allowed.ndim == 3 else None
        return Visible(None, present, allowed=allowed)

    @property
    def causal(self) -> bool:
        return type(self.mask) is CausalMask and not self.with_queries

    def pairs(self, hidden: Tensor) -> Tensor:
        """Booleans (query, key) for a state (example, token, ...), or (example, query, key) if there is padding."""
        if self.allowed is not None:
            return self.allowed
        assert self.mask is not None
        indices = torch.arange(hidden.shape[1] // (2 if self.with_queries else 1), device=hidden.device)
        query, key = torch.meshgrid(indices, indices, indexing="ij")
        allowed = self.mask.allows(query, key).bool()
        if self.present is not None:
            allowed = allowed & (self.present.unsqueeze(1) | (query == key))
        if self.with_queries:
            itself = allowed & (query == key)
            first, second = [allowed, torch.zeros_like(allowed)], [allowed & ~itself, itself]
            allowed = torch.cat([torch.cat(first, dim=-1), torch.cat(second, dim=-1)], dim=-2)
        if not torch.compiler.is_compiling():  # The first block would compile to another graph than the later ones.
            self.allowed = allowed
        return allowed

    def by_head(self, hidden: Tensor, heads: int) -> Tensor:
        """`pairs`, with an axis for the heads before the query. Its size is 1 if all see the same."""
        if not isinstance(self.mask, NeighbourMask):
            return self.pairs(hidden).unsqueeze(-3)
        kinds = self.mask.by_kind(torch.arange(hidden.shape[1], device=hidden.device))
        allowed = kinds.repeat(heads // len(kinds), 1, 1)
        return allowed if self.present is None else allowed & self.pairs(hidden).unsqueeze(-3)

    def few_neighbours(self, keys: Tensor) -> Tensor | None:
        """Indices (head, query, neighbour), if gathering those keys costs less than a weight for each pair."""
        if not isinstance(self.mask, NeighbourMask) or self.present is not None:
            return None
        _, heads, tokens, channels = keys.shape
        neighbours = self.mask.neighbours(torch.arange(tokens, device=keys.device))
        return neighbours.repeat(heads // len(neighbours), 1, 1) if neighbours.shape[2] * channels < tokens else None

    def unpadded(self, heads: Tensor) -> Tensor:
        """(example, head, token, channel), with zeros on padding."""
        return heads if self.present is None else heads * self.present[:, None, :, None]
