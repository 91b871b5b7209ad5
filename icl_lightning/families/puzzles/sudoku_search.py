"""Solving and generating Sudoku, many grids at once. A grid is 81 digits, with 0 for a blank.

A cell's candidates are one integer, in which each digit has a counter of five bits that holds 0 or 1. So the sum over a
row, a column or a box counts all nine digits at once.
"""

import numpy as np
import torch
from torch import Tensor

from icl_lightning.families.puzzles.task import scramble

MAX_GUESSES = 200_000
_ALL = sum(1 << 5 * digit for digit in range(9))
_BRANCHES_AT_ONCE = 1024
_UNITS = ((3, 4), (1, 2), (2, 4))  # A row, a column and a box, as axes of (grid, band, row, stack, column).
_UNITS_OF_CELLS = ((2, 3), (0, 1), (1, 3))  # The same, where the grid is the last axis.


def _boxed(cells: Tensor) -> Tensor:
    return cells.view(-1, 3, 3, 3, 3)


def _candidates(grids: Tensor) -> Tensor:
    return torch.where(grids > 0, 1 << 5 * (grids - 1).clamp(min=0), _ALL)


def _is_single(candidates: Tensor) -> Tensor:
    return candidates & (candidates - 1) == 0


def _digits(candidates: Tensor) -> Tensor:
    """The digit of each cell that has one candidate, and 0 elsewhere."""
    return sum((candidates == 1 << 5 * (digit - 1)) * digit for digit in range(1, 10))  # type: ignore[return-value]


def _at_least(counts: Tensor, least: int) -> Tensor:
    """The digits whose counter has reached `least`. The addition carries those into their fifth bit."""
    return (counts + (16 - least) * _ALL) >> 4 & _ALL


def _singles(candidates: Tensor) -> tuple[Tensor, Tensor]:
    """One round of naked and hidden singles, and whether each grid has met a contradiction."""
    cells = _boxed(candidates)
    placed = cells * _is_single(cells)
    rows, columns, boxes = taken = [placed.sum(dim=unit, keepdim=True) for unit in _UNITS]
    cells = cells & ~(rows | columns | boxes) | placed
    places = [cells.sum(dim=unit, keepdim=True) for unit in _UNITS]
    rows, columns, boxes = (~_at_least(counts, 2) for counts in places)
    hidden = cells & (rows | columns | boxes)
    cells = hidden.where(hidden != 0, cells).flatten(1)
    taken_in, places_in = (torch.cat([kind.flatten(1) for kind in units], dim=1) for units in (taken, places))
    broken = (_at_least(taken_in, 2) != 0) | (_at_least(places_in, 1) != _ALL)
    return cells, broken.any(dim=1) | (cells == 0).any(dim=1)


