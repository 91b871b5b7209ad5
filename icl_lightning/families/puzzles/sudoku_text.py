"""Sudoku as people keep it: 81 characters on one line or on nine, with `.` or `0` for a blank, among other text."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from icl_lightning import UsageError, blaming, files
from icl_lightning.families.puzzles.sudoku_search import MAX_GUESSES, solve

MAX_BYTES = 2**30
_GRID = re.compile(r"(?<![^\s,;|:\"'])[0-9.]{81}(?![^\s,;|:\"'])")
_LIKE_A_GRID = re.compile(r"[0-9.]{12}|[0-9._*?xX-]{40}|\d[eE]\+\d\d")  # The last is what a spreadsheet makes of one.
_BETWEEN_CELLS = re.compile(r"[\s|+,;/=\"'\[\]\u2500-\u257f-]")  # With the characters that draw boxes.
_DIGITS = bytes.maketrans(b".0123456789", bytes([0, *range(10)]))
_PROBLEMS = {0: "has no solution", 2: "has several solutions", -1: f"takes more than {MAX_GUESSES:,} guesses"}


def read_puzzles(path: Path) -> Tensor:
    """A file's puzzles beside their solutions (puzzle, 2, cell), as bytes."""
    text = files.read_text(path, MAX_BYTES).removeprefix(files.BOM)
    with blaming(str(path)):
        return _checked(text)


def typed_puzzle(text: str) -> Tensor:
    """One puzzle beside its solution (1, 2, cell). It may be laid out in rows, with spaces and rules between them."""
    cells = _BETWEEN_CELLS.sub("", text)
    if not re.fullmatch(r"[0-9.]{81}", cells):
        raise UsageError(f"A Sudoku is 81 digits, with . or 0 for a blank, but this has {len(cells)}: '{cells[:90]}'.")
    puzzle = _as_tensor([cells]).long()
    count, solution = solve(puzzle)
    if int(count) != 1:
        raise UsageError(f"This puzzle {_PROBLEMS[int(count)]}.")
    return torch.stack([puzzle, solution], dim=1)


@lru_cache(maxsize=2)  # A run builds its task many times.
def _checked(text: str) -> Tensor:
    numbers, puzzles, stated = _lines(text)
    solutions, start = torch.zeros_like(puzzles), 0
    while start < len(puzzles):
        part = slice(start, start := min(2 * start + 1, start + 2048))  # Few at first, so that a bad file fails soon.
        counts, solutions[part] = solve(puzzles[part].long())
        contradicted = ((stated[part] > 0) & (stated[part] != solutions[part])).any(dim=1)
        for index in ((counts != 1) | contradicted).nonzero().flatten().tolist():
            problem = _PROBLEMS.get(int(counts[index]), "has another solution than the one beside it")
            raise UsageError(f"the puzzle on line {numbers[part][index]} {problem}.")
    return torch.stack([puzzles, solutions], dim=1)


def _lines(text: str) -> tuple[list[int], Tensor, Tensor]:
    """Each puzzle's line number and cells, and its stated solution or zeros. Titles and a header may come first."""
    numbers: list[int] = []
    puzzles, solutions = [], []
    for number, line in _joined_rows(re.split(r"\r\n?|\n", text)):
        line = line.partition("#")[0] if _GRID.search(line.partition("#")[0]) or re.match(r"\W*#", line) else line
        grids = sorted(_GRID.findall(line), key=lambda grid: -grid.count("0") - grid.count("."))
        if not re.search(r"[\w.]", line) or not (grids or numbers or _LIKE_A_GRID.search(line)):
            continue
        has_damaged_grid = re.search(r"[0-9.]{70}", _GRID.sub("", line))
        if len(grids) not in (1, 2) or has_damaged_grid or re.search("[0.]", "".join(grids[1:])):
            wanted = "one puzzle of 81 digits, with . or 0 for a blank, and perhaps its solution"
            raise UsageError(f"line {number} must hold {wanted}, but is '{line.strip()[:100]}'.")
        if not re.search("[0.]", grids[0]):
            raise UsageError(f"line {number} has a full grid, but no puzzle of 81 digits with . or 0 for a blank.")
        numbers.append(number)
        puzzles.append(grids[0])
        solutions.append(grids[1] if len(grids) == 2 else "0" * 81)
    if not numbers:
        raise UsageError("no line holds a puzzle of 81 digits, with . or 0 for a blank.")
    return numbers, _as_tensor(puzzles), _as_tensor(solutions)


def _joined_rows(lines: list[str]) -> Iterator[tuple[int, str]]:
    """The lines with their numbers. A grid on nine lines becomes one, and the titles between such grids go."""
    rows: list[str] = []
    first = 0
    for number, line in enumerate([*lines, "end"], start=1):
        cells = _BETWEEN_CELLS.sub("", line.partition("#")[0]) if len(line) < 81 else line
        if re.fullmatch(r"[0-9.]{9}", cells):
            first = first if rows else number
            rows.append(cells)
        elif rows and cells:
            raise UsageError(f"line {number} must be row {len(rows) + 1} of the grid that starts on line {first}.")
        elif number <= len(lines) and not (first and len(line) < 81 and re.search("[a-zA-Z]", line)):
            yield number, line
        if len(rows) == 9:
            yield first, "".join(rows)
            rows = []


def _as_tensor(grids: list[str]) -> Tensor:
    return torch.frombuffer(bytearray("".join(grids).encode().translate(_DIGITS)), dtype=torch.uint8).view(-1, 81)
