"""`icl complete`: read a user's table, fill its holes with EAGLE, and say how far the fill can be trusted."""

import io
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from icl_lightning import RunFailed, UsageError, blaming, check_range, files, tables
from icl_lightning.families.completion.least_squares import ROUNDING, Fit, deviations, group_rows, regress, student_tail
from icl_lightning.families.completion.odd_rows import CERTAIN, LEVEL, POOR, Summary, coded_rows, doubts, summary_rows

MAX_REACH = 40
"""The limit on `Fit.reach`. A number that is ten times its column's range beyond that range has about 20."""

_SEPARATOR_OF = {".csv": ",", ".tsv": "\t"}
_BINARY_SUFFIXES = (
    ".xlsx .xlsm .xlsb .xls .ods .numbers .docx .pdf .png .parquet .feather .arrow .orc .avro .npz .pt .pth "
    ".safetensors .pkl .pickle .h5 .hdf5 .nc .mat .rds .rda .rdata .dta .sav .sqlite .db "
    ".zip .gz .bz2 .xz .zst .7z"
)
_MOST_LISTED = 20
_FIRST_NUMBER = re.compile(r"\d{1,15}(?:[.,]\d+)?")


@dataclass(frozen=True, kw_only=True)
class Filled:
    """A table with its holes filled.

    Attributes:
        values: The table's numbers (row, column). A hole that the table does not determine is still NaN.
        errors: The standard error of each filled cell's prediction, or infinity with no row to spare. Elsewhere NaN.
        left_empty: How many holes were not filled, outside the rows and columns that were skipped.
        summary: Lines on what was read, used and filled.
        warnings: Why holes stay empty, and the reasons not to trust the fill.
    """

    values: np.ndarray
    errors: np.ndarray
    left_empty: int
    summary: list[str]
    warnings: list[str]
    _table: tables.Table | None = field(repr=False)

    def lines(self, separator: str | None = None) -> Iterator[bytes]:
        """The table as text. A file's known cells keep their text and their place, and by default their separator."""
        if self._table is None:
            lines: Iterable[str] = ((separator or ",").join(map(str, row)) + "\n" for row in self.values)
        else:
            lines = self._table.lines(self.values, separator or self._table.separator)
        return (line.encode(errors="surrogateescape") for line in lines)


def complete(
    matrix: str | os.PathLike[str] | np.ndarray,
    out: str | os.PathLike[str] | None = None,
    *,
    intercept: bool | None = None,
    layout: tables.Layout | None = None,
) -> Filled:
    """Fill each hole with the least-squares prediction from the rest of its row, as fitted on the complete rows.

    Args:
        matrix: A CSV, TSV or .npy file, or an array with NaN for the holes.
        out: A new file to write, in the format of its extension.
        intercept: Whether each fit has a constant term. By default it has. True also gives an empty row the means.
        layout: What to read as data, where the table leaves that open.
    """
    layout = layout or tables.Layout()
    path = Path(matrix) if isinstance(matrix, str | os.PathLike) else None
    if out is not None:
        _check_out(Path(out))
    source = path.suffix.lower() if path else ".npy"
    table = tables.read_table(path, layout) if path and source != ".npy" else None
    # Overflow shows as a hole that stays empty, or as a fill that is too large.
    with blaming(str(path or "matrix")), np.errstate(over="ignore", invalid="ignore"):
        stored = table.values if table else _read_array(path) if path else np.asarray(matrix)
        filled = _Filling(stored, table, layout, intercept).fill()
    if out is not None:
        target = Path(out).suffix.lower()
        if target == ".npy":
            np.save(content := io.BytesIO(), filled.values)
            files.write_atomically(Path(out), [content.getvalue()])
        else:
            files.write_atomically(Path(out), filled.lines(None if target == source else _SEPARATOR_OF.get(target)))
    for warning in filled.warnings:
        warnings.warn(warning, stacklevel=2)
    return filled


def _check_out(out: Path) -> None:
    files.require_new(out)
    if out.suffix.lower() in _BINARY_SUFFIXES.split():
        raise UsageError(f"--out cannot write the {out.suffix} format. End the name in .csv, .tsv or .npy.")


def _read_array(path: Path) -> np.ndarray:
    if path.is_file() and not path.stat().st_size:
        raise UsageError("it is empty.")
    try:
        return np.lib.format.open_memmap(path, mode="r")  # It never unpickles, and reads nothing yet.
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError("it is not a whole .npy file of numbers, as numpy.save writes.") from error


