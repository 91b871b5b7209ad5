"""A measurement as a row of `results.csv`, and a list of rows that knows how many examples they are over."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

MODEL = "model"
"""The predictor name of the trained network."""


class Row(NamedTuple):
    """A mean, and its 90% interval if it has one. `x` is None for a single number."""

    evaluation: str
    predictor: str
    metric: str
    x: int | None
    value: float
    low: float = math.nan
    high: float = math.nan


class Count(NamedTuple):
    """The examples that were scored, and those that were left out because the model has trained on them."""

    examples: int
    left_out: int = 0


class Rows(list[Row]):
    """Rows, with the `counts` behind each evaluation by its name. Made from other `Rows`, it keeps theirs."""

    def __init__(self, rows: Iterable[Row] = (), counts: Mapping[str, Count] | None = None) -> None:
        super().__init__(rows)
        self.counts = dict[str, Count](counts or getattr(rows, "counts", {}))
