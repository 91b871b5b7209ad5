"""A measurement as a row of `results.csv`, and a list of rows as a pandas table."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:  # `icl --help` must not wait for pandas.
    import pandas as pd

MODEL = "model"
"""The predictor name of the trained network."""

NAMES = ["run", "variant"]
"""The coordinates whose values are a user's names for things, and never numbers or settings."""


class Count(NamedTuple):
    """The examples that were scored, and those that were left out because the model has trained on them."""

    examples: int
    left_out: int = 0


class _Fields(NamedTuple):
    evaluation: str
    predictor: str
    metric: str
    x: int | None
    value: float
    low: float = math.nan
    high: float = math.nan


class Row(_Fields):
    """A mean, and its 90% interval if it has one. `x` is None for a single number.

    Attributes:
        coordinates: Where else it was measured, such as at a layer, a loop or a sweep's setting. See `at`.
        over: How many examples it is over, if that is known.
    """

    coordinates: Mapping[str, Any] = {}
    over: Count | None = None

    def at(self, /, **coordinates: Any) -> Self:
        """The same row with more coordinates, such as `layer=0, head=3`. Each is a column in tables and files."""
        row = self._replace()
        row.coordinates = {**coordinates, **self.coordinates}
        return row

    def _replace(self, /, **fields: Any) -> Self:
        row = super()._replace(**fields)
        vars(row).update(vars(self))
        return row


class Rows(list[Row]):
    """Rows that can be a table. `counts` says how many examples they are over: one for all, or by evaluation."""

    def __init__(self, rows: Iterable[Row] = (), counts: Count | Mapping[str, Count] = MappingProxyType({})) -> None:
        super().__init__(rows)
        found = defaultdict(set)
        for row in self:
            row.over = counts if isinstance(counts, Count) else counts.get(row.evaluation, row.over)
            found[row.evaluation].add(row.over)
        self.counts = {name: count for name, (count, *others) in found.items() if count and not others}
        """The count of each evaluation, if all its rows have the same. A sweep's members may differ."""

    def table(self) -> "pd.DataFrame":
        """A column for each coordinate, then the seven of `results.csv`, then `examples` and `left_out`."""
        import pandas as pd

        fields = pd.DataFrame(self, columns=Row._fields).astype({"x": "Int64", "value": float})
        counts = pd.DataFrame([row.over or (None, None) for row in self], columns=Count._fields, dtype="Int64")
        coordinates = as_columns(row.coordinates for row in self)
        return coordinates.merge(fields.join(counts), left_index=True, right_index=True, suffixes=("_", ""))


def as_columns(coordinates: Iterable[Mapping[str, Any]]) -> "pd.DataFrame":
    """A column for each key. It holds numbers if all its values are numbers, even as text."""
    import numpy as np
    import pandas as pd

    table = pd.DataFrame(list(coordinates), dtype=object)
    table = table.mask(table == "")
    for key in table.columns.difference(NAMES):
        with suppress(ValueError, TypeError), np.errstate(invalid="ignore"):  # pandas tries 1e30 as a whole number.
            table[key] = table[key].astype(float).convert_dtypes()
    return table
