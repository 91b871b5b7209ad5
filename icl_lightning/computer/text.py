"""Reading what users type and save: programs, and tables of numbers."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from icl_lightning.computer.limits import MAX_FILE_BYTES, MAX_VALUE
from icl_lightning.errors import UsageError, suggest

NAME = r"[^\W\d]\w*"
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_MISSING = re.compile(r"[-+]?(nan|inf|infinity|n/?a|null|#.+)", re.IGNORECASE)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    if b"\0" in content:
        raise UsageError(f"{path} is not UTF-8 text. If it is UTF-16 or a spreadsheet, save it again as UTF-8.")
    return content.decode("utf-8-sig", errors="surrogateescape")  # Other bytes do no harm in comments and strings.


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """As an editor counts them: `splitlines` would also break at a form feed."""
    return enumerate(re.split(r"\r\n|\r|\n", text), start=1)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Say where a mistake is."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def brief(text: str) -> str:
    """A user's text, quoted for a message."""
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def unknown(kind: str, name: str, choices: Collection[str]) -> UsageError:
    advice = suggest(name[:100], choices) if choices else ""
    return UsageError(f"unknown {kind} {brief(name)}. {advice if len(advice) < 200 else ''}".strip())


def plain_minus(text: str) -> str:
    """Web pages and word processors print other signs."""
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(plain_minus(text)))


def number_text(number: float) -> str:
    """For people: without the noise that a product leaves in a zero."""
    return str(number) if isinstance(number, int) else f"{round(number, 7) + 0:.6g}"


def as_table(value: Any) -> np.ndarray:
    """Numbers (row, column), from an array, a list or text such as `1 2; 3 4`."""
    if isinstance(value, str):
        rows = (re.findall(r"[^\s,\[\]]+", row) for row in re.split(r"[;\n]|\]\s*,?\s*\[", value))
        return _table([(f"row {number}", row) for number, row in enumerate(filter(None, rows), start=1)])
    try:
        table = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=float, ndmin=2)
    except (TypeError, ValueError, OverflowError):
        raise UsageError("this is not a number, a list of numbers, or a list of equally long lists.") from None
    if table.ndim > 2 or not table.size:
        raise UsageError(f"a number, a vector or a matrix is needed, but the shape is {table.shape}.")
    if not (abs(table) <= MAX_VALUE).all():
        raise UsageError(f"numbers must be finite, and at most {MAX_VALUE:g} in size.")
    return table


def read_table(path: Path) -> np.ndarray:
    """A file of numbers between commas, semicolons, tabs or spaces. Titles and a header above them are skipped."""
    lines = [(number, re.sub(r"(^|\s)#(\s.*|$)", "", line)) for number, line in numbered_lines(read_text(path))]
    lines = [(number, line) for number, line in lines if line.strip(' \t,;"')]
    last = next((line.strip() for _, line in reversed(lines) if re.search(r"\d", line)), "")
    separator = next((each for each in ";\t," if each in last), None)
    with blaming(str(path)):
        rows = [(f"line {number}", _cells(line, separator)) for number, line in lines]
        first = next((index for index, (_, row) in enumerate(rows) if _is_data(row, separator)), len(rows))
        header, rows = rows[first - 1][1] if first else [], rows[first:]
        if rows:
            _check_header(header, rows[0][1], len(last.split(separator)), has_fractions="." in last)
        if separator != ",":
            rows = _with_decimal_points(rows)
        margin = min((next(index for index, cell in enumerate([*row, "end"]) if cell) for _, row in rows), default=0)
        return _table([(place, row[margin:]) for place, row in rows])


def _check_header(header: list[str], first_row: list[str], columns: int, has_fractions: bool) -> None:
    """Refuse what would be read as other numbers than the user meant."""
    if len(header) > 1 and not header[0] and first_row[0]:
        raise UsageError("the first column has no name, so it may be row numbers. Remove it, or name it.")
    if len(first_row) < len(header) <= columns:
        raise UsageError(f"the column {brief(header[-1])} has no number in the first row.")
    if not header and has_fractions and columns > 2 and first_row == [str(each) for each in range(columns)]:
        raise UsageError("the first row, 0, 1, 2, could be a header or data. Remove it, or name the columns above it.")


def _cells(line: str, separator: str | None) -> list[str]:
    try:
        cells = next(
            csv.reader(
                [line if separator else " ".join(line.split())], delimiter=separator or " ", skipinitialspace=True
            )
        )
    except csv.Error as error:
        raise UsageError(f"{error}.") from None
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def _is_data(row: list[str], separator: str | None) -> bool:
    """Any sign of a number counts, so that a first row with a mistake in it is not dropped as a title."""
    if separator is None:
        row = row[:1] if row and row[0].isalpha() and len(row[0]) > 1 else row  # Such as "Run 7".
    return any(re.match(r"[-+($]*\.?\d", plain_minus(cell)) or _MISSING.fullmatch(cell) for cell in row)


def _with_decimal_points(rows: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
    commas = [(place, cell) for place, row in rows for cell in row if "," in cell]
    points = any("." in cell for _, row in rows for cell in row)
    if commas and (points or all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", cell) for _, cell in commas)):
        place, cell = commas[0]
        raise UsageError(f"{place}: the comma in {brief(cell)} is ambiguous. Write 1234.5 with a point, and no comma.")
    return [(place, [cell.replace(",", ".") for cell in row]) for place, row in rows]


def _table(rows: list[tuple[str, list[str]]]) -> np.ndarray:
    if not rows:
        raise UsageError("there are no numbers.")
    for place, row in rows:
        for cell in row:
            if not is_number(cell):
                raise UsageError(f"{place}: {brief(cell) if cell else 'an empty cell'} is not a number.")
            if abs(float(plain_minus(cell))) > MAX_VALUE:
                raise UsageError(f"{place}: {brief(cell)} is past the limit of {MAX_VALUE:g}.")
        if len(row) != len(rows[0][1]):
            raise UsageError(f"{place} has {len(row)} numbers, but {rows[0][0]} has {len(rows[0][1])}.")
    return np.array([[float(plain_minus(cell)) for cell in row] for _, row in rows])
