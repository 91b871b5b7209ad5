"""What a layer of ours is told beside the hidden state. A user's layer gets only the booleans `Context.pairs`."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.nn.cache import Cache, Memory
from icl_lightning.nn.masks import CausalMask, FullMask, Mask, NeighbourMask, PrefixMask, WindowMask


class Layer(nn.Module):
    """A module of ours, whose `forward` takes a `Context` after the hidden state."""


@dataclass
class Context:
    """One pass's tokens, and which of them each may see. Only a layer that needs it spells that out for all pairs.

    With a cache, the tensors here cover all tokens so far, and the hidden state only the new ones, which come last.

    Attributes:
        mask: The rule, or None if only `allowed` is known.
        present: Booleans (example, token), false on padding, which reaches no other token. None if none could.
        tokens: The task's inputs (example, position, ...).
        places: Each token's place (example, token), as the positions give it. None counts up from 0.
        near_keys: What `Positions.near_keys` gives.
        indices: Each token's index (example, token), as masks count it. None counts up from 0.
        cache: What the layers have kept of the earlier tokens.
        with_queries: Whether a second stream of tokens follows the first. Its token k stands in for the first
            stream's: it sees what that token sees, but itself in that token's place.
        allowed: What `pairs` gives, once it has been formed.
        rows: The queries that `pairs` covers. None is all of them.
    """

    mask: Mask | None
    present: Tensor | None = None
    tokens: Any = None
    places: Any = None
    near_keys: Tensor | None = None
    indices: Tensor | None = None
    cache: Cache | None = None
    with_queries: bool = False
    allowed: Tensor | None = None
    rows: slice | None = None

    @staticmethod
    def of(allowed: "Tensor | Context") -> "Context":
        """From booleans, in which padding is what the next token may not see."""
        if isinstance(allowed, Context):
            return allowed
        present = F.pad(allowed.diagonal(-1, 1, 2), (0, 1), value=True) if allowed.ndim == 3 else None
        return Context(None, present, allowed=allowed)

    def select(self, examples: Tensor) -> "Context":
        """That of some examples, in a pass without a cache."""
        fields = (self.present, self.tokens, self.places, self.near_keys)
        # A field with one row holds for all examples.
        present, tokens, places, near = (None if field is None else field[examples % len(field)] for field in fields)
        return Context(self.mask, present, tokens, places, near)

    @property
    def causal(self) -> bool:
        return type(self.mask) is CausalMask and not self.with_queries

    @property
    def splits(self) -> bool:
        """Whether attention needs `pairs`, and the mask is known to give them for a few `rows` at a time."""
        needs_pairs = type(self.mask) in (WindowMask, PrefixMask)
        hides_padding = type(self.mask) in (CausalMask, FullMask) and self.present is not None
        return (needs_pairs or hides_padding) and not self.with_queries

    def memory(self, owner: object) -> Memory | None:
        """Where a layer, or any other owner, keeps a tensor from this pass to the next, if there is a cache."""
        return None if self.cache is None else self.cache.memory(owner)

    def with_earlier(self, layer: Layer, heads: Tensor) -> Tensor:
        """The layer's keys or values (example, head, token, channel) of all tokens so far, from the new tokens'."""
        return heads if self.cache is None else self.cache.memory(layer).extend(heads, axis=2)

    def unpadded(self, values: Tensor) -> Tensor:
        """(example, ..., token, channel), with zeros on padding."""
        if self.present is None:
            return values
        present = self.present[:, -values.shape[-2] :, None]
        return values * (present if values.ndim == 3 else present[:, None])

    def pairs(self, hidden: Tensor) -> Tensor:
        """Booleans (query, key) for a state (example, token, ...), or (example, query, key) if examples differ."""
        if self.allowed is not None:
            return self.allowed
        assert self.mask is not None
        queries = hidden.shape[1] // (2 if self.with_queries else 1)
        indices = torch.arange(queries, device=hidden.device) if self.indices is None else self.indices
        rows = indices[..., -queries:][..., self.rows or slice(None)]
        query, key = torch.broadcast_tensors(rows[..., None], indices[..., None, :])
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

    def by_head(self, hidden: Tensor, heads: int) -> Tensor | None:
        """Booleans (example, head, query, key), as the fused kernel needs them. None if all see every key.

        The first two axes have size 1 where that will do.
        """
        is_full = type(self.mask) is FullMask and not self.with_queries
        if self.present is None and (is_full or (self.causal and hidden.shape[1] == 1)):
            return None
        pairs = self.pairs(hidden)
        allowed = pairs.view(-1, 1, *pairs.shape[-2:])
        if not isinstance(self.mask, NeighbourMask):
            return allowed
        kinds = self.mask.by_kind(torch.arange(hidden.shape[1], device=hidden.device))
        return allowed & kinds.repeat(heads // len(kinds), 1, 1)

    def few_neighbours(self, keys: Tensor) -> Tensor | None:
        """Indices (1, head, query, neighbour), if gathering those keys costs less than a weight for each pair."""
        if not isinstance(self.mask, NeighbourMask) or self.present is not None:
            return None
        _, heads, tokens, channels = keys.shape
        neighbours = self.mask.neighbours(torch.arange(tokens, device=keys.device))
        is_few = neighbours.shape[2] * channels < tokens
        return neighbours.repeat(1, heads // len(neighbours), 1, 1) if is_few else None

    def apply(self, module: nn.Module, hidden: Tensor) -> Tensor:
        """Call a module of ours with this context, and any other with the hidden state alone."""
        return module(hidden, self) if isinstance(module, Layer) else module(hidden)
