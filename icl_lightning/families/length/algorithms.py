"""Seven problems for length generalization. Each docstring shows a query and its answer."""

import re
from string import ascii_letters
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning.families.length.task import LengthTask


def _symbols(kinds: int, count: int, n: int, rng: torch.Generator) -> Tensor:
    return torch.randint(kinds, (count, n), generator=rng, device=rng.device)


def _carried(columns: Tensor) -> Tensor:
    """From sums (example, place), low place first, to the bits of their total."""
    bits, carry = [], torch.zeros_like(columns[:, 0])
    for column in columns.unbind(dim=-1):
        bits.append((column + carry) % 2)
        carry = (column + carry) // 2
    return torch.stack(bits, dim=-1)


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


class AdditionTask(LengthTask):
    """The sum of two n-bit numbers in n + 1 bits, all high bit first, in n + 1 loops: 11+01 -> 100."""

    symbols, example = "01+", "11+01"

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        queries = _symbols(2, count, 2 * n + 1, rng)
        queries[:, n] = self.symbols.index("+")
        return queries

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        n = queries.shape[1] // 2
        return _carried(F.pad(queries[:, :n] + queries[:, n + 1 :], (1, 0)).flip(-1)).flip(-1), n + 1

    def chain(self, queries: Tensor) -> Tensor:
        """For each column, from the lowest: the sum's bit, and the carry. 11+01 -> 01 01."""
        n = queries.shape[1] // 2
        columns = (queries[:, :n] + queries[:, n + 1 :]).flip(-1)
        bits = _carried(F.pad(columns, (0, 1)))
        carries = (bits - F.pad(columns, (0, 1)))[:, 1:] % 2  # Into the next column.
        return torch.stack([bits[:, :-1], carries], dim=-1)

    def size(self, queries: Tensor) -> Tensor:
        return super().size(queries) // 2

    def fits(self, text: str) -> bool:
        first, *others = text.split("+")
        return len(others) == 1 and len(first) == len(others[0]) > 0


class MultiplicationTask(LengthTask):
    """m bits times n bits, high bit first, in m + n bits, low bit first, in m n loops: 11*110 -> 01001.

    Training has m = 1 and m = 2 equally often. Validation and test have m = 2.
    """

    symbols, example = "01*", "11*110"

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        queries = _symbols(2, count, n + 3, rng)
        queries[:, 2] = self.symbols.index("*")
        return queries

    def _training_queries(self, count: int, n: int, rng: torch.Generator, stage: dict[str, int]) -> list[Tensor]:
        queries, short = self.draw(count, n, rng), _symbols(2, 1, count, rng)[0].bool()
        return [group for group in (queries[short, 1:], queries[~short]) if len(group)]

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        m = int((queries[0] == self.symbols.index("*")).nonzero())
        first, second = queries[:, :m].flip(-1), queries[:, m + 1 :].flip(-1)
        shifted = [F.pad(first[:, [place]] * second, (place, m - place)) for place in range(m)]
        return _carried(torch.stack(shifted).sum(dim=0)), m * second.shape[1]

    def size(self, queries: Tensor) -> Tensor:
        return super().size(queries) - 1 - (queries == self.symbols.index("*")).int().argmax(dim=-1)

    def fits(self, text: str) -> bool:
        return bool(re.fullmatch(r"[01]{1,2}\*[01]+", text))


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
        repeated = (queries.unsqueeze(-1) == queries.unsqueeze(-2)).tril(-1).any(dim=-1)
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
