"""Three problems that take one step after another. Each docstring shows a query, its chain and its answer."""

import re
from abc import abstractmethod
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning import Batch, LengthTask, UsageError, WordProblemTask, check_range

_GREEK = "".join(map(chr, range(ord("\N{GREEK SMALL LETTER ALPHA}"), ord("\N{GREEK SMALL LETTER OMEGA}") + 1)))
_NUMERALS = digits + ascii_uppercase + _GREEK  # One character for each number from 0 to 60.
_KINDS = 4


class StepsTask(LengthTask):
    """A problem whose answer is the last token of its chain, and which needs a loop for each step."""

    @abstractmethod
    def chain(self, queries: Tensor) -> Tensor: ...

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        steps = self.chain(queries)
        return steps.flatten(1)[:, -1:], steps.shape[1]


class HopsTask(StepsTask):
    """From the last letter, go n times to the letter after its latest earlier copy (Sanford et al., 2024).

    The query starts with n. A step is the place that is reached, from 0, and its letter: 2bacbdc -> 3b 1a -> a.
    Numbers past 9 are A to Z, and then Greek.

    Args:
        letters: The letters in a query. There are four kinds, and no two neighbours are equal.
    """

    axis = "hops"
    symbols = ascii_lowercase[:_KINDS] + _NUMERALS

    def __init__(self, *, letters: int = 40, length: int = 4, **kwargs: Any) -> None:
        check_range("letters", letters, 3, len(_NUMERALS))
        self.letters, self.symbols = letters, self.symbols[: _KINDS + letters]
        self.longest = letters // 3  # A hop goes back by three letters on average.
        self.example = "1" + ("ab" * letters)[:letters]
        super().__init__(length=length, **kwargs)

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        kept = torch.empty(0, self.letters, dtype=torch.long)
        while len(kept) < count:  # Some run out of earlier copies.
            first = torch.randint(_KINDS, (2 * count, 1), generator=rng)
            letters = (first + torch.randint(1, _KINDS, (2 * count, self.letters), generator=rng).cumsum(1)) % _KINDS
            kept = torch.cat([kept, letters[_places(letters, n)[:, -1] > 0]])
        return F.pad(kept[:count], (1, 0), value=_KINDS + n)

    def chain(self, queries: Tensor) -> Tensor:
        letters = queries[:, 1:]
        places = _places(letters, int(queries[0, 0]) - _KINDS)
        return torch.stack([_KINDS + places, letters.gather(1, places)], dim=-1)

    def size(self, queries: Tensor) -> Tensor:
        return queries[:, 0] - _KINDS

    def fits(self, text: str) -> bool:
        if not re.fullmatch(f"[^a-d0][a-d]{{{self.letters}}}", text) or re.search(r"(.)\1", text):
            return False
        hops, *letters = (self.symbols.index(symbol) for symbol in text)
        return bool(_places(torch.tensor([letters]), hops - _KINDS)[0, -1] > 0)


def _places(letters: Tensor, hops: int) -> Tensor:
    """Where each hop ends (example, hop). It is 0 from the first hop on that finds no earlier copy."""
    is_earlier_copy = (letters.unsqueeze(2) == letters.unsqueeze(1)).tril(-1)  # (example, from, copy)
    hop = (is_earlier_copy * torch.arange(1, letters.shape[1] + 1, device=letters.device)).amax(dim=2)
    return _follow(hop, torch.full_like(hop[:, :1], letters.shape[1] - 1), hops)


def _follow(successors: Tensor, start: Tensor, hops: int) -> Tensor:
    """The path (example, hop) from `start` (example, 1) through `successors` (example, node)."""
    path = [start]
    for _ in range(hops):
        path.append(successors.gather(1, path[-1]))
    return torch.cat(path[1:], dim=1)


class PointersTask(StepsTask):
    """After the shuffled edges of one cycle, a number n and a node: that node's n-th successor (the task Depo).

    An edge is a capital letter and its successor, and the chain is the nodes visited: BcAbCa2a -> b c -> c.

    Args:
        nodes: The nodes in the cycle.
    """

    axis = "hops"

    def __init__(self, *, nodes: int = 16, length: int = 8, **kwargs: Any) -> None:
        check_range("nodes", nodes, 2, len(ascii_lowercase))
        self.nodes, self.longest = nodes, nodes
        targets, sources = ascii_lowercase[:nodes], ascii_uppercase[:nodes]
        self.symbols = targets + sources + (digits + _GREEK)[: nodes + 1]
        self.example = "".join(map("".join, zip(sources, targets[1:] + "a", strict=True))) + "2a"
        super().__init__(length=length, **kwargs)

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        cycle, order = torch.rand(2, count, self.nodes, generator=rng).argsort(dim=-1)
        ends = [self.nodes + cycle.gather(1, order), cycle.roll(-1, dims=1).gather(1, order)]
        edges = rearrange(ends, "end example edge -> example (edge end)")
        return torch.cat([F.pad(edges, (0, 1), value=2 * self.nodes + n), cycle[:, :1]], dim=1)

    def chain(self, queries: Tensor) -> Tensor:
        sources, targets = queries[:, :-2:2], queries[:, 1:-2:2]
        return _follow(targets.gather(1, sources.argsort(dim=1)), queries[:, -1:], int(self.size(queries)[0]))

    def size(self, queries: Tensor) -> Tensor:
        return queries[:, 2 * self.nodes] - 2 * self.nodes

    def fits(self, text: str) -> bool:
        is_laid_out = re.fullmatch(f"([A-Z][a-z]){{{self.nodes}}}[^a-zA-Z0][a-z]", text)
        return bool(is_laid_out) and len(set(text[:-2:2])) == self.nodes


class ProductsTask(StepsTask):
    """The product of n elements of a group, whose chain is the running products. In C3: 1220.. -> 1 0 2 2 -> 2.

    Dots fill a query to one width, so that each step finds its element at the same distance. They need not be typed.

    Args:
        group: S3, A5, or another of at most 61 elements that `WordProblemTask` knows.
        slots: That width, which is the most elements that a query can have.
    """

    axis = "elements"

    def __init__(self, *, group: str = "S3", slots: int = 16, length: int = 8, **kwargs: Any) -> None:
        check_range("slots", slots, 1, self.longest)
        self.words, self.longest, self.example = WordProblemTask(group=group), slots, "101"[:slots]
        self.order, _ = self.words.sizes
        if self.order > len(_NUMERALS):
            raise UsageError(f"group must have at most {len(_NUMERALS)} elements, but {group} has {self.order}.")
        self.symbols = _NUMERALS[: self.order] + "."
        super().__init__(length=length, **kwargs)

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        return F.pad(self.words.draw(count, n, rng), (0, self.longest - n), value=self.order)

    def chain(self, queries: Tensor) -> Tensor:
        return self.words.solve(queries[:, : int(self.size(queries)[0])])

    def size(self, queries: Tensor) -> Tensor:
        return (queries < self.order).sum(dim=-1)

    def fits(self, text: str) -> bool:
        return len(text) == self.longest and bool(re.fullmatch(r"[^.]+\.*", text))

    def encode(self, text: str) -> Batch:
        elements = "".join(text.split()).removesuffix(">").rstrip(".")
        check_range("The number of elements", len(elements), 1, self.longest)
        return super().encode(elements.ljust(self.longest, "."))
