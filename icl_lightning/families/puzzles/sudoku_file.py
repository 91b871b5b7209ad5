"""A file of Sudokus, which may have millions. Solving them all would take hours, so each is solved once it is needed.

Opening a file checks every solution that it gives. Only a search shows that a puzzle has no second one.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import torch
from torch import Tensor

from icl_lightning import UsageError, blaming, progress
from icl_lightning.families.puzzles import sudoku_search as search
from icl_lightning.families.puzzles.sudoku_text import parse_puzzles, typed_grid

MAX_BYTES = 2**30
SOLVED_FIRST = 1024
_AT_ONCE = 2048
_BYTES_AT_ONCE = 2**20
_FILES_KEPT = 2  # One to train on, and one to test on.
_PROBLEMS = {0: "has no solution", 2: "has several solutions", -1: f"takes more than {search.MAX_GUESSES:,} guesses"}


class PuzzleFile:
    """`pairs` (puzzle, 2, cell) holds the puzzles beside their solutions. One that is not known yet is all zeros."""

    @torch.inference_mode(False)  # Tensors made in that mode could not be filled in later, outside it.
    def __init__(self, path: Path) -> None:
        self.path = path
        with blaming(str(path)), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            self._line_numbers, self.pairs = parse_puzzles(_lines(file, path))
        self._is_solved = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        self._has_fingerprint = torch.zeros_like(self._is_solved)
        self._fingerprints = torch.zeros_like(self._line_numbers)
        self._check_stated_solutions()

    def __len__(self) -> int:
        return len(self.pairs)

    def _check_stated_solutions(self) -> None:
        parts = progress(self.pairs.split(_AT_ONCE), f"Checking {self.path.name}")
        is_wrong = torch.cat([(part[:, 1, 0] > 0) & ~search.is_solution(*part.unbind(dim=1)) for part in parts])
        self.solve(is_wrong.nonzero()[:1, 0])  # It refuses the first, and says why.

    def use(self, rows: Tensor) -> Tensor:
        """The rows' fingerprints. It solves those with no solution, and the first few, so a bad file fails soon."""
        is_needed = self.pairs[rows, 1, 0] == 0
        is_needed[:SOLVED_FIRST] = True
        self.solve(rows[is_needed])
        for part in progress(rows[~self._has_fingerprint[rows]].split(_AT_ONCE), f"Indexing {self.path.name}"):
            self._fingerprints[part] = search.fingerprint(self.pairs[part, 1])
            self._has_fingerprint[part] = True
        return self._fingerprints[rows]

    def solve(self, rows: Tensor) -> None:
        """Fill in the rows' solutions. A puzzle that has not exactly one, or another than is stated, is refused."""
        rows = rows[~self._is_solved[rows]]
        # Few at first, since a bad puzzle can take far longer than a good one.
        starts = [1, 16, 128, *range(512, len(rows), 512)]
        for part in progress([part for part in rows.tensor_split(starts) if len(part)], f"Solving {self.path.name}"):
            puzzles, stated = self.pairs[part].long().unbind(dim=1)
            counts, solutions = search.solve(puzzles)
            is_contradicted = ((stated > 0) & (stated != solutions)).any(dim=1)
            for index in ((counts != 1) | is_contradicted).nonzero().flatten().tolist():
                problem = _PROBLEMS.get(int(counts[index]), "has another solution than the one beside it")
                raise UsageError(f"{self.path}: the puzzle on line {self._line_numbers[part[index]]} {problem}.")
            self.pairs[part, 1] = solutions.byte()
            self._is_solved[part] = True


_opened: dict[bytes, PuzzleFile] = {}


def open_puzzles(path: Path) -> PuzzleFile:
    """The same content gives the same object, since a run builds its task many times, and then reads its own copy."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        if not path.is_file():
            raise UsageError(f"Cannot read {path}: it is not a plain file.")
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        _opened[content] = found = _opened.pop(content, None) or PuzzleFile(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(_opened) > _FILES_KEPT:
        del _opened[next(iter(_opened))]
    found.path = path
    return found


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """A few at a time, so that the text is never in memory whole."""
    parts = iter(lambda: file.readlines(_BYTES_AT_ONCE), [])
    for lines in progress(parts, f"Reading {path.name}", total=path.stat().st_size // _BYTES_AT_ONCE + 1):
        if "\0" in "".join(lines):
            raise UsageError("it is perhaps a workbook or UTF-16. Save it as CSV UTF-8, or as plain UTF-8 text.")
        yield from lines


def typed_puzzle(text: str) -> Tensor:
    """One puzzle beside its solution (1, 2, cell)."""
    puzzle = typed_grid(text)
    count, solution = search.solve(puzzle)
    if int(count) != 1:
        raise UsageError(f"This puzzle {_PROBLEMS[int(count)]}.")
    return torch.stack([puzzle, solution], dim=1)
