"""Finding the numbers in a CSV or TSV file, among titles, a header, row labels and empty rows."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product, takewhile
from pathlib import Path

import numpy as np

from icl_lightning.errors import UsageError, blaming, check_range
from icl_lightning.files import BOM, read_text
from icl_lightning.tables.cells import find_separator, is_grouped, kind, plain, split_cells, unit, value

Indices = list[int]

MAX_FILE_BYTES = 256 * 2**20
_INDEX_NAME = re.compile(r"|#|id|index|row([ ._]?(names?|id))?|unnamed: 0", re.IGNORECASE)
_TOTAL = re.compile(r"\s*((sub|grand\s)?totals?|sum):*\s*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the user says of a table. Whatever is None is read from the table itself.

    Attributes:
        header: Whether a row names the columns.
        labels: How many columns on the left label the rows.
        decimal_comma: Whether 2,5 is two and a half.
        skip_rows: Rows that are not data. Like all rows and columns here, they count from 1 in the file.
        keep_rows: Rows that are data, though they look like a total.
        skip_columns: Columns that are not data.
    """

    header: bool | None = None
    labels: int | None = None
    decimal_comma: bool | None = None
    skip_rows: Collection[int] = ()
    keep_rows: Collection[int] = ()
    skip_columns: Collection[int] = ()