def _guess(candidates: Tensor, order: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """The open cell with the fewest candidates (grid, 1), and those. `order`, from 0 to 1, breaks ties."""
    counts = candidates % 31  # Since 2^5 is 1 modulo 31, this adds up the counters.
    cell = (counts.masked_fill(counts == 1, 10) + order).argmin(dim=1, keepdim=True)
    return cell, candidates.gather(1, cell)


def _search(candidates: Tensor, enough: int) -> tuple[Tensor, Tensor]:
    """Depth first, on a stack that all grids share. It stops a grid once that has `enough` solutions."""
    owners = torch.arange(len(candidates), device=candidates.device)
    counts, guesses, solutions = torch.zeros_like(owners), torch.zeros_like(owners), torch.zeros_like(candidates)
    while len(owners):
        rest = max(len(owners) - _BRANCHES_AT_ONCE, 0)
        wanted = ((counts < enough) & (guesses <= MAX_GUESSES))[owners[rest:]]
        before, own = candidates[rest:][wanted], owners[rest:][wanted]
        after, broken = _singles(before)
        still = (after == before).all(dim=1) & ~broken
        solved = still & _is_single(after).all(dim=1)
        solutions[own[solved]] = after[solved]
        counts.index_add_(0, own, solved.long())
        stuck, moving = still & ~solved, ~still & ~broken
        guesses.index_add_(0, own, stuck.long())
        cell, options = _guess(open_grids := after[stuck])
        lowest = options & -options
        branches = [open_grids.scatter(1, cell, kept) for kept in (options ^ lowest, lowest)]
        candidates = torch.cat([candidates[:rest], after[moving], *branches])
        owners = torch.cat([owners[:rest], own[moving], own[stuck], own[stuck]])
    return counts.clamp(max=enough).masked_fill((guesses > MAX_GUESSES) & (counts < enough), -1), solutions


def solve(grids: Tensor) -> tuple[Tensor, Tensor]:
    """How many solutions each grid has, and one of them. 2 stands for several, and -1 for past `MAX_GUESSES`."""
    counts, solutions = _search(_candidates(grids), enough=2)
    return counts, _digits(solutions)


def is_solution(puzzles: Tensor, grids: Tensor) -> Tensor:
    """Booleans (grid,): whether a grid has its puzzle's clues, and each digit in every row, column and box."""
    clues, digits = (np.ascontiguousarray(cells.byte().numpy().T) for cells in (puzzles, grids))  # (cell, grid)
    right = ((clues == 0) | (clues == digits)).all(axis=0)
    bits = (1 << digits.astype(np.uint16)).reshape(3, 3, 3, 3, -1)
    for unit in _UNITS_OF_CELLS:
        right &= (np.bitwise_or.reduce(bits, axis=unit) == 0b11_1111_1110).all(axis=(0, 1))
    return torch.from_numpy(right)


def fill_singles(grids: Tensor) -> Tensor:
    """The grids, as far as naked and hidden singles fill them."""
    before, after = grids, _candidates(grids)
    while not torch.equal(before, after):
        before, after = after, _singles(after)[0]
    return _digits(after)


def random_solutions(count: int, rng: torch.Generator) -> Tensor:
    """Up to `count` full grids, by singles and random guesses. The few that meet a contradiction are dropped."""
    candidates = torch.full((count, 81), _ALL)
    while True:
        after, broken = _singles(candidates)
        still = (after == candidates).all(dim=1, keepdim=True)
        if still.all() and _is_single(after).all():
            return _digits(after[~broken])
        cell, options = _guess(after, torch.rand(after.shape, generator=rng))
        by_digit = options & 1 << 5 * torch.arange(9)
        chances = (by_digit > 0) + torch.rand(by_digit.shape, generator=rng)
        chosen = by_digit.gather(1, chances.argmax(dim=1, keepdim=True))
        candidates = after.scatter(1, cell, chosen.where(still, options))[~broken]


def minimal_puzzles(solutions: Tensor, rng: torch.Generator) -> Tensor:
    """Take clues away in a random order, but keep each one without which there would be a second solution."""
    candidates = _candidates(solutions)
    for cell in torch.rand(solutions.shape, generator=rng).argsort(dim=1).T.unsqueeze(-1):
        digit = candidates.gather(1, cell)
        others, _ = _search(candidates.scatter(1, cell, _ALL ^ digit), enough=1)
        candidates = candidates.scatter(1, cell, digit.masked_fill(others[:, None] == 0, _ALL))
    return _digits(candidates)


def shuffled(grids: Tensor, rng: torch.Generator) -> Tensor:
    """(puzzle, grid, cell) under a random symmetry each: of digits, bands, stacks, lines, and the transpose."""

    def order(*shape: int) -> Tensor:
        return torch.rand(len(grids), *shape, generator=rng).argsort(dim=-1)

    rows, columns = ((3 * order(3).unsqueeze(-1) + order(3, 3)).flatten(1) for _ in range(2))
    cells = 9 * rows[:, :, None] + columns[:, None, :]
    cells = cells.where(order(2)[:, :1, None] == 0, cells.mT).flatten(1)
    moved = grids.gather(2, cells[:, None].expand_as(grids))
    return torch.nn.functional.pad(order(9) + 1, (1, 0)).gather(1, moved.flatten(1)).view_as(grids)


def fingerprint(solutions: Tensor) -> Tensor:
    """A number for each full grid that no symmetry changes, and that other grids seldom share.

    Each cell starts with its count of rectangles `a b / b a`, and then takes in the sums over its units and its digit.
    """
    grids = np.ascontiguousarray(solutions.byte().numpy().T)  # (cell, grid), so that every operation runs along grids.
    colours = scramble(torch.arange(82))[_rectangles(grids)]
    digits = torch.from_numpy(grids).long() - 1
    for _ in range(2):
        cells = colours.view(3, 3, 3, 3, -1)  # (band, row, stack, column, grid)
        rows, columns, boxes = (scramble(cells.sum(dim=unit, keepdim=True)) for unit in _UNITS_OF_CELLS)
        units = (5 * rows + 15 * boxes + 5 * columns).view_as(colours)
        by_digit = 7 * scramble(torch.zeros_like(colours[:9]).scatter_add_(0, digits, colours))
        colours = scramble(colours + units + by_digit.gather(0, digits))
    return scramble(colours.sum(dim=0))


def _rectangles(grids: np.ndarray) -> Tensor:
    """For each (cell, grid), the rectangles `a b / b a` that have a corner there. The cell alone counts as one."""
    grids = grids.reshape(9, 9, -1)
    counts = np.zeros_like(grids)
    for row, digits in enumerate(grids):
        same = digits[None, :, None] == grids[:, None]  # (other row, column, other column, grid)
        counts[row] = (same & same.swapaxes(1, 2)).view(np.uint8).sum(axis=(0, 2), dtype=np.uint8)
    return torch.from_numpy(counts.reshape(81, -1)).long()
