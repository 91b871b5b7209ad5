"""Sudoku, in two formats.

cells        81 positions     token: the clue, or 0                          target: the digit less one
candidates   81 x 9 digits    token: 0 blank, 1 another clue, 2 this clue    target: whether the cell has this digit
"""

import sys
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, Score, Spec, Split, TaskSolver, UsageError, check_range, figures, generator
from icl_lightning.families.puzzles import sudoku_search as search
from icl_lightning.families.puzzles.sudoku_file import PuzzleFile, open_puzzles, typed_puzzle
from icl_lightning.families.puzzles.task import PuzzleTask, from_side

_SURE = 0.5  # A cell is shown once its likeliest digit has this probability.
_SAMPLE_KEY = 4  # After the pool's key.


class _Choice(NamedTuple):
    """The rows of the pool that training uses, and how many were passed over because a test has their solutions."""

    rows: Tensor
    fingerprints: Tensor
    left_out: int


class SudokuTask(PuzzleTask):
    """Minimal puzzles, which have one solution and lose that with any clue. Training applies random symmetries.

    No training puzzle has the solution of a test puzzle, under any symmetry. A curriculum can lower `blanks`.

    Args:
        format: Whether a position is a cell, or one digit in one cell.
        train_puzzles: A file to train on, in place of the generated pool.
        train_sample: Train on at most so many of the file's or the pool's puzzles, which the seed picks.
        test_puzzles: A file to test on. Validation stays on generated puzzles.
    """

    axis = "puzzle"
    file_arguments = ("train_puzzles", "test_puzzles")
    test_arguments: ClassVar = {"test_puzzles": {}}

    def __init__(
        self,
        *,
        format: Literal["cells", "candidates"] = "cells",
        train_puzzles: str | None = None,
        train_sample: int | None = None,
        test_puzzles: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if format not in ("cells", "candidates"):
            raise UsageError(f"format must be cells or candidates, but is '{format}'.")
        if train_puzzles is not None and self.pool != 4096:
            raise UsageError("pool cannot act beside train_puzzles. To train on fewer of those, set train_sample.")
        if train_sample is not None:
            check_range("train_sample", train_sample, 1)
        self.format, self.train_puzzles, self.test_puzzles = format, train_puzzles, test_puzzles
        self.train_sample = train_sample
        self._choices: dict[int, _Choice] = {}
        self._knows_models = False

    @property
    def spec(self) -> Spec:
        tokens, classes, length = (10, 9, 81) if self.format == "cells" else (3, 2, 729)
        sizes: dict[str, Any] = {"input_size": tokens, "output_size": classes, "max_length": length}
        return Spec(inputs="tokens", loss="cross_entropy", causal=False, **sizes)

    def rows(self, puzzles: Tensor, solutions: Tensor) -> Batch:
        """Grids (puzzle, cell), laid out in the task's format."""
        if self.format == "candidates":
            puzzles = (F.one_hot(puzzles, 10)[..., 1:] + (puzzles > 0).unsqueeze(-1)).flatten(1)
        targets = solutions - 1 if self.format == "cells" else (F.one_hot(solutions, 10)[..., 1:]).flatten(1)
        return Batch(puzzles, targets, torch.ones_like(puzzles, dtype=torch.bool))

    def grids(self, batch: Batch) -> Tensor:
        """The puzzles (puzzle, cell) in a batch's inputs."""
        if self.format == "cells":
            return batch.inputs
        tokens, digits = batch.inputs.unflatten(1, (81, 9)).max(dim=-1)
        return (digits + 1) * (tokens == 2)

    @property
    def difficulty(self) -> dict[str, int]:
        return {"blanks": 64}  # No puzzle with one solution has more.

    def generate(self, count: int, rng: torch.Generator, held_out: bool, **shape: int) -> Tensor:
        return _generated(count, _key(rng), held_out).long()

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        puzzles, solutions = search.shuffled(self.draw(count, rng), rng).unbind(dim=1)
        rank = (torch.rand(puzzles.shape, generator=rng) + (puzzles > 0)).argsort(dim=1).argsort(dim=1)  # Blanks first.
        return self.rows(puzzles.where(rank < stage["blanks"], solutions), solutions)

    # What training draws from.

    @cached_property
    def _train_file(self) -> PuzzleFile | None:
        return None if self.train_puzzles is None else open_puzzles(Path(self.train_puzzles).expanduser())

    def training_puzzles(self, **shape: int) -> Tensor:
        return super().training_puzzles() if self._train_file is None else self._train_file.pairs

    def training_rows(self) -> Tensor:
        rows, _, left_out = self._chosen()
        if not len(rows):
            raise UsageError("Every training puzzle has the solution of one in test_puzzles, under some symmetry.")
        if left_out:
            print(f"{left_out:,} training puzzles are left out: test_puzzles has their solutions.", file=sys.stderr)
        return rows

    def training_fingerprints(self) -> Tensor:
        return self._chosen().fingerprints

    def _chosen(self) -> _Choice:
        if self.seed not in self._choices:
            self._choices[self.seed] = self._choose()
        return self._choices[self.seed]

    def _choose(self) -> _Choice:
        """The pool's rows in order, or a sample of them, but none that has the solution of a test puzzle."""
        fingerprints_at: Callable[[Tensor], Tensor]
        if self._train_file is None:
            size, fingerprints_at = self.pool, self._generated_fingerprints().take
        else:
            size, fingerprints_at = len(self._train_file), self._train_file.use
        if self.train_sample is None:
            order = torch.arange(size)
        else:
            order = torch.randperm(size, generator=generator(self.seed, _SAMPLE_KEY))
        wanted, tried = self.train_sample or size, 0
        rows = fingerprints = order[:0]
        while len(rows) < wanted and tried < size:  # Further rows take the place of those that are left out.
            further = order[tried : tried + max(wanted - len(rows), tried // 8)]
            found = fingerprints_at(further)
            is_kept = ~torch.isin(found, self._test_fingerprints)
            rows, fingerprints = torch.cat([rows, further[is_kept]]), torch.cat([fingerprints, found[is_kept]])
            tried += len(further)
        return _Choice(rows[:wanted], fingerprints[:wanted], tried - len(rows))

    def _generated_fingerprints(self) -> Tensor:
        """From the pool's solutions alone, since it is taking their clues away that is slow."""
        parts = (_solutions(count, generator(*_key(rng)), held_out=False) for count, rng in self.pool_parts())
        return torch.cat([search.fingerprint(solutions) for solutions in parts])

    # Validation and test.

    def for_model(self, *models: Any) -> Self:
        task = super().for_model(*models)
        task._knows_models = True  # They remember what they trained on, so no training file need be read for it.
        return task

    def sample_held_out(self, count: int, rng: torch.Generator, index: int) -> Batch:
        pairs = self.generate(count, rng, held_out=True)
        trained_on = self.trained_on
        if self.train_puzzles is not None and not self._knows_models:  # A file may hold either side of the split.
            trained_on = torch.cat([trained_on, self.training_fingerprints()])
        while (seen := torch.isin(search.fingerprint(pairs[:, 1]), trained_on)).any():
            pairs[seen] = self.generate(int(seen.sum()), rng, held_out=True)
        return self.rows(*pairs.unbind(dim=1))

    @cached_property
    def _test_file(self) -> PuzzleFile | None:
        return None if self.test_puzzles is None else open_puzzles(Path(self.test_puzzles).expanduser())

    @cached_property
    def _test_fingerprints(self) -> Tensor:
        file = self._test_file
        return torch.empty(0, dtype=torch.long) if file is None else file.use(torch.arange(len(file)))

    def listed(self, split: Split) -> tuple[Tensor, Tensor] | None:
        if split != "test" or self._test_file is None:
            return None
        return torch.arange(len(self._test_file)), self._test_fingerprints

    def examples_at(self, rows: Tensor) -> Batch:
        assert self._test_file is not None
        self._test_file.solve(rows)  # A puzzle with a second solution could not be scored.
        return self.rows(*self._test_file.pairs[rows].long().unbind(dim=1))

    # Scoring and showing.

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """Whole grids, and whole grids among the puzzles that singles alone do not solve."""
        scores = super().score(predictions, batch)
        needs_guess = (search.fill_singles(self.grids(batch)[batch.scored.any(dim=-1)]) == 0).any(dim=1)
        exact = scores["exact_match"].values[needs_guess]
        return scores | {"solved_past_singles": Score(exact, higher_is_better=True)}

    def encode(self, text: str) -> Batch:
        return self.rows(*typed_puzzle(text).unbind(dim=1))

    def _likeliest(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's highest probability, and its digit less one."""
        chances = outputs.softmax(dim=-1)
        return (chances if self.format == "cells" else chances[:, 1].view(81, 9)).max(dim=-1)

    def show(self, batch: Batch, outputs: Tensor) -> str:
        chances, digits = self._likeliest(outputs)
        return "".join(str(digit) if digit else "." for digit in ((digits + 1) * (chances >= _SURE)).tolist())

    def picture(self, batch: Batch, outputs: Tensor, panel: Any) -> None:
        """Clues are black, right digits blue and wrong ones orange. The less sure, the fainter."""
        chances, digits = self._likeliest(outputs)
        clues = self.grids(batch)
        solution = search.solve(clues)[1]
        for cell, (chance, digit) in enumerate(zip(chances.tolist(), digits.tolist(), strict=True)):
            wrong = digit + 1 != int(solution[0, cell])
            colour = figures.COLOURS[wrong] if wrong or not clues[0, cell] else "black"
            style = {"color": colour, "alpha": chance**2, "size": 9, "ha": "center", "va": "center_baseline"}
            panel.text(cell % 9 + 0.5, cell // 9 + 0.5, str(digit + 1), **style)
        for draw in (panel.hlines, panel.vlines):
            draw(range(10), 0, 9, colors="black", linewidths=[0.8, 0.15, 0.15])
        panel.set(xlim=(0, 9), ylim=(9, 0))


def _key(rng: torch.Generator) -> tuple[int, ...]:
    return tuple(torch.randint(2**32, (4,), generator=rng).tolist())


def _solutions(count: int, rng: torch.Generator, held_out: bool) -> Tensor:
    return from_side(count, held_out, lambda count: search.random_solutions(count, rng), search.fingerprint)


@lru_cache(maxsize=256)  # Validation and each evaluation ask for the same puzzles again.
def _generated(count: int, key: tuple[int, ...], held_out: bool) -> Tensor:
    rng = generator(*key)
    solutions = _solutions(count, rng, held_out)
    return torch.stack([search.minimal_puzzles(solutions, rng), solutions], dim=1).byte()


class SudokuSolver(TaskSolver[SudokuTask]):
    """Fills in naked and hidden singles, and where those end, tries each candidate of a cell. It is always right.

    Args:
        guesses: If false, it ends where the singles do, and leaves the other cells open.
    """

    solves = SudokuTask

    def __init__(self, *, guesses: bool = True) -> None:
        self.guesses = guesses

    def __call__(self, batch: Batch) -> Tensor:
        puzzles = self.task.grids(batch)
        grids = search.solve(puzzles)[1] if self.guesses else search.fill_singles(puzzles)
        if self.task.format == "candidates":
            return 20.0 * F.one_hot(self.task.rows(puzzles, grids).targets, 2)
        return 20.0 * F.one_hot(grids, 10)[..., 1:]