class Table:
    """A text file's cells. Rows and columns count from 0.

    Attributes:
        values: The numbers (row, column), with NaN for the holes.
        rows: Where the file has each row of `values`.
        columns: Where it has each column.
        header: The row that names the columns, if one does.
        names: The header's cell over each column.
        totals: The rows that their label calls a total. Only those with a hole are among `rows`.
        unused_columns: The columns of labels, of text, and those that the layout skips.
        text_columns: Those of them that were left out only because they hold text.
    """

    def __init__(self, text: str, layout: Layout) -> None:
        self.bom = BOM if text.startswith(BOM) else ""
        self.newline = "\r\n" if "\r\n" in text else "\n"
        text = text.removeprefix(BOM)
        self.separator = find_separator(text)
        self.cells = split_cells(text, self.separator)

        self.rows, self.header = self._find_rows(layout)
        self.names, used = self._name_columns()
        self.columns, self.text_columns = self._find_numbers(used, layout)
        self.unused_columns = sorted({*used} - {*self.columns})
        self.totals = [row for row in self.rows if self._is_total(row) and row + 1 not in layout.keep_rows]
        # A total over a column with holes would spoil the fit. One that has a hole itself may be filled.
        whole = {row for row in self.totals if set(map(kind, self._data(row))) == {"number"}}
        self.rows = sorted({*self.rows} - whole)
        if not self.rows:
            raise UsageError("it holds nothing but totals.")
        if layout.header is None and self.header is None:
            self._refuse_doubtful_header()

        is_told = layout.decimal_comma is not None
        self.decimal_comma = bool(layout.decimal_comma) if is_told else self._has_decimal_comma()
        numbers = (self._number(*place, is_told) for place in product(self.rows, self.columns))
        self.values = np.fromiter(numbers, float).reshape(len(self.rows), -1)

    def lines(self, filled: np.ndarray, separator: str) -> Iterator[str]:
        """The file again, with the holes taken from `filled`. Every other cell keeps its text."""
        for row, column in np.argwhere(np.isnan(self.values) & ~np.isnan(filled)):
            text = f"{filled[row, column]:.14g}"  # Further digits are rounding noise.
            self.cells[self.rows[row]][self.columns[column]] = text.replace(".", ",") if self.decimal_comma else text
        yield self.bom
        for cells in self.cells:
            line = io.StringIO()
            csv.writer(line, delimiter=separator).writerow(cells)
            yield line.getvalue().removesuffix("\r\n") + self.newline

    def _data(self, row: int) -> list[str]:
        """A row's cells in the columns of numbers."""
        return [plain(self.cells[row][column]) for column in self.columns]

    def _is_total(self, row: int) -> bool:
        labels = self.cells[row][: self.columns[0]]
        return any(map(_TOTAL.fullmatch, labels))

    def _find_rows(self, layout: Layout) -> tuple[Indices, int | None]:
        """The rows of data, and the one that names the columns."""
        skipped = set(layout.skip_rows)
        used = [row for row, cells in enumerate(self.cells) if row + 1 not in skipped and any(map(plain, cells))]
        above = len(list(takewhile(lambda row: not _holds_data(self.cells[row]), used)))
        if above == len(used):
            raise UsageError("it holds no numbers." if used else "it is empty.")
        while self._is_footnote(used):
            used.pop()
        # Above the data, a single cell is a title.
        names = [row for row in used[:above] if len(list(filter(plain, self.cells[row]))) > 1]
        if layout.header is False:
            return used[used.index(names[0]) if names else above :], None
        if not names and (layout.header or self._has_empty_corner(used[above:])):
            names, above = [used[above]], above + 1
        if above == len(used):
            raise UsageError("it holds no numbers under its header.")
        return used[above:], names[-1] if names else None

    def _is_footnote(self, used: Indices) -> bool:
        """Whether the last row is one cell of text, which is set apart or is not padded like the row above."""
        last = self.cells[used[-1]]
        alone = [kind(cell) for cell in last if plain(cell)] == ["text"]
        return alone and (len(last) == 1 or used[-2] < used[-1] - 1)

    def _has_empty_corner(self, rows: Indices) -> bool:
        """Whether an empty first cell is the corner between labels and a header of numbers."""
        corner, *top = map(plain, self.cells[rows[0]])
        side = {kind(self.cells[row][0]) for row in rows[1:]}
        if corner or not {*map(kind, top), *side} <= {"number", "text"}:
            return False
        return "text" in side or top == list(map(str, range(len(top))))  # pandas numbers its columns.

    def _name_columns(self) -> tuple[dict[int, str], Indices]:
        """The header's cell over each column, and the columns that have a name or any content."""
        header = [] if self.header is None else self.cells[self.header]
        used = sorted({column for row in self.rows for column, cell in enumerate(self.cells[row]) if plain(cell)})
        widths = {row + 1: len(self.cells[row]) for row in self.rows}
        for short, width in widths.items():
            if width <= used[-1]:
                whole = next(row for row in widths if widths[row] > used[-1])
                raise UsageError(
                    f"row {short} has {width} cells, but row {whole} has {widths[whole]}. "
                    "A hole needs its separator too, or NaN."
                )
        width = min(widths.values())
        if header[:1] == ["#"] and len(header) > width:  # numpy.savetxt writes the names as a comment.
            header = header[1:]
        if len(header) == used[-1] > 0:  # R gives the labels no header cell.
            header = ["", *header]
        names = dict(enumerate(map(plain, header)))
        return names, sorted({*used, *(column for column, name in names.items() if name and column < width)})

    def _find_numbers(self, used: Indices, layout: Layout) -> tuple[Indices, Indices]:
        """The columns of numbers, and those of text: mostly text on the left, and only text elsewhere."""
        check_range("--labels", layout.labels or 0, 0)
        numeric: Indices = []
        text = []
        for place, column in list(enumerate(used))[layout.labels :]:
            on_the_left = layout.labels is None and not numeric
            is_index = on_the_left and place == 0 and _INDEX_NAME.fullmatch(self.names.get(column, "unnamed"))
            if column + 1 in layout.skip_columns or is_index:
                continue
            cells = [self.cells[row][column] for row in self.rows]
            kinds = Counter(map(kind, cells))
            # Among numbers, one repeated text, such as a dash, stands for something: it is no label.
            varied = on_the_left and sum(kind(cell) == "text" for cell in set(cells)) > 1
            if kinds["text"] > kinds["number"] and (varied or not kinds["number"]):
                flag = f"--skip-columns {column + 1}" if numeric else f"--labels {place + 1}"
                self._refuse_units(column, kinds["text"], place == 0, flag)
                text.append(column)
            else:
                numeric.append(column)
        if not numeric:
            raise UsageError("no column holds numbers. Separate them by commas, semicolons or tabs.")
        return numeric, text

    def _refuse_units(self, column: int, texts: int, is_first: bool, flag: str) -> None:
        """Numbers with units are not labels: to drop them would change every result."""
        units = {row: found for row in self.rows if (found := unit(self.cells[row][column]))}
        distinct = set(units.values())
        # Names such as 1st, 2nd, 3rd, and addresses, go on in more ways than measurements do.
        like_units = len(distinct) <= 2 or not (is_first or re.search(r"[ \d]", "".join(distinct)))
        # Classes such as <3 cm and >3 cm repeat, and each has a text of its own.
        like_classes = len({self.cells[row][column] for row in units}) == len(distinct) < len(units)
        if 2 * len(units) > texts and like_units and not like_classes:
            raise UsageError(
                f"{self._describe(min(units), column)} is a number with a unit. Save plain numbers, or "
                f"give {flag} if this column is not data."
            )

    def _refuse_doubtful_header(self) -> None:
        """Years, or 0, 1, 2 above fractions, may name the columns. Read as data, they would spoil every result."""
        first = self._data(self.rows[0])
        if len(first) < 2 or not all(cell.isdecimal() and len(cell) <= 4 for cell in first):
            return
        numbers = list(map(int, first))
        steps = {after - before for before, after in pairwise(numbers)}
        years = (min(steps) > 0 or max(steps) < 0) and min(numbers) >= 1900 and max(numbers) <= 2100
        counts = steps == {1} and len(numbers) > 2
        fractions = (re.search("[.,]", cell) for row in self.rows for cell in self._data(row))
        if years or (counts and any(fractions)):
            raise UsageError(
                f"row {self.rows[0] + 1} ({', '.join(first[:3])}, ...) could be a header or data. "
                "Give --header or --no-header."
            )

    def _has_decimal_comma(self) -> bool:
        """Whether the first number that can be read only one way has a comma."""
        doubtful = None
        for row, column in product(self.rows, self.columns):
            cell = self.cells[row][column]
            if cell.count(",") + cell.count(".") == 1 and kind(cell) == "number":
                # Those who group thousands with a point do not separate cells with commas.
                if not is_grouped(plain(cell if self.separator == "," else cell.replace(".", ","))):
                    return "," in cell
                doubtful = doubtful or self._describe(row, column)
        if doubtful:
            raise UsageError(f"{doubtful} could have decimals or thousands. Give --decimal-comma or --decimal-point.")
        return False

    def _number(self, row: int, column: int, grouped: bool) -> float:
        cell = self.cells[row][column]
        try:
            number = value(cell, self.decimal_comma, grouped)
        except ValueError:
            if kind(cell) == "number":
                mark = "comma" if self.decimal_comma else "point"
                advice = f"Save plain numbers, with a decimal {mark} and no thousands separators or units."
            elif row == self.rows[0] and self.header is None:
                advice = "If this row names the columns, give --header."
            else:
                advice = (
                    f"A hole is an empty cell, NaN or ?. To leave the column out, give --skip-columns {column + 1}."
                )
            raise UsageError(f"{self._describe(row, column)} is not a number. {advice}") from None
        if math.isinf(number):
            raise UsageError(f"{self._describe(row, column)} is infinite.")
        return number

    def _describe(self, row: int, column: int) -> str:
        return f"row {row + 1}, column {column + 1}: {self.cells[row][column][:40]!r}"


def read_table(path: Path, layout: Layout) -> Table:
    text = read_text(path, MAX_FILE_BYTES)
    with blaming(str(path)):
        return Table(text, layout)


def read_numbers(path: Path, layout: Layout) -> np.ndarray:
    """The values of a table that has no holes."""
    table = read_table(path, layout)
    for row, column in np.argwhere(np.isnan(table.values)):
        raise UsageError(f"{path}: row {table.rows[row] + 1}, column {table.columns[column] + 1} has no number.")
    return table.values


def _holds_data(cells: Sequence[str]) -> bool:
    kinds = set(map(kind, cells))
    return "number" in kinds or "text" not in kinds
