"""The file `results.csv`, and what an analysis reports. Nothing here imports pandas."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from icl_lightning.core.rows import Row, Rows
from icl_lightning.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_FILE_BYTES = 2**30


class TextTable(NamedTuple):
    """A table for the terminal."""

    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    title: str = ""


@dataclass
class Report:
    """What an analysis found. With neither rows nor figures, it is printed and not recorded.

    Attributes:
        rows: The rows of `results.csv`.
        axis: What their `x` counts. By default, the task's axis.
        figures: Figures by their file names. By default, the usual ones of the rows.
        printed: What the command prints: text and tables in order, then rows as the usual tables. By default, the rows.
        recipe: The recipe to record, if the rows are about another than the run's.
        path: The folder that holds all this. `analyze` fills it in.
    """

    rows: Sequence[Row] = ()
    _: KW_ONLY
    axis: str | None = None
    figures: "Mapping[str, Figure] | None" = None
    printed: Sequence[str | TextTable | Row] | None = None
    recipe: dict[str, Any] | None = None
    path: Path | None = None

    def __post_init__(self) -> None:
        self.rows = Rows(map(_plain, self.rows))

    def table(self) -> "pd.DataFrame":
        """The rows as a pandas table, with a column for each coordinate."""
        return Rows(self.rows).table()


def _plain(row: object) -> Row:
    """The row with Python's numbers in place of any tensors."""
    if not isinstance(row, Row):
        raise UsageError(f"An analysis must return a Report or a list of Row, but gave {row!r:.80}.")
    try:
        x = None if row.x is None else int(row.x)
        if x == row.x:
            return row._replace(x=x, value=float(row.value), low=float(row.low), high=float(row.high))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise UsageError(f"A row needs a whole number or None as x, and one number as its value: {row}.")


def csv_line(cells: Iterable[object]) -> str:
    """One line of CSV, in which a spreadsheet will not take any text for a formula."""
    line = io.StringIO()
    csv.writer(line).writerow(map(_as_text, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(cell)
        except ValueError:
            return f"'{cell}"
    return cell


def format_results(rows: Sequence[Row]) -> str:
    """The file's text, with a column for each coordinate before the usual seven."""
    keys = {key: None for row in rows for key in row.coordinates}
    lines = (csv_line([*map(row.coordinates.get, keys), *row]) for row in rows)
    return csv_line([*keys, *Row._fields]) + "".join(lines)


def read_results(path: Path) -> list[Row]:
    """Read the results of a run, an evaluation or a sweep. pandas would not name the line of a number that is wrong."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Is the folder a run that has finished?")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        try:
            lines = filter(any, ([cell.strip() for cell in cells] for cells in reader))
            header = next(lines, [])
            if tuple(map(str.lower, header[-7:])) != Row._fields:
                raise ValueError(f"the header must end in {','.join(Row._fields)}, separated by commas")
            return [_parse_row(header, cells) for cells in lines]
        except (ValueError, csv.Error) as error:
            raise UsageError(f"{path}, line {max(reader.line_num, 1)}: {error}.") from error


def _parse_row(header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise ValueError(f"expected {len(header)} cells, found {len(cells)}")
    *coordinates, evaluation, predictor, metric, x, value, low, high = cells
    if x and not float(x).is_integer():  # pandas saves 3 as 3.0.
        raise ValueError(f"x must be a whole number, but is {x}")
    numbers = (float(number or "nan") for number in (value, low, high))
    row = Row(evaluation, predictor, metric, int(float(x)) if x else None, *numbers)
    row.coordinates = dict(zip(header, coordinates, strict=False))
    return row
