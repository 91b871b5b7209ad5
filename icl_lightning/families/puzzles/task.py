"""What Sudoku and mazes share: a pool of training puzzles, and held-out ones that no symmetry maps into it.

A puzzle has a fingerprint that its symmetries keep. Generated puzzles are split by it: a quarter of all fingerprints
are held out, for every seed.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from icl_lightning import Batch, QueryTask, Score, check_range, generator, progress

MAX_POOL = 10**6
_POOL_KEY = 3  # After the keys of the three splits.
_AT_ONCE = 2048


class PuzzleTask(QueryTask):
    """Puzzles with one solution, which is scored as a whole.

    Args:
        pool: The puzzles that training draws from. They are generated once, from the seed.
    """

    has_pool = True

    def __init__(self, *, pool: int = 4096, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("pool", pool, 1, MAX_POOL)
        self.pool = pool
        self._drawn_from: tuple[Any, Tensor, Tensor] | None = None

    @abstractmethod
    def generate(self, count: int, rng: torch.Generator, held_out: bool, **shape: int) -> Tensor:
        """Puzzles beside their solutions (puzzle, 2, cell), from one side of the split."""

    def training_puzzles(self, **shape: int) -> Tensor:
        """The pool (puzzle, 2, cell), as bytes."""
        parts = progress(self.pool_parts(), "Generating the pool")
        return torch.cat([self.generate(count, rng, False, **shape).byte() for count, rng in parts])

    def training_rows(self) -> Tensor:
        """The rows of the pool that training draws from."""
        return torch.arange(self.pool)

    def pool_parts(self) -> list[tuple[int, torch.Generator]]:
        """The sizes of the parts in which the pool is generated, each beside the one generator that they share."""
        rng = generator(self.seed, _POOL_KEY)
        return [(min(left, _AT_ONCE), rng) for left in range(self.pool, 0, -_AT_ONCE)]

    def draw(self, count: int, rng: torch.Generator, **shape: int) -> Tensor:
        """So many from the pool. Only the latest pool is kept, since a curriculum does not go back."""
        if self._drawn_from is None or self._drawn_from[0] != (self.seed, shape):
            self._drawn_from = (self.seed, shape), self.training_puzzles(**shape), self.training_rows()
        _, pool, rows = self._drawn_from
        return pool[rows[torch.randint(len(rows), (count,), generator=rng)]].long()

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        return {"exact_match": self.exact_match(predictions, batch)}


def from_side(count: int, held_out: bool, draw: Callable[[int], Tensor], fingerprint: Callable[..., Tensor]) -> Tensor:
    """So many of what `draw(count)` gives, all from one side of the split."""
    kept: list[Tensor] = []
    while (missing := count - sum(map(len, kept))) > 0:
        drawn = draw(8 + (5 * missing if held_out else 3 * missing // 2))
        kept.append(drawn[(fingerprint(drawn) % 4 == 0) == held_out])
    return torch.cat(kept)[:count]


def scramble(numbers: Tensor) -> Tensor:
    """A hash of whole numbers, whose products wrap around. The sum of such hashes does not depend on their order."""
    for factor in (0x2545F4914F6CDD1D, 0x1B03738712FAD5C9):
        numbers = (numbers + 1).mul_(factor)
        numbers ^= numbers >> 29
    return numbers
