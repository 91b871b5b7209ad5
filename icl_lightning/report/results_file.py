"""Measurements: a row of `results.csv`, the file itself, and what an analysis reports."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from icl_lightning.core.rows import Row
from icl_lightning.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FILE_BYTES = 2**30


LabelledRow: TypeAlias = tuple[dict[str, str], Row]
"""A row, and the settings that set its run apart from others: the extra columns of a sweep."""


class TextTable(NamedTuple):
    """A table for the terminal."""

    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    title: str = ""


@dataclass(frozen=True)
class Report:
    """What an analysis found. With neither rows nor figures, it is printed and not recorded.

    Attributes:
        rows: The rows of `results.csv`.
        axis: What their `x` counts. By default, the task's axis.
        figures: Figures by their file names. By default, the usual ones of the rows.
        printed: What the command prints: text and tables in order, then rows as the usual tables. By default, the rows.
        labels: For each row, more columns of `results.csv`, as a sweep has for its settings.
        recipe: The recipe to record, if the rows are about another than the run's.
        path: The folder that holds all this. `analyze` fills it in.
    """

    rows: Sequence[Row] = ()
    _: KW_ONLY
    axis: str | None = None
    figures: "Mapping[str, Figure] | None" = None
    printed: Sequence[str | TextTable | Row] | None = None
    labels: Sequence[dict[str, str]] = ()
    recipe: dict[str, Any] | None = None
    path: Path | None = None


def csv_line(cells: Iterable[object]) -> str:
    """One line of CSV, in which a spreadsheet will not take any text for a formula."""
    line = io.StringIO()
    csv.writer(line).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def _as_text(cell: str) -> str:
    if not cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell


def format_results(table: Sequence[LabelledRow]) -> str:
    """The file's text, with a column for each label before the usual seven."""
    keys = list(table[0][0]) if table else []
    lines = (csv_line([*(labels[key] for key in keys), *row]) for labels, row in table)
    return csv_line([*keys, *Row._fields]) + "".join(lines)


def read_results(path: Path) -> list[LabelledRow]:
    """Read the results of a run, an evaluation or a sweep."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Is the folder a run that has finished?")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        try:
            lines = (cells for cells in reader if any(cell.strip() for cell in cells))
            header = [cell.strip() for cell in next(lines, [])]
            keys, names = header[: -len(Row._fields)], header[-len(Row._fields) :]
            if tuple(name.lower() for name in names) != Row._fields:
                raise ValueError(f"the header must end in {','.join(Row._fields)}, separated by commas")
            return [_parse_row(keys, [cell.strip() for cell in cells]) for cells in lines]
        except (ValueError, csv.Error) as error:
            raise UsageError(f"{path}, line {max(reader.line_num, 1)}: {error}.") from error


def _parse_row(keys: list[str], cells: list[str]) -> LabelledRow:
    if len(cells) != len(keys) + len(Row._fields):
        raise ValueError(f"expected {len(keys) + len(Row._fields)} cells, found {len(cells)}")
    evaluation, predictor, metric, *numbers = cells[len(keys) :]
    x, value, low, high = (float(number) if number else math.nan for number in numbers)
    if numbers[0] and not x.is_integer():  # pandas saves 3 as 3.0.
        raise ValueError(f"x must be a whole number, but is {numbers[0]}")
    row = Row(evaluation, predictor, metric, int(x) if numbers[0] else None, value, low, high)
    return dict(zip(keys, cells, strict=False)), row
