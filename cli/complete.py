"""`icl complete`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import icl_lightning as icl

from .options import DecimalComma, Header, Labels


def complete(
    matrix: Annotated[Path, typer.Argument(metavar="MATRIX", help="CSV, TSV or .npy, with empty, NaN or ? cells.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file. By default, standard output.")] = None,
    intercept: Annotated[
        bool | None, typer.Option("--intercept/--no-intercept", help="Whether to fit a constant. By default, yes.")
    ] = None,
    header: Header = None,
    labels: Labels = None,
    decimal_comma: DecimalComma = None,
    skip_rows: Annotated[list[str] | None, typer.Option(metavar="N,N", help="Rows that are not data.")] = None,
    keep_rows: Annotated[
        list[str] | None, typer.Option(metavar="N,N", help="Rows that are data, however odd they look.")
    ] = None,
    skip_columns: Annotated[list[str] | None, typer.Option(metavar="N,N", help="Columns that are not data.")] = None,
) -> None:
    """Fill the holes of a table with EAGLE, by least squares on its complete rows, and give each fill's error.

    If a hole stays empty, the others are still filled, and the exit status is 1.
    """
    layout = icl.tables.Layout(
        header=header,
        labels=labels,
        decimal_comma=decimal_comma,
        skip_rows=_numbers("--skip-rows", skip_rows),
        keep_rows=_numbers("--keep-rows", keep_rows),
        skip_columns=_numbers("--skip-columns", skip_columns),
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


def _numbers(flag: str, lists: list[str] | None) -> set[int]:
    try:
        return {int(number) for listed in lists or () for number in listed.split(",")}
    except ValueError:
        raise icl.UsageError(f"{flag} takes numbers that count from 1, such as 2,7, but got {lists}.") from None
