"""Finding the rows of a table that are not data, from their numbers alone, so that the rules work in any language.

A suspect row is left out and predicted from the others, as in the deletion diagnostics of regression. It is an outlier
if its externally studentized residual passes the Bonferroni bound. It is influential if leaving it out moves a fill by
more than that fill's standard error.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from icl_lightning.families.completion.least_squares import ROUNDING, deviations, group_rows, regress, student_tail

LEVEL = 0.01
"""The significance level of the tests."""

POOR = 0.5
"""A miss or an error is large if it passes this share of its column's standard deviation."""

CERTAIN = 1e-3
"""A row is a sum or a mean beyond doubt if the chance of a coincidence is under this."""

_MISSING_CODES = (-99, -999, -9999, -99999, -999.9, -999.25, 999, 9999, 99999, 999.9)
_MOST_SUMMARIES = 8  # At each end of the table.
_ROWS, _COLUMNS, _PATTERNS = 2000, 50, 8  # The checks look at so many, so that a large table costs little more.


class Summary(NamedTuple):
    """The chance that a row of data would match as closely, and what it matches: "sum", "mean" or nothing."""

    chance: float = np.inf
    name: str = ""


class Doubt(NamedTuple):
    """Rows that may not be data. Unless they are refused, they are fitted with a warning."""

    rows: list[int]
    reason: str
    is_refused: bool = True


def coded_rows(matrix: np.ndarray) -> np.ndarray:
    """Whether each row has a usual code for a missing value, ten times as far to its side of zero as the rest."""
    is_code = np.isin(matrix, _MISSING_CODES)
    others = np.where(is_code, 0, np.nan_to_num(matrix))
    return (is_code & ((matrix < 10 * others.min(axis=0)) | (matrix > 10 * others.max(axis=0)))).any(axis=1)


def summary_rows(matrix: np.ndarray) -> dict[int, Summary]:
    """The subtotals, and the sums and means at either end. Rows that those leave out have no name."""
    found: dict[int, Summary] = {}
    for search in (_subtotals, _last_summaries):
        for direction, first in ((1, 0), (-1, 0), (1, 1), (-1, 1)):  # A header or a grand total may come first.
            rows = np.delete(np.arange(len(matrix)), [row for row in found if found[row].chance < CERTAIN])
            rows = rows[::direction][first:]
            summaries = {int(rows[place]): summary for place, summary in search(matrix[rows, :_COLUMNS]).items()}
            if not first or all(summary.chance < CERTAIN / 10 for summary in summaries.values()):
                found |= {row: min(summary, found.get(row, summary)) for row, summary in summaries.items()}
    return found


def _subtotals(matrix: np.ndarray) -> dict[int, Summary]:
    """The rows that each add up the group above them. Their chances multiply."""
    found: list[int] = []
    chance, start, total = 1.0, 0, np.zeros(len(matrix.T))
    for place, row in enumerate(np.nan_to_num(matrix)):
        if place - start > _ROWS:
            break
        is_near = 2 * (abs(row - total) < 2e-3 * abs(total)).sum() > np.count_nonzero(total)
        # A group of one row looks like a repeated row, so it counts only after a larger group.
        if is_near and place - start >= (1 if found else 2):
            (match,) = _matches(matrix[start:place], matrix[[place]])
            if match.name:
                found, chance, start, total = [*found, place], chance * match.chance, place + 1, 0 * total
                continue
        total = total + row
    # A single sum near the end is judged together with the rows below it, as a mean often follows.
    is_alone = len(found) == 1 and len(matrix) - start <= _MOST_SUMMARIES and chance < CERTAIN
    return (_last_summaries(matrix) if is_alone else {}) or dict.fromkeys(found, Summary(chance, "sum"))


