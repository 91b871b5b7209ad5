"""`icl complete`."""

import sys
import warnings
from pathlib import Path

import icl_lightning as icl

from .options import DecimalComma, Header, Labels, numbers


def complete(
    matrix: Path,
    out: Path | None = None,
    intercept: bool | None = None,
    header: Header = None,
    labels: Labels = None,
    decimal_comma: DecimalComma = None,
    skip_rows: list[str] | None = None,
    keep_rows: list[str] | None = None,
    skip_columns: list[str] | None = None,
) -> None:
    """Fill the holes of a table with EAGLE, by least squares on its complete rows, and give each fill's error.

    If a hole stays empty, the others are still filled, and the exit status is 1.

    Args:
        matrix: CSV, TSV or .npy, with empty, NaN or ? cells.
        out: A new file. By default, standard output.
        intercept: Whether to fit a constant. By default, yes.
        skip_rows: Rows that are not data, such as 2,7. They count from 1.
        keep_rows: Rows that are data, however odd they look.
        skip_columns: Columns that are not data.
    """
    layout = icl.tables.Layout(
        header=header,
        labels=labels,
        decimal_comma=decimal_comma,
        skip_rows=numbers("--skip-rows", skip_rows, int),
        keep_rows=numbers("--keep-rows", keep_rows, int),
        skip_columns=numbers("--skip-columns", skip_columns, int),
    )
    # The warnings are printed last, without Python's file and line.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        filled = icl.complete(matrix, out, intercept=intercept, layout=layout)
    if out is None:
        sys.stdout.buffer.writelines(filled.lines())
        sys.stdout.flush()
    print(*filled.summary, *(f"Warning: {warning}" for warning in filled.warnings), sep="\n", file=sys.stderr)
    if filled.left_empty:
        raise icl.RunFailed(f"Holes left empty: {filled.left_empty}. The warnings say why.")