def _check_array(array: np.ndarray, layout: tables.Layout) -> None:
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not array.size:
        raise UsageError(f"it must be a matrix of real numbers, but has shape {array.shape} and type {array.dtype}.")
    if array.size > tables.MAX_CELLS:
        raise UsageError(f"it has {array.size:,} cells, more than the limit of {tables.MAX_CELLS:,}.")
    if layout.header or layout.labels or layout.decimal_comma:
        raise UsageError("--header, --labels and --decimal-comma are for text. Give --skip-rows or --skip-columns.")


class _Filling:
    """The stages of one fill. `rows` and `columns` are the numbers, from 1, that those of `matrix` have in the file."""

    def __init__(
        self, stored: np.ndarray, table: tables.Table | None, layout: tables.Layout, intercept: bool | None
    ) -> None:
        self.stored, self.table, self.layout = stored, table, layout
        self.intercept, self.fills_empty_rows = intercept is not False, intercept is True
        if table is None:
            _check_array(stored, layout)
        height, width = (len(table.cells), max(map(len, table.cells))) if table else stored.shape
        for flag, size in (("skip_rows", height), ("keep_rows", height), ("skip_columns", width)):
            for number in getattr(layout, flag):
                check_range(f"--{flag.replace('_', '-')}", number, 1, size)
        rows, columns = (
            np.add(indices, 1) for indices in ((table.rows, table.columns) if table else map(range, stored.shape))
        )
        used_rows, used_columns = ~np.isin(rows, [*layout.skip_rows]), ~np.isin(columns, [*layout.skip_columns])
        self.used, self.rows, self.columns = np.ix_(used_rows, used_columns), rows[used_rows], columns[used_columns]
        self.matrix = stored[self.used].astype(np.float64, copy=False)
        if not self.matrix.size:
            raise UsageError("every row or column is skipped.")
        for row, column in np.argwhere(abs(self.matrix) > 1e300)[:1]:
            raise UsageError(f"row {self.rows[row]}, column {self.columns[column]} is infinite, or over 1e300.")
        self.holes, self.kept = np.isnan(self.matrix), np.isin(self.rows, [*layout.keep_rows])
        headless = table is not None and table.header is None
        self.may_have_header = headless and layout.header is None
        self.kept[0] |= headless and layout.header is False
        self.unused_rows = dict.fromkeys(layout.skip_rows, "skipped")
        self.unused_rows |= {row + 1: "a total" for row in (table.totals if table else ())}
        self.warnings: list[str] = []

    def fill(self) -> Filled:
        values, errors, done = np.array(self.stored), np.full(self.stored.shape, np.nan), ["No cell is missing."]
        if self.holes.any():
            coded = coded_rows(self.matrix) & ~self.kept
            if coded.any():
                self.unused_rows |= dict.fromkeys(self.rows[coded], "a code")
                self.warnings.append(
                    f"A number such as -999 seems to stand for a missing value in {self._name_rows(coded)}, so it was "
                    "neither fitted nor filled. Empty that cell, or give --keep-rows."
                )
            fitted, suspects = self._rows_to_fit()
            wanted = self.holes.any(axis=1) & ~coded & (~self.holes.all(axis=1) | self.fills_empty_rows)
            if wanted.any():
                self._check_rows(np.flatnonzero(fitted | wanted), suspects)
                self._check_columns(fitted, wanted)
            fit = regress(self.matrix[fitted], self.matrix, self.intercept, by_eagle=True)
            fit = fit._replace(values=self._tidy(fit.values))
            is_filled = self._judge(fit, deviations(self.matrix[fitted]), coded)
            if not (abs(fit.values[is_filled]) <= np.finfo(values.dtype).max).all():
                raise RunFailed(f"The missing values are too large for {values.dtype}. Nothing was written.")
            for whole, cells in ((values, fit.values), (errors, np.nan_to_num(fit.errors, nan=np.inf))):
                part = whole[self.used]
                part[self.holes] = np.where(is_filled, cells, np.nan)
                whole[self.used] = part
            done = self._describe_fills(fit, is_filled, fitted.sum())
        return Filled(
            values=values,
            errors=errors,
            left_empty=int(np.isnan(values[self.used]).sum()),
            summary=[*self._describe_reading(), *done],
            warnings=self.warnings,
            _table=self.table,
        )

    def _rows_to_fit(self) -> tuple[np.ndarray, dict[int, Summary]]:
        """Which rows are complete and no sum or mean, and those among them that may be one after all."""
        if (empty := self.holes.all(axis=0)).any():
            column = self.columns[empty.argmax()]
            raise UsageError(f"column {column} has no known number to fill it from. Give --skip-columns {column}.")
        if self.may_have_header and self.holes[0, 0] and self.holes[0].sum() == 1 and len(group_rows(self.holes)) > 1:
            raise UsageError(
                f"row {self.rows[0]} could be a header with an empty corner, or data with a hole. "
                "Give --header or --no-header."
            )
        summaries = {row: summary for row, summary in summary_rows(self.matrix).items() if not self.kept[row]}
        self.unused_rows |= {
            self.rows[row]: f"a {name}" for row, (chance, name) in summaries.items() if chance < CERTAIN
        }
        if not (fitted := ~self.holes.any(axis=1) & ~np.isin(self.rows, [*self.unused_rows])).any():
            raise UsageError(
                "the fit needs complete rows of data, and there is none. Leave out columns with many holes, as in "
                f"--skip-columns {self.columns[self.holes.sum(axis=0).argmax()]}."
            )
        return fitted, {row: summary for row, summary in sorted(summaries.items()) if fitted[row]}

    def _check_rows(self, rows: np.ndarray, suspects: dict[int, Summary]) -> None:
        """Refuse, or warn of, those of the rows that may not be data."""
        may_have_header = self.may_have_header and rows[0] == 0
        suspects = {int(rows.searchsorted(row)): summary for row, summary in suspects.items()}
        for doubt in doubts(self.matrix[rows], suspects, self.intercept, may_have_header):
            if not (numbers := ",".join(str(self.rows[row]) for row in rows[doubt.rows] if not self.kept[row])):
                continue
            leave_out, keep = f"--skip-rows {numbers}", f"--keep-rows {numbers}"
            if may_have_header and numbers == str(self.rows[0]):
                leave_out, keep = "--header", "--no-header"
            if doubt.is_refused:
                raise UsageError(f"row {numbers} may not be data: {doubt.reason}. Give {leave_out} or {keep}.")
            self.warnings.append(f"Row {numbers} is an outlier: {doubt.reason}. To leave it out, give {leave_out}.")

    def _check_columns(self, fitted: np.ndarray, wanted: np.ndarray) -> None:
        """Partial F-tests, on the commonest pattern: of the numbers in a column of text, and of a count of the rows."""
        complete, row = self.matrix[fitted], self.matrix[group_rows(self.holes & wanted[:, None])[0][:1]]

        def helps(column: np.ndarray, first: int, least: float) -> bool:
            without = regress(complete[:, first:], row[:, first:], self.intercept)
            wider = regress(np.c_[column, complete[:, first:]], np.c_[0, row[:, first:]], self.intercept)
            ratio = without.noise / (wider.noise + ROUNDING * abs(complete).max(axis=0)[np.isnan(row[0])] + 1e-300)
            t = np.sqrt(np.maximum(ratio**2 * without.freedom - wider.freedom, 0))
            return bool(((ratio > least) & (student_tail(t, wider.freedom) < LEVEL)).any())

        for column in self.table.text_columns[:_MOST_LISTED] if self.table else ():
            found = [_FIRST_NUMBER.search(self.table.cells[row - 1][column]) for row in self.rows[fitted] if self.table]
            if all(found) and helps(np.array([float(match[0].replace(",", ".")) for match in found if match]), 0, 10):
                raise UsageError(
                    f"{self._name([column + 1])} is text, but the numbers in it would cut the error tenfold. "
                    f"Save plain numbers, or give --skip-columns {column + 1}."
                )
        counts = self.matrix[~np.isin(self.rows, [*self.unused_rows]), 0]
        is_count = not self.holes[:, 0].any() and (np.diff(counts) == 1).all() and self.layout.labels is None
        if is_count and len(self.columns) > 2 and not helps(complete[:, 0], 1, 1):
            self.warnings.append(
                f"The fit used {self._name(self.columns[:1])}, which counts the rows and helps little. "
                f"If it is not data, give --skip-columns {self.columns[0]}."
            )

    def _judge(self, fit: Fit, spread: np.ndarray, coded: np.ndarray) -> np.ndarray:
        """Which holes the table determines. A warning says why each of the others stays empty."""
        rows, columns = self.holes.nonzero()
        totals = np.isin(self.rows, [row for row, what in self.unused_rows.items() if what in ("a sum", "a total")])
        is_exact = fit.errors <= 1e-6 * np.maximum(abs(fit.values), spread[columns])
        is_outside = fit.leverage == np.inf
        causes = {
            "it has no known number. With --intercept it gets the means": (
                np.all(self.holes, axis=1)[rows] & (not self.fills_empty_rows)
            ),
            "it is a total, and the fit's constant term is that of one row. If it is data, give --keep-rows": (
                totals[rows] & (fit.has_constant > 0)
            ),
            "there are too few complete rows to determine it. Leave out columns with --skip-columns"
            f"{', or the constant term with --no-intercept' * self.intercept}": is_outside & (fit.freedom == 0),
            "it is not in the span of the complete rows, so other numbers would fit them equally well. Add complete "
            "rows like it, or give --skip-columns for a column that repeats others or never varies": is_outside,
            f"by its leverage, it lies over {MAX_REACH} times as far out as any complete row. Look for an identifier "
            "or a slip in it, and give --skip-columns, or --keep-rows to fill it anyway": (
                (fit.reach > MAX_REACH) & ~is_exact & ~self.kept[rows]
            ),
        }
        is_filled = ~coded[rows]
        for cause, applies in causes.items():
            if (is_filled & applies).any():
                self.warnings.append(f"Not filled: {self._name_rows(rows[is_filled & applies])}: {cause}.")
            is_filled &= ~applies
        if (unchecked := is_filled & (fit.freedom == 0)).any():
            self.warnings.append(
                f"The fill of {self._name_rows(rows[unchecked])} cannot be checked: its fit needs all complete rows."
            )
        if (poor := is_filled & (fit.noise > POOR * spread[columns]) & ~is_exact).any():
            self.warnings.append(
                f"The fit is poor for {poor.sum()} of the {is_filled.sum()} filled cells: its error is over half the "
                f"standard deviation of {self._name(np.unique(self.columns[columns[poor]]))}."
            )
        return is_filled

    def _tidy(self, fills: np.ndarray) -> np.ndarray:
        """A fill within rounding error of a short decimal becomes that decimal, so that 0 is not -2e-16."""
        size = np.maximum(np.nanmax(abs(self.matrix), axis=0)[self.holes.nonzero()[1]], abs(fills))
        short = fills.round(6) + 0.0
        return np.where(abs(fills - short) < 1e-12 * size, short, fills)

    def _describe_reading(self) -> list[str]:
        unused = [index + 1 for index in self.table.unused_columns] if self.table else sorted(self.layout.skip_columns)
        parts = [self._name(unused)] if unused else []
        parts += [f"row {row} ({reason})" for row, reason in sorted(self.unused_rows.items())]
        return [
            f"Read {len(self.rows)} x {len(self.columns)} numbers, from row {self.rows[0]} on.",
            f"Used: {self._name(self.columns)}." + (f" Not used: {_listed(parts, '; ')}." if parts else ""),
        ]

    def _describe_fills(self, fit: Fit, is_filled: np.ndarray, complete_rows: int) -> list[str]:
        rows, columns = self.holes.nonzero()
        lines = [f"Filled {is_filled.sum()} of {len(rows)} holes, from {complete_rows} complete rows."]
        if is_filled.sum() > _MOST_LISTED:
            lines += [f"The {_MOST_LISTED} with the most leverage:"]
        order = np.argsort(-fit.leverage, kind="stable")
        for hole in sorted(order[is_filled[order]][:_MOST_LISTED]):
            error = f"standard error {fit.errors[hole]:.3g} (df = {fit.freedom[hole]:.0f})"
            if not fit.errors[hole] > ROUNDING * np.nanmax(abs(self.matrix[:, columns[hole]])):
                error = "from an exact fit" if fit.freedom[hole] else "error unknown"
            place = f"Row {self.rows[rows[hole]]}, {self._name([self.columns[columns[hole]]])}"
            lines += [f"{place}: {fit.values[hole]:.6g}, {error}."]
        return lines

    def _name_rows(self, which: np.ndarray) -> str:
        numbers = np.unique(self.rows[which])
        return f"row{'s' * (len(numbers) > 1)} {_listed([*map(str, numbers)])}"

    def _name(self, columns: Collection[int]) -> str:
        """Columns by number and name. As a `repr`, a name sends no control characters to the terminal."""
        names = self.table.names if self.table else {}
        parts = [f"{at} {names[at - 1][:40]!r}" if names.get(at - 1) else str(at) for at in columns]
        return f"column{'s' * (len(parts) > 1)} {_listed(parts)}"


def _listed(parts: Sequence[str], separator: str = ", ") -> str:
    more = len(parts) - _MOST_LISTED
    return separator.join(parts[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
