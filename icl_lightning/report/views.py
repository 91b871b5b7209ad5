"""Which figures a table of results gets: the usual ones along its axis, and those against one or two settings."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas.api.types import is_numeric_dtype

from icl_lightning.core.rows import NAMES
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.report.figures import draw_table
from icl_lightning.report.labels import readable_labels, varying
from icl_lightning.report.panels import UsersAxes, draw_maps, literal, model_range, new_panels, words
from icl_lightning.report.summary_rows import COSTS
from icl_lightning.report.table import coordinates, headline, over_seeds

_MAX_OWN_FIGURES = 4
_MAX_PANELS = 36
_MAX_TICKS = 12

Figures = Iterator[tuple[str, Figure]]
"""Figures with the names of their files."""


def usual_figures(table: pd.DataFrame, axis: str, trained_to: int | None) -> Figures:
    """For each metric, a figure for each evaluation and one of all. Among many, only `standard` has one of its own.

    A sweep over one or two keys is also drawn against them, for its first four evaluations.
    """
    for metric, rows in table.groupby("metric", sort=False):
        numbers, evaluations = rows.evaluation.factorize()
        for evaluation, own in rows.groupby("evaluation", sort=False):
            if evaluation == "standard" or len(evaluations) <= _MAX_OWN_FIGURES:
                yield f"{evaluation}-{metric}", draw_table(_untangled(own), axis, trained_to=trained_to)
        for page, own in rows.groupby(1 + numbers // _MAX_PANELS) if len(evaluations) > 1 else ():
            yield f"{metric}-panels-{page}".removesuffix("-1"), draw_table(own, axis, trained_to=trained_to)
    keys = [key for key in varying(table[coordinates(table)]) if key not in (*NAMES, "layer", "head")]
    if len(keys) in (1, 2):
        keys.sort(key=lambda key: -table[key].nunique())
        first = table[table.evaluation.isin(table.evaluation.unique()[:_MAX_OWN_FIGURES])]
        with suppress(UsageError):  # Too many panels.
            yield from against_settings(first, axis, *keys)


def _untangled(table: pd.DataFrame) -> pd.DataFrame:
    """A sweep's curves over several keys would be a tangle in one panel. Only the first key's values share one."""
    later = varying(table[coordinates(table)])[1:]
    titles = readable_labels(table[later])
    if table.x.nunique() > 1 and 1 < len(set(titles)) <= _MAX_PANELS:
        return table.drop(columns=later).assign(evaluation=titles)
    return table


def against_settings(
    table: pd.DataFrame, axis: str, x: str | None, y: str | None = None, *, at: int | None = None, ax: UsersAxes = None
) -> Figures:
    """Each evaluation and metric against one coordinate, or as heat maps against two. It shows the place `at`."""
    if x is None:
        raise UsageError("--y and --at need --x, a swept key.")
    keys = [_full_key(table, key) for key in (x, y) if key is not None]
    if len(set(keys)) < len(keys):
        raise UsageError(f"--x and --y both name {keys[0]}.")
    if x in COSTS:  # Seeds may differ in their cost, and still make one point.
        settings = [key for key in coordinates(table) if key not in (x, "seed")]
        table = table.assign(**{x: table.groupby(["metric", *settings], dropna=False)[x].transform("mean")})
    shown = headline(table) if at is None else table[table.x == at]
    if at is not None and shown.empty:
        raise UsageError(f"No result is at {axis} = {at}.")
    for (evaluation, metric), rows in shown.dropna(subset=keys).groupby(["evaluation", "metric"], sort=False):
        title = [] if evaluation == "standard" else [words(evaluation)]
        if len(places := rows.x.dropna().unique()):
            title.append(literal(f"{axis}: {places[0] if len(places) == 1 else 'the most of each run'}"))
        figure = _curves(rows, keys[0], ax) if y is None else _heat_maps(rows, keys, title, ax)
        if ax is None:
            figure.suptitle(", ".join(title), fontsize=10)
        yield "-".join([evaluation, metric, "by", *(key.rpartition(".")[2] for key in keys)]), figure


def _full_key(table: pd.DataFrame, key: str) -> str:
    """A coordinate, from its name or its last parts."""
    key, known = key.strip().replace(".init_args.", "."), coordinates(table)
    found = [key] if key in known else [name for name in known if name.endswith(f".{key}")]
    if len(found) != 1:
        raise UsageError(f"These results are not of a sweep over '{key}'. {suggest(key, known)}")
    return found[0]


def _names(column: pd.Series) -> dict[Any, str]:
    """The label of each value: of numbers in rising order, and then of all else as it was given."""
    values = column.drop_duplicates().sort_values(key=lambda same: pd.to_numeric(same, errors="coerce"), kind="stable")
    labels = readable_labels(values.to_frame("value"))
    return {value: label.removeprefix("value = ") for value, label in zip(values, labels, strict=True)}


def _curves(rows: pd.DataFrame, key: str, ax: UsersAxes) -> Figure:
    names = _names(rows[key])
    is_numeric = is_numeric_dtype(rows[key]) and np.isfinite(list(names)).all()
    places = pd.Series(list(names) if is_numeric else range(len(names)), index=list(names))
    table = rows.assign(evaluation="standard", x=rows[key].map(places)).drop(columns=key)
    figure = draw_table(table, key, ax=ax)
    for panel in (figure.axes if ax is None else np.ravel(ax)[:1]) if len(names) > 1 else ():
        if is_numeric:
            _space_evenly(panel, places.to_numpy(float))
        if key not in COSTS and (len(names) <= _MAX_TICKS or not is_numeric):
            is_crowded = len(names) * max(map(len, names.values())) > 36
            panel.set_xticks(places, map(literal, names.values()), rotation=45 * is_crowded)
            panel.set_xticks([], minor=True)
    return figure


def _space_evenly(panel: Axes, places: np.ndarray) -> None:
    """Make the horizontal axis logarithmic, if that spaces the places more evenly."""

    def evenness(places: np.ndarray) -> float:
        return np.diff(places).min() / np.ptp(places)

    positive = places[places > 0]
    if places[0] < 0 or len(positive) < 3 or evenness(np.log(positive)) <= evenness(positive):
        panel.set_xscale("linear")
    elif places[0] > 0:
        panel.set_xscale("log")
    else:
        panel.set_xscale("symlog", linthresh=positive[0], linscale=0.3)
        panel.set_xlim(-0.3 * positive[0], 1.3 * positive[-1])


def _heat_maps(rows: pd.DataFrame, keys: list[str], title: list[str], ax: UsersAxes) -> Figure:
    """The mean over seeds, for the model and for each solver, on one scale. It adds their number to the title."""
    lines, (xs, ys) = over_seeds(rows, keys), (_names(rows[key]) for key in keys)
    grids = {
        label: line.pivot(columns=keys[0], index=keys[1], values="value")
        .reindex(columns=list(xs), index=list(ys))
        .rename(columns=xs, index=ys)
        for label, line in lines.groupby("label", sort=False)
    }
    check_range("The number of heat maps", len(grids), 1, _MAX_PANELS)
    size = 1.2 + 0.45 * min(len(xs), _MAX_TICKS), 1.2 + 0.4 * min(len(ys), _MAX_TICKS)
    figure, panels = new_panels(len(grids), 3, size, ax)
    # A scale of decades ends a little under the model's values, and not at an exact solver's.
    least, most = model_range(lines)
    floor = max(lines.value.min(), least / 10) if 0 < 10 * least < most else None
    draw_maps(panels, list(grids.values()), rows.metric.iloc[0], floor)
    for panel, label in zip(panels, grids, strict=True):
        panel.set_title(words(label), fontsize=9)
        panel.tick_params("x", labelrotation=45 * (max(map(len, xs.values())) > 6))
    if lines.seeds.max() > 1:
        title.append(f"mean of {lines.seeds.max()} seeds")
    return figure
