"""What is asked of the long table that `Rows.table` gives: its headline, its means over seeds, and a wide form."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from icl_lightning.core.rows import MODEL
from icl_lightning.report.labels import readable_labels

SERIES = ["evaluation", "metric", "predictor"]


def coordinates(table: pd.DataFrame) -> list[str]:
    """The columns that say where a row was measured, other than `x`. As in the file, they come first."""
    return list(table.loc[:, :"evaluation"])[:-1]


def headline(table: pd.DataFrame) -> pd.DataFrame:
    """Of each curve, the row without an `x`, which is over all places, or else that of the largest."""
    place = table.x.astype(float).fillna(np.inf)
    curves = table.assign(x=place).groupby([*coordinates(table), *SERIES], dropna=False)
    return table[place == curves.x.transform("max")]


def over_seeds(table: pd.DataFrame, place: Sequence[str] = ("x",)) -> pd.DataFrame:
    """The mean `value`, `least` and `most` over `seeds`, for each line at each place. Models come first.

    A line is a predictor at one `setting` of the other coordinates, and has a `label`. A solver whose scores the
    settings do not change is one line. `low` and `high` are the first seed's.
    """
    settings = table[coordinates(table)].drop(columns=list(place), errors="ignore")
    keys = [*SERIES, *place, "setting"]
    lines = (
        table.assign(setting=readable_labels(settings), finite=np.isfinite(table.value))
        .groupby(keys, sort=False, dropna=False, as_index=False)
        .agg(
            value=("value", "mean"),
            least=("value", "min"),
            most=("value", "max"),
            seeds=("value", "size"),
            finite=("finite", "sum"),
            low=("low", "first"),
            high=("high", "first"),
            examples=("examples", "min"),
            left_out=("left_out", "max"),
        )
    )
    # pandas passes over NaN, but a seed that diverged must not vanish from a mean.
    lines["value"] = lines.value.clip(lines.least, lines.most).where(lines.finite == lines.seeds)
    lines["is_model"] = lines.predictor == MODEL

    first = lines.groupby([*SERIES, *place], dropna=False).value.transform("first")
    lines["agrees"] = np.isclose(lines.value, first, equal_nan=True) & ~lines.is_model
    lines.loc[lines.groupby(SERIES).agrees.transform("all"), "setting"] = ""

    label = lines.setting.where(lines.is_model, lines.predictor + " (" + lines.setting + ")")
    lines["label"] = label.where(lines.setting != "", lines.predictor)
    return lines.drop_duplicates(keys).sort_values("is_model", ascending=False, kind="stable")


def side_by_side(table: pd.DataFrame, across: str, down: Sequence[str]) -> pd.DataFrame:
    """Text for people to read: the columns `down`, and then rounded values in a column for each of `across`."""
    names = table[list(down)].astype("string").fillna("")
    cells = names.assign(value=table.value.map("{:.3g}".format))
    wide = cells.pivot_table("value", list(down), table[across], aggfunc="last", sort=False)
    return names.drop_duplicates().merge(wide, left_on=list(down), right_index=True).fillna("")
