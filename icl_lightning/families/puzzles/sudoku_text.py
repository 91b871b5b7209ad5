"""Sudoku as people keep it: 81 characters on one line or on nine, with `.` or `0` for a blank, among other text."""

import re
from array import array
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from icl_lightning import UsageError

_GRID = re.compile(r"(?<![^\s,;|:\"'])[0-9.]{81}(?![^\s,;|:\"'])")
_LIKE_A_GRID = re.compile(r"[0-9.]{12}|[0-9._*?xX-]{40}|\d[eE]\+\d\d")  # The last is what a spreadsheet makes of one.
_DAMAGED_LENGTH = 70  # So many digits in a row are a grid that has lost or gained some.
_BETWEEN_CELLS = re.compile(r"[\s|+,;/=\"'\[\]\u2500-\u257f-]")  # With the characters that draw boxes.
_ROW = re.compile(r"[0-9.]{9}")
_ROW_OF_FLOATS = re.compile(r"(\d\.0){9}")  # As pandas saves a grid.
_LONE_CELL = re.compile(r"(?<![^\s,;|\"])[0-9.](?![^\s,;|\"])")
_DIGITS = bytes.maketrans(b".0123456789", bytes([0, *range(10)]))
_NO_SOLUTION = "0" * 81
_A_PUZZLE = "81 digits, with . or 0 for a blank"


def typed_grid(text: str) -> Tensor:
    """One puzzle (1, cell). It may be laid out in rows, with spaces and rules between them."""
    cells = _BETWEEN_CELLS.sub("", text)
    if not re.fullmatch(r"[0-9.]{81}", cells):
        raise UsageError(f"A Sudoku is {_A_PUZZLE}, but this has {len(cells)}: '{cells[:90]}'.")
    return torch.tensor([list(cells.encode().translate(_DIGITS))])


def parse_puzzles(lines: Iterable[str]) -> tuple[Tensor, Tensor]:
    """Each puzzle's line number, and its bytes (puzzle, 2, cell) beside those of its stated solution, or zeros.

    Titles and a header may come first. A file can have millions of lines, so the usual line meets one search alone.
    """
    numbers, cells = array("q"), bytearray()
    for number, line in _joined_rows(lines):
        if "#" in line:
            line = _without_comment(line)
        grids = _GRID.findall(line)
        if grids or (re.search(r"[\w.]", line) and (numbers or _LIKE_A_GRID.search(line))):
            numbers.append(number)
            cells += _puzzle_and_solution(grids, line, number).encode().translate(_DIGITS)
    if not numbers:
        raise UsageError(f"no line holds a puzzle of {_A_PUZZLE}, and no nine lines hold its rows.")
    return torch.frombuffer(numbers, dtype=torch.long), torch.frombuffer(cells, dtype=torch.uint8).view(-1, 2, 81)


def _without_comment(line: str) -> str:
    """A `#` before the puzzle, as in `list #7`, starts no comment, unless the line starts with it."""
    before = line.partition("#")[0]
    return before if _GRID.search(before) or not re.search(r"\w", before) else line


def _puzzle_and_solution(grids: list[str], line: str, number: int) -> str:
    """The 162 cells of a line's grids, in whichever order those stand."""
    if len(grids) == 2 and not _has_blanks(grids[0]):
        grids = grids[::-1]
    has_room = len(line) - 81 * len(grids) >= _DAMAGED_LENGTH
    has_damaged_grid = has_room and re.search(f"[0-9.]{{{_DAMAGED_LENGTH}}}", _GRID.sub("", line))
    if len(grids) not in (1, 2) or has_damaged_grid or (len(grids) == 2 and _has_blanks(grids[1])):
        wanted = f"one puzzle of {_A_PUZZLE}, and perhaps its solution"
        raise UsageError(f"line {number} must hold {wanted}, but is '{line.strip()[:100]}'.")
    if not _has_blanks(grids[0]):
        raise UsageError(f"line {number} has a full grid, but no puzzle of {_A_PUZZLE}.")
    return grids[0] + (grids[1] if len(grids) == 2 else _NO_SOLUTION)


def _has_blanks(grid: str) -> bool:
    return "." in grid or "0" in grid


def _joined_rows(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines with their numbers. A grid on nine lines becomes one, and the titles between such grids go."""
    rows: list[str] = []
    first = 0  # The line on which the latest such grid starts.
    for number, line in enumerate(lines, start=1):
        if len(line) > 81 and not rows:
            yield number, line
            continue
        cells = _cells(line)
        if _ROW.fullmatch(cells):
            first = first if rows else number
            rows.append(cells)
        elif cells and (rows or _is_damaged_row(line)):
            raise UsageError(
                f"line {number} must be row {len(rows) + 1} of the grid that starts on line "
                f"{first if rows else number}: nine digits, with . or 0 for a blank. It is '{line.strip()[:100]}'."
            )
        elif not (first and re.search("[a-zA-Z]", line)):
            yield number, line
        if len(rows) == 9:
            yield first, "".join(rows)
            rows = []
    if rows:
        raise UsageError(f"the file ends before row {len(rows) + 1} of the grid that starts on line {first}.")


def _is_damaged_row(line: str) -> bool:
    """Whether a line is too much like a row to be a title. Passing over it would shift all the rows that follow."""
    line = line.partition("#")[0].strip(" \n")
    has_empty_cells = re.fullmatch(r"\d?([,;\t]\d?){8}", line)
    has_odd_cells = re.fullmatch(r"(?=.*\d)[0-9._*?xX]{8,10}", line)
    return bool(has_empty_cells or has_odd_cells) or len(_LONE_CELL.findall(line)) >= 7


def _cells(line: str) -> str:
    """What is left of a line without its comment, and without all that may stand between a row's cells."""
    cells = _BETWEEN_CELLS.sub("", line.partition("#")[0])
    return cells[::3] if _ROW_OF_FLOATS.fullmatch(cells) else cells