def _last_summaries(matrix: np.ndarray) -> dict[int, Summary]:
    """The last few rows, if one of them is the sum or the mean of all the rows above those."""
    found: dict[int, Summary] = {}
    for count in range(1, min(_MOST_SUMMARIES, len(matrix) - 2) + 1):
        end = len(matrix) - count
        matches = dict(enumerate(_matches(matrix[:end], matrix[end:]), end))
        if (chance := min(matches.values()).chance * count**2) < CERTAIN:  # Bonferroni's bound over the rows tried.
            return {row: Summary(chance, match.name) if match.name else match for row, match in matches.items()}
        if count == 1 and matches[end].name:
            found = matches
    return found


def _matches(body: np.ndarray, rows: np.ndarray) -> Iterator[Summary]:
    """Each row against the body, in the columns where both have numbers."""
    counts, total = (~np.isnan(body)).sum(axis=0), np.nansum(body, axis=0)
    for row, known in zip(rows, ~np.isnan(rows) & (counts > 0), strict=True):
        yield _match(row[known], total[known], counts[known], counts[known] < len(body), body[:_ROWS, known])


def _match(row: np.ndarray, total: np.ndarray, counts: np.ndarray, holed: np.ndarray, sample: np.ndarray) -> Summary:
    """Whether the row equals the sum or the mean up to rounding: in all columns, or in too many for chance."""
    best = Summary()
    for name, statistic in (("sum", total), ("mean", total / counts)):
        if (abs(row - statistic) <= 0.5 + 2e-3 * abs(row)).sum() < max(len(row) / 2, 2):  # Most rows end here.
            continue
        # The row is rounded, and so are the numbers that it was computed from.
        digit, sample = _last_digit(row), np.where(np.isnan(sample), total / counts, sample)
        slack = digit / 2 + np.minimum(_last_digit(sample).min(axis=0) * counts**0.5 / 2, 2e-3 * abs(row))
        equal, others_equal = abs(row - statistic) <= slack, abs(sample - statistic) <= slack
        if name == "mean" and others_equal[:, equal].all(axis=1).sum() > 2:
            continue  # Rows of data are often equal to this one.
        # The chance in a column is the width of the match over the width of the data.
        width = np.maximum(2 * slack, _common_step(np.vstack([sample, row])))
        by_chance = np.maximum(width / (np.ptp(np.vstack([sample, row]), axis=0) + width), others_equal.mean(axis=0))
        # A row of totals may hold a rate too, or count the missing numbers, so a column may differ.
        chance = np.where(equal, by_chance, np.where(holed, 1, 5)).prod()
        if equal.all() or chance < LEVEL:
            best = min(best, Summary(chance, name))
    return best


