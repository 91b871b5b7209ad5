"""Positions that read a task's own places, such as each digit's significance, and not the tokens' order."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning import LearnedPositions, Positions, Spec, UsageError, check_range
from icl_lightning.families.length.arithmetic import MAX_SHORT
from icl_lightning.nn import Context

_FEW_TOKENS = 256  # Up to here, scores for all pairs of tokens cost less than finding the near ones.
_FIRST_SPREAD = 2.0  # The heads start out looking at different places.
_GAIN = 2.0  # The biases must move by several units, in the small steps that suit the embeddings.


def _task_places(positions: Positions, context: Context, spec: Spec) -> Tensor:
    """Those (example, token) of all tokens so far."""
    if spec.places is None:
        raise UsageError(
            f"positions={type(positions).__name__} needs a task that gives places, as AdditionTask does with no chain."
        )
    tokens, cache = context.tokens, context.cache
    if cache is None:
        return spec.places(tokens)
    memory, in_answer = cache.memory("task's places"), cache.memory("in the answer")
    step, old = getattr(spec.places, "step", None), memory.tokens
    if step is not None and old and in_answer.held.all():  # So that a token costs no pass over the earlier ones.
        counts = spec.regions(tokens[:, old:])[0].cumsum(dim=1)
        return memory.extend((memory.held[:, old - 1 : old] + step * counts).clamp(min=0), axis=1)
    places, in_answer.held = spec.places(tokens), spec.regions(tokens)[1].any(dim=1)
    if old and not torch.equal(places[:, :old], memory.held[:, :old]):
        raise UsageError("New tokens have changed the places of earlier ones. Give the whole query at once, with `>`.")
    return memory.extend(places[:, old:], axis=1)


class PlaceTable(LearnedPositions, ABC):
    """A trained vector for each of the task's places. Training adds offsets, so that it reaches every vector.

    Args:
        length: Places to make room for, from 0. By default, as many as the task has tokens.
    """

    gain = 12.0  # With vectors as small as the other first weights, a model learns to count, and ignores its places.

    def place_tokens(self, context: Context, spec: Spec, training: bool) -> Tensor:
        if training and context.cache is not None:
            raise UsageError(f"positions={type(self).__name__} draws anew in each pass. It cannot train with a cache.")
        places = _task_places(self, context, spec).abs()
        return places + self.offsets(places, self.length or spec.max_length) if training else places

    @abstractmethod
    def offsets(self, places: Tensor, length: int) -> Tensor:
        """What training adds to places (example, token), which must stay below `length`."""


class AbacusPositions(PlaceTable):
    """All digits of a batch move up by one offset. Other tokens keep the place 0 (McLeish et al., 2024)."""

    def offsets(self, places: Tensor, length: int) -> Tensor:
        return _below(length - places.amax()) * (places > 0)


class CoupledPositions(PlaceTable):
    """Each example moves up as a whole, so its marks stay next to the lowest digits (Cho et al., 2024)."""

    def offsets(self, places: Tensor, length: int) -> Tensor:
        return _below(length - places.amax(dim=1, keepdim=True))


def _below(ends: Tensor) -> Tensor:
    """A uniform whole number from 0 up to each end. It is drawn on the CPU, so that all devices get the same."""
    return (torch.rand(ends.shape).to(ends.device, non_blocking=True) * ends.clamp(min=0)).long()


class RelativePlaces(Positions):
    """A token sees only those whose place is near its own, with a learned bias for each head and difference.

    Nothing grows with the length. Under the causal mask, time and memory are linear in it. Tokens at a negative
    place, such as a short factor's digits, are seen from everywhere, with a bias for that place.

    Args:
        reach: The largest difference of places that is seen.
    """

    def __init__(self, reach: int = 2) -> None:
        check_range("reach", reach, 1, 64)
        self.reach = reach

    def place_tokens(self, context: Context, spec: Spec, training: bool) -> Tensor:
        return _task_places(self, context, spec)

    def score_bias(self, heads: int) -> nn.Module:
        return _NearBias(self.reach, heads)

    def near_keys(self, context: Context, spec: Spec, queries: int) -> Tensor | None:
        memory, (examples, tokens) = context.memory("tokens by place"), context.places.shape
        if memory is None and tokens <= _FEW_TOKENS:
            return None
        old = tokens - queries
        places, present = context.places[:, old:], spec.regions(context.tokens[:, old:])[0]
        table = memory.held if memory and old else places.new_full((examples, 1, 1), -1)
        table = _filed(table, places, present, old, self.reach)
        if memory is not None:
            memory.held = table

        near = places.unsqueeze(-1) + torch.arange(-self.reach, self.reach + 1, device=places.device)
        shared = torch.arange(-MAX_SHORT, 0, device=places.device)
        shared = shared[(table[:, _row(shared), :1] >= 0).any(dim=(0, 2))].expand(examples, queries, -1)
        rows = torch.cat([_row(near) * (near >= 0), _row(shared)], dim=-1)
        if tokens <= _FEW_TOKENS or rows.shape[2] * table.shape[2] * 4 > tokens:  # Or too many share a place.
            return None
        keys = table.take_along_dim(rows.flatten(1).unsqueeze(-1), dim=1).view(examples, 1, queries, -1)
        return keys.masked_fill(keys > torch.arange(old, tokens, device=keys.device).unsqueeze(-1), -1)


def _row(places: Tensor) -> Tensor:
    """Each place's row in a table. Row 0 is for no place."""
    return places.clamp(min=-MAX_SHORT) + MAX_SHORT + 1


def _filed(table: Tensor, places: Tensor, present: Tensor, first: int, spare: int) -> Tensor:
    """A table (example, row, slot) of the tokens at each place, with new ones added, whose indices start at `first`.

    An empty slot holds -1. There are `spare` rows past the highest place.
    """
    if (needed := int(_row(places).max().clamp(min=MAX_SHORT)) + 1 + spare) > table.shape[1]:
        table = F.pad(table, (0, 0, 0, max(needed - table.shape[1], table.shape[1])), value=-1)
    rows, tokens = (_row(places) * present).sort(dim=1, stable=True)
    taken = (table.take_along_dim(rows.unsqueeze(-1), dim=1) >= 0).sum(dim=-1)
    slots = taken + torch.arange(rows.shape[1], device=rows.device) - torch.searchsorted(rows, rows)
    if (missing := int((slots * (rows > 0)).max()) + 1 - table.shape[2]) > 0:
        table = F.pad(table, (0, missing), value=-1)
    examples = torch.arange(len(rows), device=rows.device).unsqueeze(-1)
    table[examples, rows, slots * (rows > 0)] = (first + tokens).where(rows > 0, -1)
    return table


class _NearBias(nn.Module):
    def __init__(self, reach: int, heads: int) -> None:
        super().__init__()
        self.reach, self.table = reach, nn.Embedding(MAX_SHORT + 2 * reach + 1, heads)
        nn.init.normal_(self.table.weight, std=_FIRST_SPREAD / _GAIN)

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        """Row 0 hides a key. Then come the negative places, and then the differences from `-reach` up."""
        difference = key - query
        near = _row(difference + self.reach) * (difference.abs() <= self.reach)
        biases = F.pad(_GAIN * self.table.weight, (0, 0, 1, 0), value=-torch.inf)
        return F.embedding(near.where(key >= 0, _row(key)), biases)
