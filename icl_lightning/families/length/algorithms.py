"""Five problems for length generalization. Each docstring shows a query and its answer."""

import re
from string import ascii_letters
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from icl_lightning.families.length.task import LengthTask


def _symbols(kinds: int, count: int, n: int, rng: torch.Generator) -> Tensor:
    return torch.randint(kinds, (count, n), generator=rng, device=rng.device)


class ParityTask(LengthTask):
    """The XOR of n bits, in n loops: 1011 -> 1."""

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        return queries.sum(dim=-1, keepdim=True) % 2, queries.shape[1]

    def chain(self, queries: Tensor) -> Tensor:
        """The parity so far: 1011 -> 1101."""
        return queries.cumsum(dim=-1) % 2


class CopyTask(LengthTask):
    """The same n bits, in n loops: 011 -> 011."""

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        return queries, queries.shape[1]


class BinarySumTask(LengthTask):
    """The number of ones among n bits, low bit first and without high zeros, in n loops: 1010 -> 01.

    Args:
        vary_density: Whether each training query has its own chance of a one, uniform from 0 to 1, so that large
            counts are not rare. Validation and test always have fair bits.
    """

    def __init__(self, *, vary_density: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vary_density = vary_density

    def _training_queries(self, count: int, n: int, rng: torch.Generator, stage: dict[str, int]) -> list[Tensor]:
        if not self.vary_density:
            return super()._training_queries(count, n, rng, stage)
        draws, density = (torch.rand(count, width, generator=rng, device=rng.device) for width in (n, 1))
        return [(draws < density).long()]

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        n = queries.shape[1]
        remaining = queries.sum(dim=-1, keepdim=True) >> torch.arange(n.bit_length(), device=queries.device)
        return (remaining % 2).where(remaining > 0, self.end), n


class UniqueSetTask(LengthTask):
    """The first occurrences among n of 50 symbols, in order, in n loops: cacb -> cab.

    Short queries seldom repeat a symbol, so a curriculum may lower `symbols`: how many each query chooses among.
    """

    symbols, example = ascii_letters[:50], "cacb"

    @property
    def difficulty(self) -> dict[str, int]:
        return {**super().difficulty, "symbols": len(self.symbols)}

    def _training_queries(self, count: int, n: int, rng: torch.Generator, stage: dict[str, int]) -> list[Tensor]:
        shuffled = torch.rand(count, len(self.symbols), generator=rng, device=rng.device).argsort(dim=-1)
        return [shuffled.gather(-1, _symbols(stage["symbols"], count, n, rng))]

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        indices = torch.arange(queries.shape[1], device=queries.device).expand_as(queries)
        firsts = queries.new_zeros(len(queries), len(self.symbols))
        firsts.scatter_reduce_(1, queries, indices, "amin", include_self=False)
        repeated = firsts.gather(1, queries) < indices
        return queries.masked_fill(repeated, self.end).gather(-1, repeated.argsort(stable=True)), queries.shape[1]


class RecallTask(LengthTask):
    """After n pairs of a distinct letter and a digit, one of the letters: its digit, in n loops. a3c7b1c -> 7.

    Two layers can solve it, so it is the control: a task that does not need the loop.
    """

    symbols, example, longest = ascii_letters + "0123456789", "a3c7b1c", len(ascii_letters)

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        keys = torch.rand(count, self.longest, generator=rng, device=rng.device).argsort(dim=-1)[:, :n]
        values = self.longest + _symbols(10, count, n, rng)
        pairs = rearrange([keys, values], "kind example pair -> example (pair kind)")
        return torch.cat([pairs, keys.gather(-1, _symbols(n, count, 1, rng))], dim=-1)

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        keys, values, asked = queries[:, :-1:2], queries[:, 1::2], queries[:, -1:]
        return (values * (keys == asked)).sum(dim=-1, keepdim=True), keys.shape[1]

    def size(self, queries: Tensor) -> Tensor:
        return super().size(queries) // 2

    def fits(self, text: str) -> bool:
        keys = text[:-1:2]
        return bool(re.fullmatch(r"([a-zA-Z]\d)+[a-zA-Z]", text)) and len(set(keys)) == len(keys) and text[-1] in keys
