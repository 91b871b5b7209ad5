"""Splitting the text of a table into cells, and what a cell stands for: a number, a hole, or a label."""

import csv
import io
import re
from itertools import islice
from typing import Literal

from icl_lightning.errors import UsageError

MAX_CELLS = 10_000_000
_SEPARATORS = "\t;|, "  # The rarer in labels and numbers, the earlier.
_SAMPLED_LINES = 200
_HOLES = frozenset({"?", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null"})
_DIGITS = r"[.,]?[0-9][0-9.,' ]{0,400}(?:e[-+]?[0-9]+)?"
# Also what a spreadsheet displays for a number, such as ($1,200) or 5%, so that it cannot pass for a label.
_MEANT_AS_NUMBER = re.compile(rf"[-+(]?[$€£¥]? ?-?(?:{_DIGITS}|inf|infinity|∞) ?[%$€£¥]?\)?", re.IGNORECASE | re.ASCII)
# Signs, a number, and a short tail without a year: <5, 2 kg, 30 m2. Dates, times, ranges and #1 do not match.
_QUANTITY = re.compile(rf"([^\w#]{{0,3}})(?>{_DIGITS})((?![-:/]\w|.*\d{{4}}).{{0,30}})", re.IGNORECASE)
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}( \d{3})+([.,]\d+)?")
_DOTTED_DATE = re.compile(r"\d\d?\.\d\d?\.\d{2,4}|\d{4}\.\d\d?\.\d\d?")
_SWAP_MARKS = str.maketrans(".,", ",.")
_PLAIN = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "})


def find_separator(text: str) -> str:
    """The first one that splits most of the lines, outside quotes. A space stands for any run of spaces and tabs."""
    sampled = islice(filter(str.strip, io.StringIO(text, newline=None)), _SAMPLED_LINES)
    lines = ["".join(line.strip(" \n").split('"')[::2]) for line in sampled]  # Without what is in quotes.
    half = len(lines) / 2
    for separator in _SEPARATORS:
        if sum(separator in line for line in lines) > half:
            # A tab may be only one of the gaps between aligned numbers.
            is_aligned = separator == "\t" and sum(any(map(_holds_many, line.split("\t"))) for line in lines) > half
            return " " if is_aligned else separator
    return ","


def _holds_many(cell: str) -> bool:
    """Whether the cell is several numbers, and not one whose thousands a space sets apart."""
    parts = plain(cell).split()
    return len(parts) > 1 and not _SPACED_THOUSANDS.fullmatch(plain(cell)) and "text" not in map(kind, parts)


def split_cells(text: str, separator: str) -> list[list[str]]:
    """A list for each row, empty ones too."""
    if separator == " ":  # Tabs outside quotes count as spaces.
        text = '"'.join(part if place % 2 else part.replace("\t", " ") for place, part in enumerate(text.split('"')))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    rows, size = [], 0
    try:
        for cells in reader:
            rows.append(cells)
            size += len(cells) or 1
            if size > MAX_CELLS:
                raise UsageError(f"it has more than the limit of {MAX_CELLS:,} cells.")
    except csv.Error as error:
        raise UsageError(f"line {reader.line_num} is not CSV ({error}). Is a quote left open?") from error
    return rows


def plain(cell: str) -> str:
    """Without padding and typography."""
    return (cell if cell.isascii() else cell.translate(_PLAIN)).strip()


def kind(cell: str) -> Literal["blank", "hole", "number", "text"]:
    """What the cell is meant to be. Not every number can be read."""
    cell = plain(cell)
    if _MEANT_AS_NUMBER.fullmatch(cell):
        return "text" if _DOTTED_DATE.fullmatch(cell) else "number"
    if cell.lower() in _HOLES:
        return "hole"
    return "text" if cell else "blank"


def unit(cell: str) -> str | None:
    """What stands beside the cell's number, as kg does in 2 kg. None if there is no such pair."""
    match = _QUANTITY.fullmatch(plain(cell))
    return (match[1].strip() + match[2].strip() or None) if match else None


def is_grouped(cell: str) -> bool:
    """Whether commas could be setting the cell's thousands apart, as in 1,234 or 1,234.5."""
    return bool(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", cell))


def value(cell: str, decimal_comma: bool, grouped: bool) -> float:
    """The cell's number, or NaN for a hole. If `grouped`, the other mark may set thousands apart."""
    cell = plain(cell)
    if not cell or cell.lower() in _HOLES:
        return float("nan")
    cell = cell.translate(_SWAP_MARKS) if decimal_comma else cell
    if "_" in cell:  # Python reads 1_000.
        raise ValueError(cell)
    return float(cell.replace(",", "") if grouped and is_grouped(cell) else cell)