def doubts(matrix: np.ndarray, suspects: dict[int, Summary], intercept: bool, may_have_header: bool) -> Iterator[Doubt]:
    """Try a possible header, the `suspects` that may be sums or means, both ends, and the worst fitted row."""
    holes, last = np.isnan(matrix), len(matrix) - 1
    complete, groups = np.flatnonzero(~holes.any(axis=1)), group_rows(holes)[:_PATTERNS]
    patterns, wanted = holes[[rows[0] for rows in groups]], matrix[np.concatenate([rows[:_ROWS] for rows in groups])]
    fills = regress(matrix[complete], wanted, intercept)
    intercept = bool(fills.has_constant.any())  # Without a constant that comes out as zero, one more row is to spare.
    columns, rounding = patterns.nonzero()[1], ROUNDING * abs(matrix[complete]).max(axis=0) + 1e-300
    worst = int(complete[_worst_fitted(matrix[complete], patterns[0], intercept)])

    for rows in map(list, dict.fromkeys([(0,), tuple(suspects), (last,), (0, last), (worst,)])):
        others = matrix[np.setdiff1d(complete, rows)]
        if not (rows and len(others)) or holes[rows].any():
            continue
        given = matrix[rows][:, columns]  # These are hidden in turn, as each pattern would hide them.
        hidden = np.where(patterns, np.nan, matrix[rows, None]).reshape(-1, len(matrix.T))
        fit = regress(others, np.vstack([hidden, wanted]), intercept)
        expected, errors, noise, freedom, leverage = (field[: given.size].reshape(given.shape) for field in fit[:5])
        miss, spread = np.where(leverage < np.inf, abs(given - expected), np.inf), deviations(others)[columns]
        if (miss <= rounding[columns]).all():
            continue  # A row that the others predict exactly changes no fill.
        chance = np.nan_to_num(student_tail(miss / (errors + rounding[columns]), freedom), nan=1)
        is_outlier = (chance * len(complete) * len(columns) < LEVEL) & (spread > 0)
        is_large = miss > np.maximum(POOR * spread, 3 * _last_digit(others[:_ROWS, columns]).min(axis=0))
        shift = abs(fit.values[given.size :] - fills.values) - rounding[np.isnan(wanted).nonzero()[1]]
        is_influential = (shift > np.nan_to_num(fit.errors[given.size :]))[fills.leverage < np.inf].any()

        if may_have_header and rows == [0] and len({*matrix[0]}) == len(matrix.T):
            is_poor = not (noise <= POOR * spread).all()
            is_needed = is_influential and (is_large.any() or (miss == np.inf).any())
            if is_outlier.any() or is_needed or _looks_like_names(np.vstack([matrix[0], others[:_ROWS]]), is_poor):
                yield Doubt(rows, "it could be a header of numbers")
        if rows == [*suspects] and not all(summary.name for summary in suspects.values()):
            yield Doubt(rows, "it is not part of the sum or mean that stands beside it")
        elif rows == [*suspects] and (is_influential or len(rows) > 1 or rows[0] in (0, last)):
            yield Doubt(rows, f"it is close to the {suspects[rows[0]].name} of other rows")
        if (is_outlier & is_large).any(axis=1).all() and (is_influential or len(rows) == 1):
            cell = np.where(is_large[0], chance[0], 1).argmin()
            reason = f"it has {given[0, cell]:.6g} where the other rows predict {expected[0, cell]:.6g}"
            # Only at its ends is a table likely to hold anything but data.
            yield Doubt(rows, reason, is_influential and rows[0] in (0, last))


def _worst_fitted(complete: np.ndarray, pattern: np.ndarray, intercept: bool) -> int:
    """The row with the largest studentized residual."""
    fit = regress(complete, np.where(pattern, np.nan, complete), intercept)
    residuals = abs(complete[:, pattern].ravel() - fit.values) / np.sqrt(np.maximum(1 - fit.leverage, ROUNDING))
    return int(np.nan_to_num(residuals / (fit.noise + 1e-300)).argmax() // pattern.sum())


def _looks_like_names(rows: np.ndarray, is_poor: bool) -> bool:
    """Whether the first row is in order, as doses are, and rounder than the others, or whole beside a poor fit."""
    steps = np.diff(rows)
    is_ordered, is_whole = abs(np.sign(steps).sum(axis=1)) == len(steps.T), np.all(rows % 1 == 0, axis=1)
    is_even = np.all(np.isclose(steps, steps[:, :1], atol=0), axis=1)
    traits = [is_ordered & (len(rows.T) > 3), is_whole, is_even, np.all(rows % 5 == 0, axis=1)]
    stands_out = any(trait[0] and trait[1:].mean() < 0.05 for trait in traits)
    return bool(is_ordered[0] and (stands_out or (is_poor and is_whole[0])))


def _common_step(numbers: np.ndarray) -> np.ndarray:
    """For each column, the largest step that all its numbers are multiples of: 15 for 30, 45 and 90."""
    digit = np.maximum(_last_digit(numbers).min(axis=0), 1e-15 * abs(numbers).max(axis=0))
    return np.gcd.reduce(np.round(numbers / digit).astype(np.int64)) * digit


def _last_digit(numbers: np.ndarray) -> np.ndarray:
    """The place of each number's last decimal, among its first 12 digits: 1 for 20, and 0.01 for 0.25."""
    place = np.floor(np.log10(np.maximum(abs(numbers), 1e-280))) - 11
    digits = np.round(numbers / 10**place).astype(np.int64)
    zeros = (digits[..., None] % 10 ** np.arange(1, 12) == 0).sum(axis=-1)
    return np.where(numbers == 0, 1, np.minimum(10 ** (place + zeros), 1))
