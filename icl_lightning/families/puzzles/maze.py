"""Square mazes with one path between any two cells. Each target says whether a cell is on the path between two marks.

A cell has a bit for each open side (1 up, 2 right, 4 down, 8 left), and 16 for a mark. Its position holds those five
bits, as -1 or 1.

    #######
    #S#E  #      cells    20 18 12      targets   1 1 1
    # ### #
    # # # #                5  4  5                1 0 1
    # # # #
    #     #                3 11  9                1 1 1
    #######
"""

import math
import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, NeighbourMask, Spec, TaskSolver, UsageError, check_range, figures, progress
from icl_lightning.families.puzzles.task import PuzzleTask, from_side, scramble

MAX_SIZE = 200
_MARK = 16
_FINGERPRINTED_AT_ONCE = 64
_SIDES = ((-1, 0), (0, 1), (1, 0), (0, -1))


class MazeTask(PuzzleTask):
    """Mazes carved by a random depth-first search, as Deep Thinking's are, with two random cells marked.

    No training maze has the walls of a test maze, however it is turned or mirrored.

    Args:
        size: The cells along a side in training. A curriculum can lower it.
        test_size: Those of validation and test. By default, `size`.
    """

    axis = "cells along a side"

    def __init__(self, *, size: int = 9, test_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = self.trained_to = size
        self.test_size = size if test_size is None else test_size
        check_range("size", size, 4, MAX_SIZE)  # Smaller mazes are too few to split.
        check_range("test_size", self.test_size, 4, MAX_SIZE)
        check_range("pool x size x size", self.pool * size**2, 1, 2**30)

    @property
    def spec(self) -> Spec:
        cells = max(self.size, self.test_size) ** 2
        return Spec(inputs="vectors", input_size=5, output_size=2, loss="cross_entropy", max_length=cells, causal=False)

    @property
    def difficulty(self) -> dict[str, int]:
        return {"size": self.size}

    def generate(self, count: int, rng: torch.Generator, held_out: bool, **shape: int) -> Tensor:
        check_range("The curriculum's size", size := shape["size"], 4, MAX_SIZE)
        mazes = from_side(count, held_out, lambda count: carve(count, size, rng), fingerprint)
        marks = torch.rand(mazes.shape, generator=rng).topk(2).indices
        mazes = mazes.scatter_add(1, marks, torch.full_like(marks, _MARK, dtype=torch.uint8))
        return torch.stack([mazes, on_path(mazes).byte()], dim=1)

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        return _batch(*self.draw(count, rng, **stage).unbind(dim=1))

    def sample_held_out(self, count: int, rng: torch.Generator, index: int) -> Batch:
        return _batch(*self.generate(count, rng, held_out=True, size=self.test_size).long().unbind(dim=1))

    def example_x(self, batch: Batch) -> Tensor:
        return torch.full_like(batch.targets[:, 0], math.isqrt(batch.inputs.shape[1]))

    def encode(self, text: str) -> Batch:
        """A drawing as above: `#` for a wall, S and E for the marks, and a line break or `/` between rows."""
        rows = re.split(r"\s*[/\n]\s*", text.strip().upper())
        size = len(rows) // 2
        if not 0 < size <= MAX_SIZE or len(rows) % 2 == 0 or any(len(row) != len(rows) for row in rows):
            raise UsageError("Draw a square maze with # for walls, such as '#####/#S#E#/# # #/#   #/#####'.")
        is_open = torch.tensor([[symbol != "#" for symbol in row] for row in rows])
        is_open[[0, -1]] = is_open[:, [0, -1]] = False
        sides = [is_open[1 + down :: 2, 1 + right :: 2][:size, :size] for down, right in _SIDES]
        marks = torch.tensor([[symbol in "SE" for symbol in row[1::2]] for row in rows[1::2]])
        walls = sum(passable.long() << side for side, passable in enumerate(sides)).view(1, -1)  # type: ignore[union-attr]
        has_loop, passages = on_path(walls).any(), int(torch.stack(sides).sum()) // 2
        if has_loop or passages != size**2 - 1 or marks.sum() != 2 or not is_open[1::2, 1::2].all():
            raise UsageError("A maze needs one S and one E on its cells, and exactly one path between any two cells.")
        maze = walls + _MARK * marks.view(1, -1)
        return _batch(maze, on_path(maze).long())

    def show(self, batch: Batch, outputs: Tensor) -> str:
        rows = outputs.argmax(dim=-1).view(math.isqrt(len(outputs)), -1).tolist()
        return "/".join("".join(".o"[cell] for cell in row) for row in rows)

    def picture(self, batch: Batch, outputs: Tensor, panel: Any) -> None:
        """The bluer a cell, the likelier it seems to be on the path."""
        size = math.isqrt(len(outputs))
        maze, extent = cells_of(batch).view(size, size), (0, size, size, 0)
        panel.imshow(outputs.softmax(dim=-1)[:, 1].view(size, size), cmap="Blues", vmin=0, vmax=1.5, extent=extent)
        rows, columns = (maze & 1 == 0).nonzero().T
        panel.hlines(rows, columns, columns + 1, colors="black", linewidths=0.7)
        rows, columns = (maze & 8 == 0).nonzero().T
        panel.vlines(columns, rows, rows + 1, colors="black", linewidths=0.7)
        panel.plot(*((maze >= _MARK).nonzero().flip(1) + 0.5).T, "o", c=figures.COLOURS[1], ms=3)


def _batch(mazes: Tensor, paths: Tensor) -> Batch:
    bits = mazes.unsqueeze(-1) >> torch.arange(5) & 1
    return Batch(2.0 * bits - 1, paths, torch.ones_like(mazes, dtype=torch.bool))


def cells_of(batch: Batch) -> Tensor:
    """The mazes (maze, cell) in a batch's inputs."""
    return ((batch.inputs > 0).long() << torch.arange(5, device=batch.inputs.device)).sum(dim=-1)


def _beside(cells: Tensor) -> Tensor:
    """From the indices of a square's cells to those (side, cell) of their neighbours, with -1 past the edge."""
    size = math.isqrt(len(cells))
    framed = F.pad(cells.view(size, size), (1, 1, 1, 1), value=-1)
    return torch.stack([framed[1 + down :, 1 + right :][:size, :size].flatten() for down, right in _SIDES])


def carve(count: int, size: int, rng: torch.Generator) -> Tensor:
    """Mazes without marks (maze, cell), as bytes. Each walks to a random new neighbour, or else back the way it came.

    A step is a few small operations, on which NumPy spends a fraction of torch's time.
    """
    width = size + 2  # A frame of cells that count as visited stands for all past the edge.
    framed = np.pad(np.zeros((count, size, size), np.uint8), ((0, 0), (1, 1), (1, 1)), constant_values=1)
    cells, way_back = framed.reshape(-1), np.zeros(framed.size, np.uint8)
    steps = np.array([down * width + right for down, right in _SIDES])
    row, column = np.divmod(torch.randint(size**2, (count,), generator=rng).numpy(), size)
    here = (np.arange(count) * width + row + 1) * width + column + 1
    for _ in progress(range(2 * size**2 - 2), "Carving mazes"):
        chances = (cells[here[:, None] + steps] == 0) + torch.rand(count, 4, generator=rng).numpy() / 2
        side = chances.argmax(axis=1).astype(np.uint8)
        goes_on = cells[here + steps[side]] == 0
        side = np.where(goes_on, side, way_back[here])
        there = here + steps[side]
        cells[here] |= 1 << side  # On the way back, the passage is open already.
        cells[there] |= 1 << (side ^ 2)
        way_back[there[goes_on]] = side[goes_on] ^ 2
        here = there
    return torch.from_numpy(framed[:, 1:-1, 1:-1].reshape(count, -1))


def on_path(mazes: Tensor) -> Tensor:
    """Booleans (maze, cell): what is left after filling dead ends, which are unmarked cells with one way on.

    Only the neighbour of a cell that was just filled can become a dead end, so each cell is looked at a few times.
    """
    size = math.isqrt(mazes.shape[1])
    inward = ((_beside(torch.arange(size**2, device="cpu")) >= 0).T.numpy() << np.arange(4)).sum(axis=1)
    # A copy, in which the edge is closed, and then each passage to a filled cell.
    cells = (mazes.byte().numpy(force=True) & (inward + _MARK).astype(np.uint8)).flatten()
    steps = np.array([down * size + right for down, right in _SIDES])
    is_dead_end = np.isin(np.arange(2 * _MARK), (0, 1, 2, 4, 8))
    left = ~is_dead_end[cells]
    ends = np.flatnonzero(~left)
    while len(ends):
        beyond = []
        for side, step in enumerate(steps):
            neighbours = ends[cells[ends] == 1 << side] + step
            cells[neighbours] &= ~np.uint8(1 << (side ^ 2))
            beyond.append(neighbours[is_dead_end[cells[neighbours]] & left[neighbours]])
            left[beyond[-1]] = False
        ends = np.concatenate(beyond)
    return torch.from_numpy(left).view_as(mazes).to(mazes.device)


def fingerprint(mazes: Tensor) -> Tensor:
    """A number for each maze's walls: the sum of a hash over its eight turns and mirror images."""
    size = math.isqrt(mazes.shape[1])
    weights = scramble(torch.arange((2 * size - 1) ** 2)).view(2 * size - 1, -1)  # For each place of a drawing.
    images = torch.stack([image.rot90(turns) for image in (weights, weights.T) for turns in range(4)])
    passage_weights = torch.cat([images[:, ::2, 1::2].flatten(1), images[:, 1::2, ::2].flatten(1)], dim=1)
    sums = []
    for grids in mazes.view(-1, size, size).split(_FINGERPRINTED_AT_ONCE):
        passages = torch.cat([(grids[:, :, :-1] & 2 > 0).flatten(1), (grids[:, :-1] & 4 > 0).flatten(1)], dim=1)
        sums.append(passages.long() @ passage_weights.T)
    return scramble(scramble(torch.cat(sums)).sum(dim=1))


class GridMask(NeighbourMask):
    """The tokens are the cells of a square, of any size. A head sees the next cell up, right, down or left."""

    kinds = 4

    def neighbours(self, tokens: Tensor) -> Tensor:
        if math.isqrt(len(tokens)) ** 2 != len(tokens):
            raise UsageError(f"GridMask needs a square number of tokens, but the task has {len(tokens)}.")
        return _beside(tokens).unsqueeze(-1)


class MazeSolver(TaskSolver[MazeTask]):
    """Fills dead ends until only the path is left. It is always right."""

    solves = MazeTask

    def __call__(self, batch: Batch) -> Tensor:
        return 20.0 * F.one_hot(on_path(cells_of(batch)).long(), 2)
